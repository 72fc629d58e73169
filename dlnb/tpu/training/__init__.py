"""`convert`: a model that trains on TPU devices."""
