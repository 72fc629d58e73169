"""Adapts Keras's own training step to the static shapes that a TPU needs."""
