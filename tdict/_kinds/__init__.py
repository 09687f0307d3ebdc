"""The kinds of value that a batch can hold. Importing a kind's module registers it in `KINDS`."""

from . import column, constant, containers, dense, distribution  # noqa: F401
from .ragged import kind  # noqa: F401
