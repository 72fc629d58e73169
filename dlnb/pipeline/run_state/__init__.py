"""Holds what a run carries from step to step, besides the weights and the optimizer."""
