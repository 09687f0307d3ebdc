"""Tensors and ndarrays: entries whose rows all have one shape."""
