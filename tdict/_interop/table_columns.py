"""A table's column as a value. It is stored as what `from_table` makes of it."""

from typing import Any

import numpy as np
from torch import Size

from .._arrays.libraries import is_array
from .._kinds.objects import ObjectKind
from .._tree.admit import admit
from .._tree.kind import KINDS, library_class, own_arrays
from .._tree.node import untyped
from .._tree.walk import leaves
from .from_table import TableReader
from .table_sources import COLUMNS, plain_form


class TableColumnKind(ObjectKind):
    is_foreign = True

    def as_native(self, value: object) -> object:
        return TableReader().column(plain_form(value), ())

    def admit(self, value: Any, shape: Size, depth: int) -> object:
        if not shape or len(value) != shape[0]:
            return super().admit(value, shape, depth)
        native = self.as_native(value)
        # The batch gives `value` back when it is read, so a write must not go to a copy of it.
        shares = is_array(native) and isinstance(
            value.dtype if hasattr(value, "dtype") else None, np.dtype
        )
        stored = admit(native, shape, depth)
        for _, leaf in () if shares else leaves(untyped({"": stored}, shape)):
            for array in own_arrays(leaf):
                getattr(leaf, "_values", array).flags.writeable = False  # type: ignore[union-attr]
        return stored

    def looks_like_rows(self, value: Any, count: int) -> str | None:
        return f"It has {len(value)} rows and the batch has {count}: give them the same rows"


KINDS.overrides.append((lambda cls: bool(library_class(cls, COLUMNS)), TableColumnKind()))
