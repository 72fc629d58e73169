"""Hooks that time the training loop, inside the kernel."""
