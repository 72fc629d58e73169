"""`check`: whether a model compiles for a TPU, and fits."""
