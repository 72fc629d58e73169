"""Checks and helpers for every device."""
