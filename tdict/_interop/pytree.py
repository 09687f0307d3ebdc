"""Batches as pytree nodes, for tree_map, vmap, grad, export and DDP."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Size

from .._arrays.backend import is_array
from .._arrays.torch_private import MappingKey, is_jagged
from .._kinds.column.kind import coerce_list
from .._kinds.column.nested_lists import nested_shape
from .._kinds.column.storage import Column, SampleObject
from .._kinds.constant import Const, Implied
from .._kinds.ragged import access
from .._kinds.ragged.array import Ragged
from .._storage.loading import JsonDecoder
from .._storage.saving import JsonEncoder
from .._tree.coerce import coerce
from .._tree.kind import KINDS
from .._tree.node import NO_ROWS, Entries, Node, Struct, build, build_like, untyped
from .._tree.stored_kind import STORED, StoredKind, backing_arrays
from .._tree.structs import build_struct, same_struct_type, struct_type
from .._tree.values import has_keys, holds_rows, same, unbox, unwrap


class Context(NamedTuple):
    """All that a pytree keeps of a node besides its children.

    Two contexts are equal if their `keys`, structure types and constants are. So sizes, and the
    order of a batch's entries, may differ.

    A stored batch size would be wrong inside vmap. So `unflatten` reads the batch size from the
    children that come back, with the help of `trailing`. This is a tuple of plain data because
    strict export must be able to treat it as a constant.

    Attributes:
        order: All keys, in the node's order.
        keys: The keys of the children. A batch's are sorted, so that two trees pair up by key.
        columns: The keys of the children that are list columns.
        fixed: The constants, and the nodes that hold only constants, as `_freeze` gives them.
        trailing: How many dimensions of the first child are not batch dimensions.
        shape: The batch size if there are list columns or no children, and otherwise `()`.
        struct: The user's type if the node is a structure, and otherwise None.
    """

    order: list[str]
    keys: list[str]
    columns: list[str]
    fixed: Entries
    trailing: int
    shape: tuple[int, ...]
    struct: type | None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Context)
            and self.keys == other.keys
            and same_struct_type(self.struct or Node, other.struct or Node)
            and same(_constants(self.fixed), _constants(other.fixed))
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(tuple(self.keys))

    def __repr__(self) -> str:
        return f"keys {self.keys} and constants {_constants(self.fixed)}"


def _freeze(value: Any, ndim: int) -> tuple[Any, ...]:
    """Return a constant, or a node of constants, as a tuple of plain data.

    A constant gives `(value, is_implied)`. A node gives its frozen members, its class, its
    structure type or None, and the sizes of its batch dimensions after the first `ndim`.
    """
    if not isinstance(value, Node):
        return value._value, type(value) is Implied
    members = {key: _freeze(member, ndim) for key, member in value._data.items()}
    return (
        members,
        type(value),
        struct_type(value) if isinstance(value, Struct) else None,
        tuple(value._shape[ndim:]),
    )


def _thaw(frozen: tuple[Any, ...], shape: Size) -> object:
    """Rebuild what `_freeze` was given, as an entry of a node with the batch size `shape`."""
    if len(frozen) == 2:
        return (Implied if frozen[1] else Const)(frozen[0])
    members, cls, struct, extra = frozen
    data = {key: _thaw(member, shape) for key, member in members.items()}
    shape = Size((*shape, *extra))
    return build_struct(struct, data, shape) if struct else build(cls, data, shape, nested=True)


def _constants(fixed: Entries) -> Entries:
    """Return the bare values of frozen entries, in nested dicts."""
    return {key: f[0] if len(f) == 2 else _constants(f[0]) for key, f in fixed.items()}


def _dims_of(value: object) -> Sequence[int]:
    """Return the sizes of the leading dimensions of a child that could be batch dimensions."""
    if isinstance(value, Node):
        return value._shape
    if isinstance(value, Ragged):
        return access.batch_size_of(value)
    if is_array(value):
        return value.shape[: 1 if is_jagged(value) else None]
    arrays = backing_arrays(value) if isinstance(KINDS[type(value)], StoredKind) else []
    return arrays[0].shape if arrays else ()


def flatten(node: Node) -> tuple[list[object], Context]:
    """Return the pytree children of `node`, which are its entries with rows, and its context."""
    data, ndim = node._data, len(node._shape)
    struct = node._type if isinstance(node, Struct) else None
    fixed = {key: _freeze(value, ndim) for key, value in data.items() if not holds_rows(value)}
    keys = [key for key in (data if struct else sorted(data)) if key not in fixed]
    columns = [key for key in keys if not has_keys(data[key]) and STORED[type(data[key])].is_list]
    children = [unwrap(data[key]) if key in columns else unbox(data[key]) for key in keys]
    trailing = len(_dims_of(children[0])) - ndim if keys and keys[0] not in columns else 0
    shape = tuple(node._shape) if columns or not keys else ()
    return children, Context(list(data), keys, columns, fixed, trailing, shape, struct)


def flatten_with_keys(node: Node) -> tuple[list[tuple[Any, object]], Context]:
    """Return what `flatten` does, with each child in a pair after its pytree key."""
    children, context = flatten(node)
    return list(zip([MappingKey(key) for key in context.keys], children, strict=True)), context


def _common_shape(children: Entries, context: Context) -> Size:
    """Return the batch size for `children`, whose shapes a transform may have changed.

    It is the first child's shape without its trailing dimensions, cut to what all children share.
    """
    shape = None
    for key, child in children.items():
        if key in context.columns:
            dims = nested_shape(child, len(context.shape))
            dims += context.shape[len(dims) :] if 0 in dims else ()  # an empty list hides the rest
        else:
            dims = tuple(_dims_of(child))
        if shape is None:
            shape = dims[: max(len(dims) - context.trailing, 0)]
        common = 0
        while common < min(len(shape), len(dims)) and shape[common] == dims[common]:
            common += 1
        shape = shape[:common]
    return Size(context.shape if shape is None else shape)


def unflatten(cls: type[Node], values: Iterable[object], context: Context) -> Node:
    """Build a `cls`, or the context's structure, from the children `values` and a `context`.

    A child need not be an array, since `tree_map` may return any object.
    """
    children = dict(zip(context.keys, values, strict=True))
    shape = _common_shape(children, context)
    data = {}
    for key in context.order:
        child = _thaw(context.fixed[key], shape) if key in context.fixed else children[key]
        if key in context.columns:
            child = coerce_list(child, shape) if shape else Column(child, shape)
        elif isinstance(child, Node):
            child = build_like(child, child._data, child._shape, nested=True)
        elif is_jagged(child):
            child = coerce(child, shape)
        elif not isinstance(KINDS[type(child)], StoredKind):
            child = SampleObject(child, NO_ROWS)  # so that `flatten` returns any object unchanged
        data[key] = child
    return build_struct(context.struct, data, shape) if context.struct else build(cls, data, shape)


def dump_context(context: Context) -> str:
    """Return `context` as JSON, for `torch.export.save`. Raise if a constant holds an array."""
    encoder = JsonEncoder()
    constants = {key: _thaw(frozen, NO_ROWS) for key, frozen in context.fixed.items()}
    tree = encoder.node(untyped(constants, NO_ROWS))
    if encoder.arrays:
        raise TypeError("an exported program cannot store a constant array. Pass it as an argument")
    struct = context.struct and [encoder.struct_type(context.struct, context.order)]
    return json.dumps({**context._asdict(), "version": 1, "fixed": tree, "struct": struct})


def load_context(text: str) -> Context:
    """Return the context that `dump_context` wrote as `text`."""
    state = json.loads(text)
    decoder = JsonDecoder(().__getitem__)
    fixed = {key: _freeze(value, 0) for key, value in decoder.node(state["fixed"])._data.items()}
    order, keys, columns = state["order"], state["keys"], state["columns"]
    struct = state["struct"] and decoder.struct_type(state["struct"][0], order)
    return Context(order, keys, columns, fixed, state["trailing"], tuple(state["shape"]), struct)
