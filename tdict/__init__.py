"""Nested tensors, arrays and per-row objects that are indexed, joined and moved as one batch."""

from . import _kinds as _kinds  # importing the package registers the built-in kinds
from ._batch import NestedBatch
from ._interop.torch_support import register_library as _register_library
from ._join.pad_options import Pad
from ._kinds.constant import Const
from ._kinds.ragged.array import Ragged
from ._storage import old_names as _old_names
from ._typed.spec import Spec

__all__ = ["Const", "NestedBatch", "Pad", "Ragged", "Spec"]

# Pickles record these names, so they must not depend on the layout of the package.
Const.__module__ = NestedBatch.__module__ = Pad.__module__ = __name__
Ragged.__module__ = Spec.__module__ = __name__
_register_library(NestedBatch)
_old_names.keep_old_collators(NestedBatch)
_old_names.keep_old_modules()
