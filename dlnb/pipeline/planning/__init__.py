"""Measures the model, predicts the time and memory of each plan, and chooses one."""
