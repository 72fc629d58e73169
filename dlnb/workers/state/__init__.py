"""What this machine remembers of its clusters and their jobs."""
