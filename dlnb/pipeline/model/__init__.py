"""The user's model: reading its state, and running trials that leave it unchanged."""
