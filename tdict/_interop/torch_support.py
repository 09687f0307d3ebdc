"""Making batches work with torch: its functions, its pytrees, `torch.load` and multiprocessing."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Size

from .._arrays.backend import Array, is_array, to_tensor
from .._arrays.mapped import MappedFile
from .._arrays.torch_private import COLLATES, MappingKey, is_jagged, register_pytree_node
from .._inspect.compare import allclose
from .._join.stacking import cat, default_collate, stack, where
from .._kinds.column import coerce_list
from .._kinds.column_storage import Column, SampleObject, nested_shape
from .._kinds.constant import Const, Implied
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged
from .._kinds.ragged.jagged import (
    Jagged,
    dump_ragged_context,
    flatten_ragged,
    load_ragged_context,
    unflatten_ragged,
)
from .._ops.apply import map_to_copy
from .._ops.construct import show_to_sharding
from .._ops.shapes import broadcast_to, flip, index_select, movedim, narrow, roll, swapaxes, tile
from .._storage.loading import JsonDecoder
from .._storage.saving import JsonEncoder
from .._storage.transport import reduce_batch, reduce_mapped_file
from .._tree.coerce import coerce
from .._tree.kind import KINDS, register
from .._tree.node import NO_ROWS, Entries, Node, Struct, build, build_like, untyped
from .._tree.stored_kind import STORED, StoredKind, backing_arrays
from .._tree.structs import MutableStruct, build_struct, same_struct_type
from .._tree.values import describe, has_keys, holds_rows, same, unbox, unwrap
from . import (
    from_table,  # noqa: F401
    peers,  # noqa: F401
)


class Context(NamedTuple):
    """All that a pytree keeps of a node besides its children.

    Two contexts are equal if their `keys`, structure types and constants are. So sizes, and the
    order of a batch's entries, may differ.

    A stored batch size would be wrong inside vmap. So `unflatten_batch` reads it from the children
    that come back, with the help of `trailing`. This is a tuple of plain data because strict export
    must be able to treat it as a constant.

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


def _freeze(value: Node | Const[object], ndim: int) -> tuple[Any, ...]:
    """Return a constant, or a node of constants, as a tuple of plain data.

    A constant gives `(value, is_implied)`. A node gives its frozen members, its class, its
    structure type or None, and the sizes of its batch dimensions after the first `ndim`.
    """
    if not isinstance(value, Node):
        return value._value, type(value) is Implied
    members = {key: _freeze(member, ndim) for key, member in value._data.items()}
    struct = value._type if isinstance(value, Struct) else None
    return members, type(value), struct, tuple(value._shape[ndim:])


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


def unflatten_batch(cls: type[Node], values: Iterable[object], context: Context) -> Node:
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


# The torch functions that accept a batch, and the batch operation that each of them calls.

_SAME_AS_METHODS: Final = [
    "unbind",
    "split",
    "chunk",
    "tensor_split",
    "gather",
    "clone",
    "detach",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "permute",
    "transpose",
    "repeat_interleave",
]
_SHAPE_FUNCTIONS: Final = (flip, roll, narrow, movedim, swapaxes, tile, broadcast_to, index_select)
_LIKE_FUNCTIONS: Final = ["zeros_like", "ones_like", "empty_like"]
# torch's names for arguments, and tdict's names for them.
_RENAMED: Final = {
    "axis": "dim",
    "tensors": "items",
    "split_size_or_sections": "size_or_sizes",
    "chunks": "n",
    "sections": "indices_or_sections",
    "indices": "indices_or_sections",
}


def _call_method(name: str, *args: object, **options: object) -> object:
    """Call the method `name` with the arguments of torch's function of that name."""
    batch, *rest = (options.pop("input"), *args) if "input" in options else args
    if not isinstance(batch, Node):
        raise TypeError(f"torch.{name} takes a batch as its first argument, got {describe(batch)}")
    rest += [options.pop(key) for key in ("shape", "dims") if key in options]
    return getattr(batch, name)(*rest, **options)


def _like(name: str, input: Node, **options: object) -> Node:
    """Call a function such as `zeros_like` on each array.

    An ndarray goes to NumPy's function, unless there are keyword options, which only torch's takes.
    """

    def make(array: Array) -> object:
        if isinstance(array, np.ndarray) and not options:
            return getattr(np, name)(array)
        return getattr(torch, name)(to_tensor(array), **options)

    return map_to_copy(input, make)


