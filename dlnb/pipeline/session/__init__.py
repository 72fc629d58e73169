"""Carries out one call of `fit` or `plan`: checks the arguments, and connects the other packages."""
