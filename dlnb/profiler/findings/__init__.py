"""Rules that say what holds the work back."""
