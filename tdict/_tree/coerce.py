"""The checks on entry, which turn a user's keys, sizes and values into their stored forms."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any, Final, Literal, TypeVar

import torch
from numpy import ndarray
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import has_dims
from .errors import (
    MAX_DEPTH,
    AtKey,
    NoRowsError,
    add_path,
    bad_key,
    not_rows,
    show_path,
    show_some,
    too_deep,
)
from .kind import ANY_LENGTH, KINDS, NOT_A_BATCH
from .node import NO_ROWS, Entries, N, Node, Path, Struct, add_parent, as_view, build_like
from .sharing import share_with_table
from .stored_kind import STORED
from .values import entries_of, has_keys, holds_rows, is_table_column, unwrap
from .walk import leaves

K = TypeVar("K")  # a key that has not been checked yet

# The most rows or elements that an argument may ask for, and the most separate Python objects.
MAX_SIZE: Final = 2**40
MAX_OBJECTS: Final = 2**24


def as_int(value: Any) -> int:
    """Return `value` as an int, or raise TypeError. A symbolic size stays symbolic."""
    # operator.index would fix a size that the compiler is keeping symbolic.
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def check_sizes(name: str, sizes: Sequence[int], most: int = MAX_SIZE) -> None:
    """Raise ValueError if the argument `name` asks for `sizes` whose product is over `most`."""
    if is_dynamo_compiling():  # a comparison would constrain a symbolic size
        return
    if prod([abs(size) for size in sizes if type(size) is int and size]) > most:
        raise ValueError(f"{name} is too large: it may ask for at most {most:,}. Ask for less")


def as_size(value: object, name: str, least: Literal[0, 1] = 0, most: int = MAX_SIZE) -> int:
    """Return `value`, the argument called `name`, as an int from `least` to `most`."""
    size = as_int(value)
    if size < least:
        rule = "must be positive" if least else "cannot be negative"
        raise ValueError(f"{name} {rule}, got {size}")
    check_sizes(name, [size], most)
    return size


def as_shape(size: Any) -> Size:
    """Return a `batch_size` argument, which is an int or a sequence of ints, as a `Size`."""
    if type(size) is tuple and not size:
        return NO_ROWS  # always the same object, so that stack can compare sizes by identity
    only = size[0] if type(size) in (tuple, list, Size) and len(size) == 1 else size
    if type(only) is int and only >= 0 and (is_dynamo_compiling() or only <= MAX_SIZE):
        return Size((only,))
    try:
        many = isinstance(size, Sequence) or has_dims(size)
        shape = Size([as_int(n) for n in size] if many else [as_int(size)])
    except TypeError:
        raise TypeError(f"batch_size must be an int or a sequence of ints, got {size!r}") from None
    if any(n < 0 for n in shape):
        raise ValueError(f"batch_size cannot be negative, got {tuple(shape)}")
    check_sizes("batch_size", shape)
    return shape


def as_path(key: object) -> Path:
    """Return a key, which is a string or a tuple of strings, as a tuple of plain strings."""
    if isinstance(key, str):
        # `str` would give an enum's name, and the compiler gets `str.__str__` wrong.
        return (key,) if type(key) is str else ("".join([key]),)
    if isinstance(key, tuple) and key and all(isinstance(part, str) for part in key):
        return tuple(as_path(part)[0] for part in key)
    raise bad_key(key)


class _PathDict(dict[str, object]):
    """A dict that `nest_paths` made, and may add to. The user's dicts are never changed."""


def nest_paths(pairs: Iterable[tuple[object, object]]) -> Entries:
    """Return nested dicts for pairs of a key and a value, where a key may be a path.

    nest_paths([(("a", "b"), 1), ("c", 2)]) == {"a": {"b": 1}, "c": 2}
    """
    entries = _PathDict()
    for key, value in pairs:
        path = as_path(key)
        node: object = entries
        for part in path[:-1]:
            node = node.setdefault(part, _PathDict()) if isinstance(node, _PathDict) else None
        if not isinstance(node, _PathDict) or path[-1] in node:
            raise ValueError(
                f"the key {show_path(path)} collides with another entry. Rename or drop one"
            )
        node[path[-1]] = value
    return dict(entries)


