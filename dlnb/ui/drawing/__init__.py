"""The state of a view, and how it is drawn as HTML and pictures."""
