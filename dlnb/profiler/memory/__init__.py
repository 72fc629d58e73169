"""Finds what holds memory, and what grows."""
