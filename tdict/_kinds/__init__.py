"""The kinds of value, one to a file. Importing a file registers its kind."""

from . import column, constant, containers, jagged, level, ndarray, objects, own, ragged, tensor  # noqa: F401
