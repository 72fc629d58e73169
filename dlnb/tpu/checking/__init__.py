"""Implements `check`, which says whether a model compiles for a TPU and fits in its memory."""
