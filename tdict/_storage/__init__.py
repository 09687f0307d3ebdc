"""Batches as bytes: pickles, files, messages, and buffers that go to other processes."""
