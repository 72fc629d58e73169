"""Implements `convert`, which gives a model that trains on TPU devices."""
