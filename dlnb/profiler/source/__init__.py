"""Reads the user's own code: its frames, their variables and its statements."""
