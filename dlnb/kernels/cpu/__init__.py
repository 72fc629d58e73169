"""Counting on the CPU, with Numba and NumPy."""
