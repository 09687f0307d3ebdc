"""A corpus in many files: `ShardWriter` writes it, and `ShardedDataset` reads it."""
