"""`dlnb doctor --gpu`: trains small models on this machine, and compares the results with plain PyTorch's."""
