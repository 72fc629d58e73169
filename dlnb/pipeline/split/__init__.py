"""Turns the model into an ordered list of blocks, which stages are made of."""
