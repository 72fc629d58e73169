"""`bincount`, `confusion_matrix` and `%bincount`."""
