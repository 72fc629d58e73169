"""Batches, their chunks, and a position in the data that can be restored."""
