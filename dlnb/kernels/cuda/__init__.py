"""Counting on CUDA, with Triton and torch."""
