"""Filling a new batch from the arguments of its constructor."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from .._tree.coerce import as_shape, coerce_entries, infer_shape, with_batch_size
from .._tree.kind import KINDS
from .._tree.node import Entries, Node, Origin, as_view
from .._tree.values import describe, entries_of, has_keys, is_mapping, is_table_column
from .._tree.walk import shallow_copy
from .fsdp import TENSORS, fill_from_tensors, show_to_sharding
from .guesses import CONSTRUCTOR_OPTIONS, refuse_options
from .rebuilt import SourceKey, restore


def as_entries(data: Any, *, explains: bool = True) -> Entries:
    """Return the entries of a namedtuple, a dataclass, or anything that `dict` accepts.

    If `dict` refuses `data`, raise a TypeError with advice, or `dict`'s error if not `explains`.
    """
    keyed = _as_keyed(data, explains)
    if isinstance(keyed, dict) and SourceKey in map(type, keyed):
        keyed, _ = restore(keyed)
    return entries_of(keyed)


def _as_keyed(data: Any, explains: bool) -> Any:
    """Return `data` if it has keys, and otherwise the dict of its pairs."""
    if has_keys(data) and type(data) is not tuple:
        return data
    items = data
    is_iterable = isinstance(data, Iterable) or np.iterable(data)  # the compiler traces the first
    if is_iterable and not hasattr(data, "keys"):
        items = [_checked_pair(item, data) for item in data]
    try:
        return dict(items)
    except (TypeError, ValueError):
        if explains:
            raise _not_entries(data) from None
        raise


def _checked_pair(item: object, data: object) -> object:
    """Return `item`, unless it is a sample or a table column.

    `dict` would mistake such an item, if it has two values, for a key and its value.
    """
    if is_mapping(item) or isinstance(item, np.void) or is_table_column(item):
        raise _not_entries(data)
    return item


def _not_entries(data: object) -> TypeError:
    return TypeError(
        f"expected a mapping or an iterable of (key, value) pairs, got {describe(data)}. To "
        "join samples, use NestedBatch.stack, and for a table NestedBatch.from_table"
    )


def construct(
    node: Node, data: object, batch_size: object, entries: Entries, origin: Origin
) -> None:
    """Give the uninitialised `node` its entries and its batch size.

    Args:
        node: The new batch.
        data: None, anything that `as_entries` accepts, or a batch, of which `node` becomes a view.
        batch_size: The user's batch size, or None to take it from `data` or infer it.
        entries: The keyword entries, which override those of `data`.
        origin: How strictly the fields of a typed batch are checked.
    """
    if TENSORS in entries:
        return fill_from_tensors(node, entries[TENSORS])
    if entries:
        refuse_options(node, entries, CONSTRUCTOR_OPTIONS)
    state = node.__dict__
    state["_nested"] = False
    shape = None if batch_size is None else as_shape(batch_size)
    remembered = None
    if data is not None and type(data) is not dict:
        data = _as_keyed(data, explains=True)
    if entries and SourceKey in map(type, entries):
        entries, remembered = restore(entries)
        remembered = remembered if data is None else None
    if isinstance(data, dict) and SourceKey in map(type, data):
        data, remembered = restore({**data, **entries})
        entries = {}
    schema, values, source = node._schema, entries, None
    if isinstance(data, Node):
        data = data if schema is None else schema.with_constants(data)
        if shape is None and schema is not None and not isinstance(data, type(node)):
            shape = schema.exact_shape(data._data)
        source = shallow_copy(data) if shape is None else with_batch_size(data, shape)
        values, shape = {**source._data, **entries}, source._shape
    elif data is not None:
        # A plain dict skips `as_entries`, since `coerce_entries` checks its keys anyway.
        values = data if type(data) is dict and schema is None else as_entries(data)
        values = {**values, **entries} if entries else values
        if shape is None and type(data) is not dict:
            shape = KINDS[type(data)].foreign_batch_size(data)
    if shape is None and remembered is not None:
        exact = None if schema is None else schema.exact_shape(schema.with_constants(values))
        shape = remembered if exact is None else exact
    if source is not None:
        as_view(node, source)
    if schema is not None:
        if not is_dynamo_compiling() and type(vars(type(node)).get("__dataclass_fields__")) is dict:
            show_to_sharding(type(node))  # a redundant @dataclass has undone the first call
        return schema.fill(node, values, shape, origin)
    if shape is None:
        shape = infer_shape(values.values())
    state["_data"] = coerce_entries(node, values, shape)
    state["_shape"] = shape
