"""Computes the metrics of a validation, and keeps track of the best one."""
