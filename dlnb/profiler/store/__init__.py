"""A recording's records, in memory and in files."""