def coerce(value: object, shape: Size, depth: int = 1) -> Any:
    """Check that `value` fits the batch size `shape`, and return the form to store."""
    return KINDS[type(value)].coerce(value, shape, depth)


def coerce_entries(parent: Node, values: Mapping[Any, Any], shape: Size, depth: int = 1) -> Entries:
    """Coerce each of `values`, and return the entries for the caller to put in `parent`."""
    if depth > MAX_DEPTH:
        raise too_deep()
    rows = shape[0] if len(shape) == 1 else None
    data = {}
    for key, value in values.items():
        if type(key) is not str:
            return coerce_entries(parent, nest_paths(values.items()), shape, depth)
        cls = type(value)
        if (cls is Tensor or cls is ndarray) and rows is not None:
            try:
                size = value.shape
            except RuntimeError:  # a nested tensor has no shape, so leave it to its kind
                size = ()
            if size and size[0] == rows:
                data[key] = value
                continue
        try:
            if cls is dict:
                data[key] = coerce_node(Node._untyped, value, shape, depth + 1)
                continue
            kind = KINDS[cls]
            data[key] = kind.coerce(value, shape, depth)
        except (TypeError, ValueError) as error:
            add_path(error, key)
            raise
        if data[key] is value:
            add_parent(value, parent)
        elif kind.is_foreign and is_table_column(value):
            share_with_table(parent, [data[key]])
    return data


def coerce_node(cls: type[N], values: Mapping[K, object], shape: Size, depth: int = 1) -> N:
    """Return a new `cls` of batch size `shape` that holds `values`, after coercing them."""
    node = object.__new__(cls)
    data = coerce_entries(node, values, shape, depth)
    node.__dict__.update(_data=data, _shape=shape, _nested=depth > 1)
    return node


def check_nesting(node: Node, depth: int, host: Node | None = None) -> None:
    """Raise if `node` is nested too deeply, or contains `host`, which it is about to be put in."""
    if depth > MAX_DEPTH or node is host:
        raise too_deep()
    for value in node._data.values():
        if type(value) is not Tensor and isinstance(value, Node):
            check_nesting(value, depth + 1, host)


def with_batch_size(node: N, shape: Size, depth: int = 1) -> N:
    """Return a view of `node` under the batch size `shape`, after checking every leaf."""
    if depth > MAX_DEPTH:
        raise too_deep()
    data = {}
    for key, value in node._data.items():
        with AtKey(key):
            if isinstance(value, Node):
                has_more = len(value._shape) > len(node._shape)
                inner = value._shape if has_more and value._shape[: len(shape)] == shape else shape
                data[key] = with_batch_size(value, inner, depth + 1)
            else:
                leaf = as_sample_value(value) if node._shape and not shape else value
                data[key] = coerce(leaf, shape, depth)
    result = build_like(node, data, shape, depth > 1)
    is_tuple = isinstance(node, Struct) and node._type is tuple
    if is_tuple and holds_rows(node) and not holds_rows(result):
        raise not_rows(tuple)
    return as_view(result, node)


def as_sample_value(value: object) -> object:
    """Return the value to store when its batch is reinterpreted as one sample."""
    return STORED[type(value)].for_sample(value)


def infer_shape(values: Collection[object]) -> Size:
    """Return `(n,)` if all `values` that have rows have `n` of them, and otherwise `()`."""
    rows = common_rows(values, 1)
    # Table columns count last: one of another length then raises, and does not make a sample.
    if rows == ANY_LENGTH and len(lengths := _table_column_lengths(values)) == 1:
        rows = lengths.pop()
    return Size((rows,)) if rows >= 0 else NO_ROWS


