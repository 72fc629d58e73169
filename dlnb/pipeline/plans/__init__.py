"""Plain data that describes a plan: where the model is cut, and the order of work."""
