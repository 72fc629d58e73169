"""`%bincount`: finds a data set's labels, counts them, and shows the result."""
