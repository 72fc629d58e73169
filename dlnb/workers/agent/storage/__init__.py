"""The worker's files, and which of them are results."""
