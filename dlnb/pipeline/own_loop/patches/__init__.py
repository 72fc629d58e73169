"""Takes control where the user's code calls the model, `backward`, `optimizer.step` or `to`."""
