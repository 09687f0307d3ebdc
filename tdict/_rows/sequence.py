"""The import path under which pickles store `GatheredRows`."""

from .._ops.rows import GatheredRows

__all__ = ["GatheredRows"]
