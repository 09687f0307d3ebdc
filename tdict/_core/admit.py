"""The check on entry: turns what the user gave into stored values that fit a batch size."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import numpy as np
import torch
from numpy import ndarray
from torch import Size, Tensor

from .columns import ALIAS_LOCK, innermost_lists
from .errors import MAX_DEPTH, NoRowsError, bad_key, locate, show_path, show_some, too_deep
from .kinds import (
    ARRAYS,
    BATCH,
    COLUMN,
    CONST,
    KINDS,
    LIST,
    MAPPING,
    NUMBER,
    RECORD,
    STRUCT,
    describe,
    expose,
    has_dims,
    holds_rows,
    learn_kinds,
    stored_leaves,
)
from .node import NESTED, NO_ROWS, NONE, Column, Const, Entries, Implied, N, Node, Path, build
from .structs import Struct, members_of

_NO_SAY: Final = -1
_NOT_A_BATCH: Final = -2


class MutableStruct(Struct):
    """A dataclass instance. It takes in what was assigned to the instance that a read lent out."""

    @property
    def _data(self) -> Entries:  # type: ignore[override]
        data: Entries = self.__dict__["_data"]
        if "_lent" in self.__dict__:
            instance, seen = self.__dict__["_lent"]
            now = members_of(instance)
            changed = {k: v for k, v in now.items() if k not in seen or seen[k] is not v}
            data.update(admit_entries(changed, self._shape))
            seen.update(changed)
        return data


learn_kinds(MutableStruct, Const, Implied)


def build_struct(cls: type, data: Entries, shape: Size) -> Struct:
    return build(Struct if issubclass(cls, tuple) else MutableStruct, data, shape, cls)


def as_int(value: Any) -> int:
    # operator.index would fix a size that the compiler is keeping symbolic.
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def as_shape(size: Any) -> Size:
    if type(size) is tuple and not size:
        return NO_ROWS  # one object, which stack can then compare by identity
    only = size[0] if type(size) in (tuple, list, Size) and len(size) == 1 else size
    if type(only) is int and only >= 0:
        return Size((only,))
    try:
        many = isinstance(size, Sequence) or has_dims(size)
        shape = Size([as_int(n) for n in size] if many else [as_int(size)])
    except TypeError:
        raise TypeError(f"batch_size must be an int or a sequence of ints, got {size!r}") from None
    for n in shape:
        if n < 0:
            raise ValueError(f"batch_size cannot be negative, got {tuple(shape)}")
    return shape


def as_path(key: Any) -> Path:
    if isinstance(key, str):
        return (str.__str__(key),) if type(key) is not str else (key,)
    if isinstance(key, tuple) and key and all(isinstance(part, str) for part in key):
        return tuple(as_path(part)[0] for part in key)
    raise bad_key(key)


class _Level(dict[str, Any]):
    """A level that `nest_paths` made, and so may add to."""


def nest_paths(pairs: Iterable[tuple[Any, Any]]) -> Entries:
    """Entries under plain string keys, from pairs whose keys may be paths."""
    entries: Entries = {}
    for key, value in pairs:
        path = as_path(key)
        level: Any = entries
        for part in path[:-1]:
            level = level.setdefault(part, _Level()) if type(level) in (dict, _Level) else None
            if type(level) is not _Level:
                break
        if (level is not entries and type(level) is not _Level) or path[-1] in level:
            raise ValueError(
                f"the key {show_path(path)} collides with another entry. Rename or drop one"
            )
        level[path[-1]] = value
    return entries


def entries_of(level: Any) -> Entries:
    """The entries of any batch, mapping or structure. The caller must not change them."""
    if isinstance(level, Node):
        return level._data
    if type(level) is not dict and KINDS[type(level)] == RECORD:
        return members_of(level)
    for key in level:
        if type(key) is not str:
            return nest_paths(level.items())
    return level if type(level) is dict else dict(level.items())


def admit_entries(given: Mapping[Any, Any], shape: Size, depth: int = 1) -> Entries:
    if depth > MAX_DEPTH:
        raise too_deep()
    rows = shape[0] if len(shape) == 1 else None
    data = {}
    for key, value in given.items():
        if type(key) is not str:
            return admit_entries(nest_paths(given.items()), shape, depth)
        cls = type(value)
        if (cls is Tensor or cls is ndarray) and rows is not None:
            size = value.shape
            if size and size[0] == rows:
                data[key] = value
                continue
        try:
            if cls is dict:
                data[key] = build(
                    Node._plain, admit_entries(value, shape, depth + 1), shape, NESTED
                )
            else:
                data[key] = admit(value, shape, depth)
        except (TypeError, ValueError) as error:
            locate(error, key)
            raise
    return data


def admit(value: Any, shape: Size, depth: int = 1) -> Any:
    """The stored form of `value`, for a level of batch size `shape` that is `depth` levels down."""
    kind = KINDS[type(value)]
    if kind == MAPPING:
        return build(Node._plain, admit_entries(value, shape, depth + 1), shape, NESTED)
    if kind in ARRAYS:
        if type(value) is np.matrix:
            raise TypeError("a row of an np.matrix is a matrix again. Convert it with np.asarray")
        if value.shape[: len(shape)] != shape:
            raise ValueError(
                f"expected a shape that starts with the batch size {tuple(shape)}, got "
                f"{describe(value)}. Fix the shape or batch_size, or wrap a value that is the "
                "same for all rows in Const"
            )
        return value
    if kind == BATCH:
        return _admit_batch(value, shape, depth)
    if kind == STRUCT:
        return resize_levels(value, shape, value._role, depth + 1)
    if kind == RECORD:
        return build_struct(type(value), admit_entries(members_of(value), shape, depth + 1), shape)
    if value is None:
        return NONE
    if kind == CONST or not shape:
        return value
    if kind == COLUMN:
        admitted = admit(value.rows, shape, depth)
        return value if type(admitted) is Column and admitted.lock is None else admitted
    if kind == LIST:
        lists = innermost_lists(value, shape)
        aliased = len(lists) > 1 and not torch.compiler.is_dynamo_compiling() and _repeats(lists)
        return Column(value, ALIAS_LOCK if aliased else None)
    return Implied(value)


def _repeats(objects: list[Any]) -> bool:
    return len(set(map(id, objects))) < len(objects)


def _admit_batch(batch: Node, shape: Size, depth: int) -> Node:
    own = batch._shape
    if own[: len(shape)] == shape:
        check_levels(batch, depth + 1)
        if shape and batch._role is None:
            batch.__dict__["_role"] = NESTED
        return batch
    if own == shape[: len(own)]:
        return resize_levels(batch, shape, NESTED, depth + 1)
    raise ValueError(
        f"expected a batch size that starts with {tuple(shape)}, got a batch of size "
        f"{tuple(own)}. Give it the same rows as its parent"
    )


def check_levels(node: Node, depth: int, host: Node | None = None) -> None:
    """Raise if `node` goes too deep from `depth`, or contains the `host` it is about to join."""
    if depth > MAX_DEPTH or node is host:
        raise too_deep()
    for value in node._data.values():
        if isinstance(value, Node):
            check_levels(value, depth + 1, host)


def resize_levels(node: N, shape: Size, role: Any = None, depth: int = 1) -> N:
    """The same leaves under another batch size, checked."""
    data = {}
    for key, value in node._data.items():
        try:
            if isinstance(value, Node):
                has_more = len(value._shape) > len(node._shape)
                own = value._shape if has_more and value._shape[: len(shape)] == shape else shape
                data[key] = resize_levels(value, own, value._role or NESTED, depth + 1)
            elif type(value) is Implied and node._shape and not shape:
                data[key] = value._value
            else:
                data[key] = admit(value, shape, depth)
        except (TypeError, ValueError) as error:
            locate(error, key)
            raise
    if depth > MAX_DEPTH:
        raise too_deep()
    return build(type(node), data, shape, role)


def infer_shape(values: Iterable[Any]) -> Size:
    rows = _common_rows(values, _NO_SAY, 1)
    return Size((rows,)) if rows >= 0 else NO_ROWS


def _common_rows(values: Iterable[Any], rows: int, depth: int) -> int:
    if depth > MAX_DEPTH:
        return _NOT_A_BATCH  # admit_entries will say where
    for value in values:
        kind = KINDS[type(value)]
        if kind in ARRAYS:
            size = value.shape
            own = size[0] if size else _NOT_A_BATCH
        elif kind in (MAPPING, RECORD):
            members = value if kind == MAPPING else members_of(value)
            own = _common_rows(members.values(), rows, depth + 1)
        elif kind in (BATCH, STRUCT) and value._shape:
            own = value._shape[0]
        elif kind in (BATCH, STRUCT):
            own = _NO_SAY if _common_rows(value._data.values(), -1, depth) == -1 else _NOT_A_BATCH
        elif kind == LIST:
            own = len(value)
        else:
            own = _NOT_A_BATCH if kind in (NUMBER, COLUMN) else _NO_SAY
        if own == _NO_SAY:
            continue
        if own == _NOT_A_BATCH or (rows != _NO_SAY and own != rows):
            return _NOT_A_BATCH
        rows = own
    return rows


def as_batch(value: Any, shape: Size | None = None) -> Node:
    """`value` if it is a batch, else a batch made from it, of size `shape` or an inferred one."""
    kind = KINDS[type(value)]
    if kind == BATCH:
        return value  # type: ignore[no-any-return]
    if kind not in (MAPPING, RECORD):
        raise TypeError(f"expected a batch or a mapping, got {describe(value)}")
    entries = entries_of(value)
    if shape is None:
        shape = infer_shape(entries.values())
    return build(Node._plain, admit_entries(entries, shape), shape)


def require_rows(node: Node) -> int:
    """The size of the first batch dimension. For a sample, an error that says why it is one."""
    if node._shape:
        return node._shape[0]
    by_rows: dict[int, list[str]] = {}
    for path, value in stored_leaves(node):
        rows = _common_rows([expose(value)], _NO_SAY, 1) if holds_rows(value) else _NO_SAY
        if rows != _NO_SAY:
            by_rows.setdefault(rows, []).append(show_path(path))
    counts = "".join(
        f"; {'no' if rows < 0 else rows} rows in {show_some(paths)}"
        for rows, paths in by_rows.items()
    )
    raise NoRowsError(
        f"this operation needs rows, but the batch size is (){counts}. To make a batch, give "
        "every entry the same number of rows, and pass batch_size= or call with_batch_size(). "
        "Wrap a value that is the same for all rows in Const"
    )


def as_dim(dim: int, ndim: int) -> int:
    dim = as_int(dim)
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"dim {dim} is out of range: expected {-ndim} to {ndim - 1}. Only batch dimensions "
            "count; use apply() to reach the others"
        )
    return dim % ndim


def batch_dim(node: Node, dim: int) -> int:
    require_rows(node)
    return as_dim(dim, len(node._shape))
