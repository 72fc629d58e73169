"""Splits a model that is no Sequential, by tracing it with torch.export."""
