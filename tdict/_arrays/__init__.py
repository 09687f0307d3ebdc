"""Tensors and ndarrays on their own: dtypes, memory and files. Nothing here knows of batches."""
