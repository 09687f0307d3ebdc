"""The check on entry: turns what the user gave into stored values that fit a batch size."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy import ndarray
from torch import Size, Tensor

from .._arrays.backend import has_dims
from .errors import MAX_DEPTH, NoRowsError, add_path, bad_key, show_path, show_some, too_deep
from .kind import ANY_LENGTH, KINDS, NOT_A_BATCH
from .node import ATOMIC, NO_ROWS, Entries, N, Node, Path, add_parent, as_view, build_like
from .stored_kind import STORED
from .table_columns import record_original
from .values import entries_of, holds_rows, is_table_column, unwrap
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


class _PathDict(dict[str, Any]):
    """A level that `nest_paths` made, and so may add to."""


def nest_paths(pairs: Iterable[tuple[object, object]]) -> Entries:
    """Entries under plain string keys, from pairs whose keys may be paths."""
    entries: Entries = {}
    for key, value in pairs:
        path = as_path(key)
        node: Any = entries
        for part in path[:-1]:
            node = node.setdefault(part, _PathDict()) if type(node) in (dict, _PathDict) else None
            if type(node) is not _PathDict:
                break
        if (node is not entries and type(node) is not _PathDict) or path[-1] in node:
            raise ValueError(
                f"the key {show_path(path)} collides with another entry. Rename or drop one"
            )
        node[path[-1]] = value
    return entries


def coerce(value: object, shape: Size, depth: int = 1) -> Any:
    return KINDS[type(value)].coerce(value, shape, depth)


def coerce_entries(
    parent: Node, given: Mapping[Any, Any], shape: Size, depth: int = 1, path: Path = ()
) -> Entries:
    """The stored forms of `given`, which are to go in `parent`. `path` is for warnings."""
    if depth > MAX_DEPTH:
        raise too_deep()
    rows = shape[0] if len(shape) == 1 else None
    data = {}
    for key, value in given.items():
        if type(key) is not str:
            return coerce_entries(parent, nest_paths(given.items()), shape, depth, path)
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
                data[key] = coerce_node(Node._untyped, value, shape, depth + 1, (*path, key))
                continue
            data[key] = KINDS[cls].coerce(value, shape, depth)
        except (TypeError, ValueError) as error:
            add_path(error, key)
            raise
        if data[key] is value:
            add_parent(value, parent)
        elif cls is not list and cls not in ATOMIC:
            record_original(parent, (*path, key), value, data[key], shape)
    return data


def coerce_node(
    cls: type[N], given: Mapping[Any, Any], shape: Size, depth: int = 1, path: Path = ()
) -> N:
    node = object.__new__(cls)
    state = node.__dict__
    state["_data"] = coerce_entries(node, given, shape, depth, path)
    state["_shape"] = shape
    if depth == 1:
        state["_nested"] = False
    return node


def check_nesting(node: Node, depth: int, host: Node | None = None) -> None:
    """Raise if `node` goes too deep from `depth`, or contains the `host` it is about to join."""
    if depth > MAX_DEPTH or node is host:
        raise too_deep()
    for value in node._data.values():
        if type(value) is not Tensor and isinstance(value, Node):
            check_nesting(value, depth + 1, host)


def with_batch_size(node: N, shape: Size, depth: int = 1) -> N:
    """A view of the same leaves under another batch size, checked."""
    if depth > MAX_DEPTH:
        raise too_deep()
    data = {}
    for key, value in node._data.items():
        try:
            if isinstance(value, Node):
                has_more = len(value._shape) > len(node._shape)
                own = value._shape if has_more and value._shape[: len(shape)] == shape else shape
                data[key] = with_batch_size(value, own, depth + 1)
            else:
                data[key] = coerce(
                    as_sample_value(value) if node._shape and not shape else value, shape, depth
                )
        except (TypeError, ValueError) as error:
            add_path(error, key)
            raise
    return as_view(build_like(node, data, shape, depth > 1), node)


def as_sample_value(value: object) -> object:
    """A stored value of a batch that turns out to be one sample."""
    return STORED[type(value)].for_sample(value)


def infer_shape(values: Collection[object]) -> Size:
    rows = common_rows(values, 1)
    if (
        rows == ANY_LENGTH
    ):  # a table's column beside other rows may be a constant, such as a vocabulary
        rows = counts.pop() if len(counts := _foreign_counts(values)) == 1 else rows
    return Size((rows,)) if rows >= 0 else NO_ROWS


def _foreign_counts(values: Iterable[Any]) -> set[int]:
    counts = set()
    for value in values:
        kind = KINDS[type(value)]
        if is_table_column(value):
            counts.add(len(value))
        elif kind.has_keys:
            counts |= _foreign_counts(kind.entries(value).values())
    return counts


def common_rows(values: Iterable[Any], depth: int) -> int:
    if depth > MAX_DEPTH:
        return NOT_A_BATCH  # admit_entries will say where
    rows = ANY_LENGTH
    for value in values:
        cls = type(value)
        own = (
            common_rows(value.values(), depth + 1)
            if cls is dict
            else KINDS[cls].count_rows(value, depth)
        )
        if own == NOT_A_BATCH or (own != ANY_LENGTH and rows != ANY_LENGTH and own != rows):
            return NOT_A_BATCH
        rows = rows if own == ANY_LENGTH else own
    return rows


def as_batch(value: object, shape: Size | None = None) -> Node:
    """`value` if it is a batch, else a batch made from it, of size `shape` or an inferred one."""
    if isinstance(value, Node):
        return value
    entries = entries_of(value)
    shape = KINDS[type(value)].foreign_batch_size(value) if shape is None else shape
    return coerce_node(
        Node._untyped, entries, infer_shape(entries.values()) if shape is None else shape
    )


def is_empty_batch(node: Node) -> bool:
    """Whether it is `NestedBatch()`, the natural start for a loop that accumulates."""
    return tuple(node._shape) in ((), (0,)) and not node._data


def require_rows(node: Node) -> int:
    """The size of the first batch dimension. For a sample, an error that says why it is one."""
    if node._shape:
        return node._shape[0]
    by_rows: dict[int, list[str]] = {}
    for path, value in leaves(node):
        rows = common_rows([unwrap(value)], 1) if holds_rows(value) else ANY_LENGTH
        if rows != ANY_LENGTH:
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
