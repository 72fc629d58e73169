"""From the model's outputs to the loss of the whole batch."""
