"""The kinds of value, one to a file. Importing a file registers its kind."""

from . import column, constant, containers, level, ndarray, objects, own, tensor

__all__ = ["column", "constant", "containers", "level", "ndarray", "objects", "own", "tensor"]
