"""Trains with weights, gradients, optimizer state and activations that are kept off the device."""
