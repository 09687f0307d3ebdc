"""The kinds of value, one to a file. Importing a file registers its kind."""

from . import (  # noqa: F401
    column,
    constant,
    containers,
    distribution,
    jagged,
    level,
    ndarray,
    objects,
    own,
    ragged,
    tensor,
)
