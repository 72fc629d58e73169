"""Makes magics: parses their lines, completes them, and runs their cells."""
