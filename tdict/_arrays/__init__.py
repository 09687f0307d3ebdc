"""Helpers for tensors and ndarrays: dtypes, memory and files. Nothing here knows of batches."""
