"""Draws live and saved output, and parses the lines of magics. It imports no feature."""
