"""Random numbers that are the same under every plan, and after a resume."""
