"""Tensors that live in files."""
