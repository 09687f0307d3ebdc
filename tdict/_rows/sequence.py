"""Where pickles of a minibatch's samples look for their class."""

from .._ops.rows import GatheredRows

__all__ = ["GatheredRows"]
