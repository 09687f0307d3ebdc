"""Writing rows in place. Everything is checked and converted before anything is written."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from torch import Size, Tensor

from .._core.admit import admit, entries_of
from .._core.arrays import SIGNED_TWINS, Array, to_tensor
from .._core.casting import cast_like
from .._core.columns import cells_of, innermost_lists, object_array, pick
from .._core.equality import same
from .._core.errors import locate, suggest
from .._core.kinds import (
    ARRAY,
    ARRAYS,
    BATCH,
    COLUMN,
    CONST,
    KINDS,
    LEVELS,
    LIST,
    MAPPING,
    STRUCT,
    describe,
    expose,
    holds_rows,
)
from .._core.memory import check_writable
from .._core.node import NO_ROWS, Column, Const, Entries, Node, Path
from .._core.structs import Struct
from .commit import has_open_files, isolate, reserve_disk
from .selection import Gather, Selection, View, parse_index
from .write_one import write_one_row


def write_rows(
    node: Node, index: Any, value: Any, *, partial: bool = False, path: Path = ()
) -> None:
    """`node[index] = value`. With `partial`, `value` may leave keys out.

    With a `path`, `value` is for that entry alone.
    """
    if type(index) is int and not path and write_one_row(node, index, value):
        return
    plan = _Plan(node, index)
    if KINDS[type(value)] == BATCH and plan.shape:
        plan.only_rows, plan.saw_sample = bool(value._shape), not value._shape
    level = node
    for key in path[:-1]:
        level = level._data[key]
    try:
        if path:
            plan.add_entry(level, path[-1], value, path[:-1], partial)
        else:
            plan.add_level(level, value, (), partial)
    except Exception as error:
        locate(error, *path)
        raise
    plan.commit()


class _Plan:
    """The writes that one assignment comes to."""

    only_rows = False  # the value is a batch, so no entry of it may fill several rows
    saw_rows = False
    saw_sample = False

    def __init__(self, node: Node, index: Any) -> None:
        self.op = parse_index(node, index)
        self.ndim, self.shape = len(node._shape), self.op.shape
        self.targets: list[Any] = []
        self.sources: list[Any] = []
        self.columns: list[tuple[Path, Column, Size, Any]] = []
        self.objects: list[tuple[Entries, str, Any]] = []

    def add_level(self, node: Node, value: Any, path: Path, partial: bool) -> None:
        data = node._data
        given = _entries_for(node, value)
        if given.keys() != data.keys():
            _check_keys(data, given, partial)
        for key, source in given.items():
            try:
                self.add_entry(node, key, source, path, partial)
            except Exception as error:
                locate(error, key)
                raise

    def add_entry(self, node: Node, key: str, source: Any, path: Path, partial: bool) -> None:
        target = node._data[key]
        kind = KINDS[type(target)]
        if kind in (BATCH, STRUCT):
            self.add_level(target, source, (*path, key), partial)
        elif kind in ARRAYS:
            self._add_array(target, source)
        elif kind == CONST:
            if not same(target._value, expose(source)):
                raise ValueError(
                    f"expected {describe(target)}, which all rows share, got {describe(source)}. "
                    "Leave it out, or store the entry as a list with one item per row"
                )
        elif kind == COLUMN and target.lock:
            raise ValueError(f"cannot write to this list column: {target.lock}")
        elif node._shape:
            self.columns.append(((*path, key), target, node._shape[self.ndim :], source))
        else:
            self.objects.append((node._data, key, admit(source, NO_ROWS)))

    def _add_array(self, target: Array, given: Any) -> None:
        check_writable(target)
        trailing = tuple(target.shape[self.ndim :])
        full = (*self.shape, *trailing)
        value = given if KINDS[type(given)] == ARRAY else expose(given)
        if isinstance(target, np.ndarray) and target.dtype.kind == "O":
            source = _as_objects(given, full, trailing)
        else:
            source = cast_like(value, target)
        if source.shape == full:
            self.saw_rows = True
        elif source.shape == trailing and (not self.only_rows or isinstance(given, Const)):
            self.saw_sample = True
        else:
            or_sample = f", or {trailing} to fill them all" * bool(
                self.shape and not self.only_rows
            )
            fix = ". A batch fills several rows only if it has batch_size=()" * self.only_rows
            raise ValueError(
                f"expected shape {full} for the selected rows{or_sample}, got "
                f"{tuple(source.shape)}{fix}. Reshape the value, or select other rows"
            )
        self.targets.append(target)
        self.sources.append(source)

    def _cell_writes(self) -> list[tuple[Any, int, Any]]:
        writes = []
        positions = self.op.positions()
        is_sample = self.saw_sample and not (self.saw_rows or self.only_rows)
        for path, column, extra, given in self.columns:
            places = [(*at, *more) for at in positions for more in product(*map(range, extra))]
            try:
                cells = _cells_for(given, self.shape, extra, is_sample)
                for place, cell in zip(places, cells, strict=True):
                    holder = pick(column.rows, place[:-1])
                    holder[place[-1]]  # fails now, not midway, if the user shortened the list
                    writes.append((holder, place[-1], cell))
            except Exception as error:
                locate(error, *path)
                raise
        return writes

    def commit(self) -> None:
        cell_writes = self._cell_writes() if self.columns else ()
        sources = isolate(self.sources, self.targets)
        op = self.op
        if isinstance(op, View):
            self._write_view(op.index, sources)
        elif isinstance(op, Selection) and op.is_view:
            self._write_view(op.basic, sources)
        elif not self.shape.numel():
            return
        elif op.source:
            self._scatter(op, sources)
        else:  # sample[True], whose one row is the sample itself
            self._write_view((None,) * len(self.shape), sources)
        for holder, i, cell in cell_writes:
            holder[i] = cell
        for data, key, value in self.objects:
            data[key] = value

    def _write_view(self, index: Any, sources: list[Any]) -> None:
        whole = (*index, ...) if type(index) is tuple else (index, ...)
        if has_open_files():
            for target in self.targets:
                reserve_disk(target, [whole[:-1]])
        for target, source in zip(self.targets, sources, strict=True):
            target[whole if isinstance(target, np.ndarray) else index] = source

    def _scatter(self, op: Gather | Selection, sources: list[Any]) -> None:
        axes, kept = _distinct_rows(op)
        if has_open_files():
            rows = list(zip(*[axis.tolist() for axis in axes], strict=True))
            for target in self.targets:
                reserve_disk(target, rows)
        used = len(axes)
        writes: list[tuple[Any, Any, Any]] = []
        for target, source in zip(self.targets, sources, strict=True):
            if isinstance(target, Tensor) and target.dtype in SIGNED_TWINS:
                twin = SIGNED_TWINS[target.dtype]
                target, source = target.view(twin), source.view(twin)
            if source.ndim > target.ndim - self.ndim:
                if isinstance(op, Selection):
                    source = source.reshape((op.shape.numel(), *target.shape[used:]))
                source = source if kept is None else source[kept]
            if isinstance(target, Tensor):
                writes.append((target, tuple(axis.to(target.device) for axis in axes), source))
            else:
                writes.append((target, (*(axis.cpu().numpy() for axis in axes), ...), source))
        for target, index, source in writes:
            target[index] = source


def _distinct_rows(op: Gather | Selection) -> tuple[list[Tensor], Any]:
    """The rows to write, and which rows of the value go there if some were named twice.

    Left to itself, torch may let a different duplicate win in each leaf. Here the last one wins.
    """
    if isinstance(op, Gather):
        if not op.readable:
            return [op.rows], None
        axes = [op.host_rows()]
        flat = axes[0]
    else:
        axes = op.coordinates()
        flat = np.ravel_multi_index(tuple(axes), tuple(op.source))
    ordered = np.sort(flat)
    if not (ordered[1:] == ordered[:-1]).any():
        return [to_tensor(axis) for axis in axes], None
    kept = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
    return [to_tensor(axis[kept]) for axis in axes], kept


def _entries_for(node: Node, value: Any) -> Entries:
    if isinstance(value, Node):
        return value._data
    if KINDS[type(value)] == MAPPING or (KINDS[type(value)] in LEVELS and type(value) is not tuple):
        return entries_of(value)
    if isinstance(node, Struct) and isinstance(value, Sequence) and not isinstance(value, str):
        if len(value) != len(node._data):
            raise ValueError(f"expected {len(node._data)} members, got {len(value)}")
        return dict(zip(node._data, value, strict=True))
    raise TypeError(
        f"expected a batch or mapping with the keys {list(node._data)}, got {describe(value)}. "
        "To write one entry, use batch.at[index][key] = value"
    )


def _check_keys(data: Entries, given: Entries, partial: bool) -> None:
    for key in given:
        if key not in data:
            message = f"the batch has no such key, and a row write adds none. {suggest(key, data)}"
            raise locate(KeyError(message), key)
    for key, value in () if partial else data.items():
        if key not in given and holds_rows(value):
            message = "the value lacks this key. To write only some, use batch.at[index].update()"
            raise locate(KeyError(message), key)


def _cells_for(given: Any, shape: Size, extra: Size, is_sample: bool) -> list[Any]:
    """One object for each selected cell of a list column."""
    value, kind, count = expose(given), KINDS[type(given)], shape.numel()
    if not (shape or extra):
        return [value]
    if kind == ARRAY and value is given and value.dtype.kind not in "biufc":
        value, kind = value.tolist(), LIST
    if kind in ARRAYS and not is_sample and value is given:
        # Ragged data whose shapes happened to agree, so that collate made one array of it.
        admit(value, shape + extra)
        return [value[(*at, ...)] for at in product(*map(range, shape + extra))]
    if kind == CONST or KINDS[type(value)] != LIST or (is_sample and not extra):
        return [value] * (count * extra.numel())
    rows = extra if is_sample else shape + extra
    innermost_lists(value, rows)
    return cells_of(value, len(rows)) * (count if is_sample else 1)


def _as_objects(given: Any, full: tuple[int, ...], trailing: tuple[int, ...]) -> Any:
    value = expose(given)
    if KINDS[type(given)] == ARRAY and (given.dtype.kind == "O" or full):
        return given.astype(object, copy=False)
    if full and KINDS[type(value)] == LIST and not isinstance(given, Const):
        innermost_lists(value, full)
        return object_array(cells_of(value, len(full)), full)
    return object_array([value], ())
