"""Entries whose rows differ in length: `Ragged`, and the jagged tensors of torch."""