def _where(condition: Array, input: object, other: Node) -> Node:
    if isinstance(input, Node):
        return where(input, condition, other)
    return where(other, ~condition, input)


def _allclose(
    input: object, other: object, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    if not isinstance(input, Node):
        raise TypeError(
            f"expected two batches to compare, got {describe(input)} and a batch. To compare one "
            "entry, pass batch[key]"
        )
    return allclose(input, other, rtol, atol, equal_nan)


_FUNCTIONS: Final[dict[object, Callable[..., object]]] = {
    **{getattr(torch, name): partial(_call_method, name) for name in _SAME_AS_METHODS},
    **{getattr(torch, function.__name__): function for function in _SHAPE_FUNCTIONS},
    torch.moveaxis: movedim,
    torch.stack: stack,
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), cat),
    torch.where: _where,
    torch.allclose: _allclose,
    torch.equal: partial(_allclose, rtol=0, atol=0),  # as for tensors, NaN does not equal NaN
    **{getattr(torch, name): partial(_like, name) for name in _LIKE_FUNCTIONS},
}


def call_torch_function(function: object, args: Sequence[object], kwargs: Entries | None) -> object:
    """Run the torch `function` on batches, or raise TypeError if it does not accept them."""
    name = getattr(function, "__name__", function)
    if function not in _FUNCTIONS:
        raise TypeError(
            f"torch's {name} does not take a NestedBatch. To call it on each tensor, use "
            f"batch.apply(lambda x: ...)"
        )
    options = {_RENAMED.get(key, key): value for key, value in (kwargs or {}).items()}
    if options.pop("out", None) is not None:
        raise TypeError(f"torch.{name} takes no out= here. Write out.copy_(torch.{name}(...))")
    return _FUNCTIONS[function](*args, **options)


# Registering the batch classes with torch and with multiprocessing.


def _register_pytree(cls: type[Node], name: str) -> None:
    register_pytree_node(
        cls,
        flatten,
        partial(unflatten_batch, cls),
        serialized_type_name=name,
        to_dumpable_context=dump_context,
        from_dumpable_context=load_context,
        flatten_with_keys_fn=flatten_with_keys,
    )


def _ragged_with_keys(rows: AnyRagged) -> tuple[list[tuple[Any, object]], object]:
    (values,), context = flatten_ragged(rows)
    return [(MappingKey("values"), values)], context


def _full_name(cls: object) -> str:
    return f"{getattr(cls, '__module__', '')}.{getattr(cls, '__qualname__', '')}"


def _allow_in_weights_only(cls: type) -> None:
    """Let `torch.load(weights_only=True)` load instances of `cls`.

    torch finds a class by its name, so a class that is defined again replaces the old one.
    """
    allowed = torch.serialization.get_safe_globals()
    others = [known for known in allowed if _full_name(known) != _full_name(cls)]
    if len(others) < len(allowed):
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(others)
    torch.serialization.add_safe_globals([cls])


def register_class(cls: type[Node]) -> None:
    """Register a batch class with the kinds, pytrees, multiprocessing, `torch.load` and FSDP.

    These registries go by exact type, so every subclass is registered too.
    """
    register(KINDS[Node], cls)
    _register_pytree(cls, _full_name(cls))
    ForkingPickler.register(cls, reduce_batch)
    _allow_in_weights_only(cls)
    show_to_sharding(cls)


def register_library(untyped_class: type[Node]) -> None:
    """Register `NestedBatch`, passed as `untyped_class`, and tdict's other types, on import."""
    register_class(untyped_class)
    COLLATES[untyped_class] = default_collate
    _register_pytree(Struct, "tdict.tuple")
    _register_pytree(MutableStruct, "tdict.dataclass")
    ForkingPickler.register(MappedFile, reduce_mapped_file)
    torch.serialization.add_safe_globals([Const, Ragged])
    for cls in (Ragged, Jagged):
        register_pytree_node(
            cls,
            flatten_ragged,
            unflatten_ragged,
            serialized_type_name=f"tdict.{cls.__name__}",
            to_dumpable_context=dump_ragged_context,
            from_dumpable_context=load_ragged_context,
            flatten_with_keys_fn=_ragged_with_keys,
        )
    COLLATES[Ragged] = lambda rows, **_: stack([{"rows": row} for row in rows])._data["rows"]
