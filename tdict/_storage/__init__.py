"""Batches as bytes: buffers, pickles, files and messages."""
