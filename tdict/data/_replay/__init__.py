"""The replay buffer. Start with `buffer.py`; docs/architecture.md shows how the parts fit."""
