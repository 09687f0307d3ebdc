"""The check on entry: turns what the user gave into stored values that fit a batch size."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy import ndarray
from torch import Size, Tensor

from .._arrays.backend import has_dims
from .errors import MAX_DEPTH, NoRowsError, bad_key, locate, show_path, show_some, too_deep
from .kind import KINDS, NO_SAY, NOT_A_BATCH, STORED, entries_of, expose, holds_rows
from .node import ATOMIC, NO_ROWS, Entries, N, Node, Path, as_view, build_like, note_holder
from .table_columns import note_given
from .walk import leaves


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


def as_path(key: object) -> Path:
    if isinstance(key, str):
        return (str.__str__(key),) if type(key) is not str else (key,)
    if isinstance(key, tuple) and key and all(isinstance(part, str) for part in key):
        return tuple(as_path(part)[0] for part in key)
    raise bad_key(key)


class _Level(dict[str, Any]):
    """A level that `nest_paths` made, and so may add to."""


def nest_paths(pairs: Iterable[tuple[object, object]]) -> Entries:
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


def admit(value: object, shape: Size, depth: int = 1) -> Any:
    return KINDS[type(value)].admit(value, shape, depth)


def admit_entries(
    holder: Node, given: Mapping[Any, Any], shape: Size, depth: int = 1, path: Path = ()
) -> Entries:
    """The stored forms of `given`, which are to go in `holder`. `path` is for warnings."""
    if depth > MAX_DEPTH:
        raise too_deep()
    rows = shape[0] if len(shape) == 1 else None
    data = {}
    for key, value in given.items():
        if type(key) is not str:
            return admit_entries(holder, nest_paths(given.items()), shape, depth, path)
        cls = type(value)
        if (cls is Tensor or cls is ndarray) and rows is not None:
            try:
                size = value.shape
            except RuntimeError:  # a nested tensor, which its kind explains
                size = ()
            if size and size[0] == rows:
                data[key] = value
                continue
        try:
            if cls is dict:
                data[key] = admit_level(Node._untyped, value, shape, depth + 1, (*path, key))
                continue
            data[key] = KINDS[cls].admit(value, shape, depth)
        except (TypeError, ValueError) as error:
            locate(error, key)
            raise
        if data[key] is value:
            note_holder(value, holder)
        elif cls is not list and cls not in ATOMIC:
            note_given(holder, (*path, key), value, data[key], shape)
    return data


def admit_level(
    cls: type[N], given: Mapping[Any, Any], shape: Size, depth: int = 1, path: Path = ()
) -> N:
    node = object.__new__(cls)
    state = node.__dict__
    state["_data"] = admit_entries(node, given, shape, depth, path)
    state["_shape"] = shape
    if depth == 1:
        state["_nested"] = False
    return node


def check_levels(node: Node, depth: int, host: Node | None = None) -> None:
    """Raise if `node` goes too deep from `depth`, or contains the `host` it is about to join."""
    if depth > MAX_DEPTH or node is host:
        raise too_deep()
    for value in node._data.values():
        if type(value) is not Tensor and isinstance(value, Node):
            check_levels(value, depth + 1, host)


def resize_levels(node: N, shape: Size, depth: int = 1) -> N:
    """A view of the same leaves under another batch size, checked."""
    if depth > MAX_DEPTH:
        raise too_deep()
    data = {}
    for key, value in node._data.items():
        try:
            if isinstance(value, Node):
                has_more = len(value._shape) > len(node._shape)
                own = value._shape if has_more and value._shape[: len(shape)] == shape else shape
                data[key] = resize_levels(value, own, depth + 1)
            else:
                data[key] = admit(
                    as_own(value) if node._shape and not shape else value, shape, depth
                )
        except (TypeError, ValueError) as error:
            locate(error, key)
            raise
    return as_view(build_like(node, data, shape, depth > 1), node)


def as_own(value: object) -> object:
    """A stored value of a batch that turns out to be one sample."""
    return STORED[type(value)].in_sample(value)


def infer_shape(values: Collection[object]) -> Size:
    rows = common_rows(values, 1)
    if rows == NO_SAY:  # a table's column beside other rows may be a constant, such as a vocabulary
        rows = counts.pop() if len(counts := _foreign_counts(values)) == 1 else rows
    return Size((rows,)) if rows >= 0 else NO_ROWS


def _foreign_counts(values: Iterable[Any]) -> set[int]:
    counts = set()
    for value in values:
        kind = KINDS[type(value)]
        if kind.is_foreign:
            counts.add(len(value))
        elif kind.has_keys:
            counts |= _foreign_counts(kind.entries(value).values())
    return counts


def common_rows(values: Iterable[Any], depth: int) -> int:
    if depth > MAX_DEPTH:
        return NOT_A_BATCH  # admit_entries will say where
    rows = NO_SAY
    for value in values:
        cls = type(value)
        own = (
            common_rows(value.values(), depth + 1)
            if cls is dict
            else KINDS[cls].count_rows(value, depth)
        )
        if own == NOT_A_BATCH or (own != NO_SAY and rows != NO_SAY and own != rows):
            return NOT_A_BATCH
        rows = rows if own == NO_SAY else own
    return rows


def as_batch(value: object, shape: Size | None = None) -> Node:
    """`value` if it is a batch, else a batch made from it, of size `shape` or an inferred one."""
    if isinstance(value, Node):
        return value
    entries = entries_of(value)
    shape = KINDS[type(value)].own_shape(value) if shape is None else shape
    return admit_level(
        Node._untyped, entries, infer_shape(entries.values()) if shape is None else shape
    )


def is_blank(node: Node) -> bool:
    """Whether it is `NestedBatch()`, the natural start for a loop that accumulates."""
    return tuple(node._shape) in ((), (0,)) and not node._data


def require_rows(node: Node) -> int:
    """The size of the first batch dimension. For a sample, an error that says why it is one."""
    if node._shape:
        return node._shape[0]
    by_rows: dict[int, list[str]] = {}
    for path, value in leaves(node):
        rows = common_rows([expose(value)], 1) if holds_rows(value) else NO_SAY
        if rows != NO_SAY:
            by_rows.setdefault(rows, []).append(show_path(path))
    counts = "".join(
        f"; {'no' if rows < 0 else rows} rows in {show_some(paths)}"
        for rows, paths in by_rows.items()
    )
    raise NoRowsError(
        f"this operation needs rows, but the batch size is (){counts}. To make a batch, give "
        "every entry the same number of rows, and pass batch_size= or call with_batch_size(). "
        'Wrap a value that is the same for all rows in Const, or in a cat pass constants="column"'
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


def unpack_sizes(sizes: Sequence[Any]) -> list[int]:
    """Both of torch's forms: f(2, 3) and f((2, 3))."""
    if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)):
        sizes = sizes[0]
    return [size if type(size) is int else as_int(size) for size in sizes]
