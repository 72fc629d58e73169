"""One call of `fit` or `plan`. It checks the arguments, and connects the other packages."""
