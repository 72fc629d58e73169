"""Decides where the models' tensors live, and moves them there."""
