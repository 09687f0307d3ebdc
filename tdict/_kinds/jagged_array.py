"""The module in which stored pickles look for `Jagged`. Its code is in `ragged/jagged_array.py`."""

from .ragged.jagged_array import Jagged

__all__ = ["Jagged"]