def _table_column_lengths(values: Iterable[Any]) -> set[int]:
    counts = set()
    for value in values:
        if is_table_column(value):
            counts.add(len(value))
        elif has_keys(value):
            counts |= _table_column_lengths(entries_of(value).values())
    return counts


def common_rows(values: Iterable[object], depth: int) -> int:
    """Return the number of rows that all `values` share, or `ANY_LENGTH` or `NOT_A_BATCH`."""
    if depth > MAX_DEPTH:
        return NOT_A_BATCH  # `coerce_entries` will raise, with the path
    rows = ANY_LENGTH
    for value in values:
        if type(value) is dict:
            count = common_rows(value.values(), depth + 1)
        else:
            count = KINDS[type(value)].count_rows(value, depth)
        if count == NOT_A_BATCH or (count != ANY_LENGTH and rows != ANY_LENGTH and count != rows):
            return NOT_A_BATCH
        rows = rows if count == ANY_LENGTH else count
    return rows


def as_batch(value: object, shape: Size | None = None) -> Node:
    """Return `value` if it is a batch, and otherwise a new batch of its entries.

    The new batch has the size `shape`. By default, its size is the one that `value` declares or
    else an inferred one.
    """
    if isinstance(value, Node):
        return value
    entries = entries_of(value)
    shape = KINDS[type(value)].foreign_batch_size(value) if shape is None else shape
    shape = infer_shape(entries.values()) if shape is None else shape
    return coerce_node(Node._untyped, entries, shape)


def is_empty_batch(node: Node) -> bool:
    """Return whether `node` is `NestedBatch()`, with which a loop of appends usually starts."""
    return tuple(node._shape) in ((), (0,)) and not node._data


def stands_for_any_keys(node: Node) -> bool:
    """Return whether `node` has zero rows and no keys, as a `cat` of nothing has."""
    return not node._data and node._shape == (0,)


def require_rows(node: Node) -> int:
    """Return the number of rows. For a sample, raise an error that says why it has none."""
    if node._shape:
        return node._shape[0]
    by_rows: dict[int, list[str]] = {}
    for path, value in leaves(node):
        rows = common_rows([unwrap(value)], 1) if holds_rows(value) else ANY_LENGTH
        if rows != ANY_LENGTH:
            by_rows.setdefault(rows, []).append(show_path(path))
    counts = ""
    for rows, paths in by_rows.items():
        amount = "no rows" if rows < 0 else "1 row" if rows == 1 else f"{rows} rows"
        counts += f"; {amount} in {show_some(paths)}"
    in_cat = ', or in a cat pass constants="column"' if NOT_A_BATCH in by_rows else ""
    raise NoRowsError(
        f"this operation needs rows, but the batch size is (){counts}. To make a batch, give "
        "every entry the same number of rows, and pass batch_size= or call with_batch_size(). "
        f"Wrap a value that is the same for all rows in Const{in_cat}"
    )


def as_dim(dim: int, ndim: int) -> int:
    """Return `dim` counted from zero, or raise IndexError if it is not one of `ndim` dimensions."""
    dim = as_int(dim)
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"dim {dim} is out of range: expected {-ndim} to {ndim - 1}. Only batch dimensions "
            "count. Make more of them with with_batch_size(), or use apply() to reach the others"
        )
    return dim % ndim


def batch_dim(node: Node, dim: int) -> int:
    """Return `dim` counted from zero, or raise if it is not a batch dimension of `node`."""
    require_rows(node)
    return as_dim(dim, len(node._shape))


def unpack_sizes(sizes: Sequence[Any]) -> list[int]:
    """Return the ints of a `*sizes` argument, called as either `f(2, 3)` or `f((2, 3))`."""
    if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)):
        sizes = sizes[0]
    return [size if type(size) is int else as_int(size) for size in sizes]
