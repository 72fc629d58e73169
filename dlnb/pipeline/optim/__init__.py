"""Holds the model and its optimizer, and turns gradients into new weights."""
