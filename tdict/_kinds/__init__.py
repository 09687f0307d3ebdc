"""The kinds of value that a batch can hold. Importing a kind's module registers it in `KINDS`."""

from . import constant, containers, distribution, node, objects  # noqa: F401
from .column import kind as _column  # noqa: F401
from .column import sample_object  # noqa: F401
from .dense import ndarray, tensor  # noqa: F401
from .ragged import jagged_kind  # noqa: F401
from .ragged import kind as _ragged  # noqa: F401
