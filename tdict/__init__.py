"""Nested tensors, arrays and per-row objects that are indexed, joined and moved as one batch."""

from . import _kinds as _kinds  # importing the package registers the built-in kinds
from ._batch import NestedBatch
from ._interop.register import register_library as _register_library
from ._join.pad.options import Pad
from ._kinds.constant import Const
from ._kinds.ragged.array import Ragged
from ._storage.old_names import keep_old_collators as _keep_old_collators
from ._typed.spec import Spec

__all__ = ["Const", "NestedBatch", "Pad", "Ragged", "Spec"]

# Pickles record these names, so they must not depend on the layout of the package.
Const.__module__ = NestedBatch.__module__ = Pad.__module__ = __name__
Ragged.__module__ = Spec.__module__ = __name__
_register_library(NestedBatch)
_keep_old_collators(NestedBatch)
