"""Runs the blocks' forward and backward passes within the budget."""
