"""The entry points that join the features: the IPython extension, the `dlnb` command and the server extension."""
