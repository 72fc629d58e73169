"""Sends a call to the code for its input's type and device."""
