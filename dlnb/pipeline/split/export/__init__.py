"""Splits a model that is no Sequential for processes, by tracing it with torch.export."""
