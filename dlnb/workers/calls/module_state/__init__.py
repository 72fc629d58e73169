"""Finds what the kernel has changed in imported modules, and sends it to processes that import them afresh."""
