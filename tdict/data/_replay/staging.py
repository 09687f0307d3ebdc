"""The fast path of `ReplayBuffer.add`, which builds a step's records in a scratch array.

It takes only steps that are sure to be accepted as they are. `RowChecker` handles all others,
and words all errors.
"""

from typing import Any, Final

import numpy as np
from numpy import ndarray, vdot
from torch import Size, Tensor

from ..._arrays.backend import Array, Ndarray, to_ndarray
from ..._arrays.dtypes import FLOAT32_LIMIT, NUMPY_DTYPES
from ..._arrays.memory import is_freed
from ..._tree.node import Node
from ..._tree.stored_kind import Assignment
from ..._tree.values import entries_of, is_mapping, unbox
from .layout import Layout
from .stores import FieldStore, Store

_SAFE_SQUARE: Final = FLOAT32_LIMIT**2
_PYTHON_NUMBERS: Final = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(float)}

# Stores, each with its new rows. A `Stager` stands for all the stores in the records.
NewRows = list[tuple["Store | Stager", Array]]
# How to stage each key. A plan has plain tuples, which are the quickest to unpack. They hold:
# - the key;
# - the dtypes, and the types of number, that may be assigned to the place as they are;
# - the shape of the entry in a step;
# - the place: the part of the scratch array that the entry goes into, or None if it has none;
# - the entry's store, or the plan of a nested batch.
_Plan = list[tuple[Any, ...]]


class Stager:
    """Turns steps into records.

    A float64 may be too large for a float32 entry, and one check of all such entries costs the same
    as a check of one. So they are first gathered in `_wide`, and then checked and cast together.

    Attributes:
        staged: A record for each environment, which `stage` fills in.
        staged_step: The same memory as one opaque item, which `records_by_step` takes quickest.
        staged_records: The same memory with one opaque item per record, for `assignment`.
        records_by_step: The buffer's records, with one item for each step of all environments.
        _wide: For each environment, the float32 entries as float64.
        _narrow: The float32 entries in `staged`.
    """

    def __init__(self, layout: Layout, records: Ndarray, lead: Size) -> None:
        self._lead = lead
        self.staged = np.zeros(lead.numel(), records.dtype)
        whole_step = f"V{self.staged.nbytes}"
        self.staged_step = self.staged.view(whole_step).reshape(())
        self.records_by_step = records.view(whole_step)
        # NumPy copies a structured dtype field by field, but an opaque one whole.
        opaque = f"V{records.itemsize}"
        self.staged_records, self._opaque_records = self.staged.view(opaque), records.view(opaque)
        self._fields = fields = dict(records.dtype.fields or {})
        floats = [field[:2] for field in fields.values() if field[0].base == np.float32]
        self._start, size = floats[0][1] if floats else 0, sum(f[0].itemsize for f in floats)
        by_env = self.staged.view(np.uint8).reshape(len(self.staged), -1)
        self._narrow = by_env[:, self._start : self._start + size].view(np.float32)
        self._wide = np.zeros(self._narrow.shape)
        self._all_wide = self._wide.reshape(-1)
        self._plan = self._plan_for(layout.tree)

    def _plan_for(self, node: Node) -> _Plan:
        plan: _Plan = []
        for key, store in node._data.items():
            if isinstance(store, FieldStore):
                shape = (*self._lead, *store.shape)
                place = self._place(store.name).reshape(shape)
                is_plain = store.dtype in NUMPY_DTYPES
                accepted = _accepted(place.dtype, shape) if is_plain else frozenset()
                plan.append((key, accepted, shape, place, store))
            else:
                rest = self._plan_for(store) if isinstance(store, Node) else store
                plan.append((key, frozenset(), (), None, rest))
        return plan

    def _place(self, name: str) -> Ndarray:
        dtype, offset = self._fields[name][:2]
        if dtype.base != np.float32:
            return self.staged[name]
        first = (offset - self._start) // 4
        return self._wide[:, first : first + dtype.itemsize // 4]

    def stage(self, step: object) -> NewRows | None:
        """Put `step` in `staged`, and return its other entries. None means the general path."""
        unstaged: NewRows = []
        try:
            self._stage_entries(self._plan, step, unstaged)
        except (LookupError, TypeError, ValueError, OverflowError):
            return None
        if not vdot(self._all_wide, self._all_wide) < _SAFE_SQUARE:
            return None
        self._narrow[...] = self._wide
        return unstaged

    def assignment(self, slots: Ndarray, rows: Array) -> Assignment:
        """Return the assignment that puts `rows` of `staged_records` in `slots`."""
        return self._opaque_records, slots, rows

    def _stage_entries(self, plan: _Plan, step: Any, unstaged: NewRows) -> None:
        if type(step) is not dict:
            if not (is_mapping(step) or plan is not self._plan):
                raise TypeError
            step = entries_of(step)
        if len(step) != len(plan):
            raise KeyError
        for key, accepted, shape, place, rest in plan:
            value = step[key]
            if type(value) is ndarray:
                if value.dtype in accepted and value.shape == shape:
                    place[...] = value
                    continue
            elif type(value) in accepted:
                place[...] = value
                continue
            if place is not None:
                place[...] = self._as_staged(value, accepted, shape, rest)
            elif type(rest) is list:
                self._stage_entries(rest, value, unstaged)
            elif (rows := rest.type.check(value, self._lead)) is not None:
                unstaged.append((rest, rest.prepare(rows)))

    def _as_staged(
        self, value: object, accepted: frozenset[object], shape: tuple[int, ...], store: FieldStore
    ) -> object:
        """Return a tensor or any other value in a form that its place in the record can take."""
        value = unbox(value)
        if type(value) is Tensor and NUMPY_DTYPES.get(value.dtype) in accepted:
            if value.shape == shape and not is_freed(value):
                return to_ndarray(value)
        elif type(value) in accepted:
            return value
        return store.prepare(store.type.check(value, self._lead)).reshape(shape)


def _accepted(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> frozenset[object]:
    """Return the dtypes that `dtype` holds exactly. For a scalar, add their types of number."""
    dtypes = {
        source
        for source in NUMPY_DTYPES.values()
        if source == dtype or (np.can_cast(source, dtype) and source.itemsize < dtype.itemsize)
    }
    if dtype == np.float64:  # as in a row write, where a 64-bit integer is rounded silently
        dtypes.add(np.dtype(np.int64))
    if shape:
        return frozenset(dtypes)
    python_types = [cls for cls, source in _PYTHON_NUMBERS.items() if source in dtypes]
    return frozenset([*dtypes, *python_types, *(each.type for each in dtypes)])
