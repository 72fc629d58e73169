"""Keras's own training step, with the static shapes that a TPU needs."""
