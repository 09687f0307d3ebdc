"""Objects that hold batches and have state of their own."""

from ._replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]

# Pickles record this name, so it must not depend on the layout of the package.
ReplayBuffer.__module__ = __name__
