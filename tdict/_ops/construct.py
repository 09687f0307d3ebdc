"""Filling a new batch from its constructor's arguments, from a rollout, or for DDP and FSDP."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, cast

import numpy as np
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Array, is_array, is_tensor
from .._arrays.torch_private import is_called_by_sharding
from .._tree.coerce import (
    as_int,
    as_shape,
    coerce,
    coerce_entries,
    coerce_node,
    common_rows,
    infer_shape,
    with_batch_size,
)
from .._tree.errors import MAX_DEPTH, add_path, show_path, too_deep
from .._tree.kind import KINDS
from .._tree.node import Entries, Node, Origin, Path, as_view, replace_contents
from .._tree.sharing import as_view_of_all, track_sharing, with_arrays
from .._tree.structs import build_struct, is_struct, struct_type
from .._tree.values import (
    describe,
    entries_of,
    has_keys,
    holds_rows,
    is_mapping,
    is_table_column,
)
from .._tree.walk import batch_arrays, leaves, shallow_copy
from .attributes import CONSTRUCTOR_OPTIONS, refuse_options
from .keys import SourceKey, restore
from .windows import take_rows

# Showing a batch's tensors to DDP and FSDP, which look only inside builtins and dataclasses.
#
# When DDP or FSDP asks, every batch appears to be a dataclass with one field, which lists its
# tensors. Other callers do not see that field. If they did, `dataclasses.asdict`, `pprint` and
# Lightning would stop treating a batch as a mapping.

TENSORS: Final = "_tensors_for_sharding"
_FIELDS: Final = vars(dataclasses.make_dataclass("Tensors", [TENSORS]))["__dataclass_fields__"]


class _Fields:
    """A descriptor for `__dataclass_fields__` that gives DDP and FSDP the one field `TENSORS`.

    Attributes:
        declared: The class's real fields, which other callers get. None if it is not a dataclass.
    """

    def __init__(self, declared: object) -> None:
        self.declared = declared

    def __get__(self, batch: object, owner: object = None) -> object:
        """Give DDP and FSDP their one field. To others, only a typed batch is a dataclass."""
        is_eager = not is_dynamo_compiling()
        if is_eager and is_called_by_sharding():
            return _FIELDS
        if self.declared is not None:
            return self.declared
        # `dir` lists this name on the class, so it must exist there. Only a metaclass could hide
        # it, and that would clash with the metaclass of a user's mixin.
        # `is_dataclass` and `fields`, which also ask the class, must still find nothing.
        if is_eager and batch is None and sys._getframe(1).f_globals is not vars(dataclasses):
            return self
        raise AttributeError("__dataclass_fields__")


def list_tensors(node: Node) -> tuple[Callable[[], Node], list[Array], list[Tensor]]:
    """Return the value of the field that DDP and FSDP see.

    Returns:
        The batch, inside a function so that they do not look into it. Then its tensors, and the
        tensors requiring grad that ragged values are cut from. The last are listed because a
        backward pass may reach only them.
    """
    tensors = batch_arrays(node, is_tensor)
    wrappers = [leaf for _, leaf in leaves(node) if not is_array(leaf)]
    parts = [part for leaf in wrappers for part in getattr(leaf, "__dict__", {}).values()]
    return lambda: node, tensors, [p for p in parts if is_tensor(p) and p.requires_grad]


def fill_from_tensors(node: Node, listed: object) -> None:
    """Initialise `node` from `listed`, a result of `list_tensors` whose tensors may be new.

    `node` becomes the listed batch, with the listed tensors in place of the old ones.
    """
    source, tensors, _ = cast(tuple[Callable[[], Node], list[Array], object], listed)
    replace_contents(node, track_sharing(with_arrays(source(), tensors, is_tensor), source()))


def show_to_sharding(cls: Any) -> None:
    """Make the batch class `cls` look like a dataclass to DDP and FSDP.

    They rebuild a dataclass by calling its class, so a custom `__init__` is wrapped to accept the
    field `TENSORS`. Calling this function again on the same class is harmless.
    """
    fields = vars(cls).get("__dataclass_fields__")
    if not isinstance(fields, _Fields):
        if not fields and dataclasses.is_dataclass(cls):
            fields = cls.__dataclass_fields__
        setattr(cls, "__dataclass_fields__", _Fields(fields))  # noqa: B010
    original = cls.__init__
    if original is not Node._untyped.__init__ and not hasattr(original, "__wrapped__"):

        @functools.wraps(original)
        def __init__(self: Node, /, *args: object, **kwargs: object) -> None:
            if TENSORS in kwargs:
                return fill_from_tensors(self, kwargs[TENSORS])
            original(self, *args, **kwargs)

        cls.__init__ = __init__


# Filling a new batch from the arguments of its constructor.


def as_entries(data: object, *, explains: bool = True) -> Entries:
    """Return the entries of a namedtuple, a dataclass, or anything that `dict` accepts.

    If `dict` refuses `data`, raise a TypeError with advice, or `dict`'s error if not `explains`.
    """
    keyed = _as_keyed(data, explains)
    if isinstance(keyed, dict) and SourceKey in map(type, keyed):
        keyed, _ = restore(keyed)
    return entries_of(keyed)


def _as_keyed(data: Any, explains: bool) -> object:
    """Return `data` if it has keys, and otherwise the dict of its pairs."""
    if has_keys(data) and type(data) is not tuple:
        return data
    items = data
    is_iterable = isinstance(data, Iterable) or np.iterable(data)  # the compiler traces the first
    if is_iterable and not hasattr(data, "keys"):
        items = list(data)
        # `dict` would mistake a sample or a table column of two values for a key and its value.
        if any(is_mapping(i) or isinstance(i, np.void) or is_table_column(i) for i in items):
            raise _not_entries(data)
    try:
        return dict(items)
    except (TypeError, ValueError):
        if explains:
            raise _not_entries(data) from None
        raise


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
    if entries:
        if TENSORS in entries:
            return fill_from_tensors(node, entries[TENSORS])
        refuse_options(node, entries, CONSTRUCTOR_OPTIONS)
    state, schema = node.__dict__, node._schema
    state["_nested"] = False
    shape = None if batch_size is None else as_shape(batch_size)
    remembered = None  # the batch size that the keys know of
    if entries and SourceKey in map(type, entries):
        entries, remembered = restore(entries)
    values = entries
    if isinstance(data, Node):
        data = data if schema is None else schema.with_constants(data)
        if shape is None and schema is not None and not isinstance(data, type(node)):
            shape = schema.exact_shape(data._data)
        source = shallow_copy(data) if shape is None else with_batch_size(data, shape)
        values, shape = {**source._data, **entries}, source._shape
        as_view(node, source)
    elif data is not None:
        keyed = data if type(data) is dict else _as_keyed(data, explains=True)
        remembered = None
        if isinstance(keyed, dict) and SourceKey in map(type, keyed):
            keyed, remembered = restore({**keyed, **entries})
            entries = {}
        # A plain dict skips `entries_of`, since `coerce_entries` checks its keys anyway.
        values = keyed if type(keyed) is dict and schema is None else entries_of(keyed)
        values = {**values, **entries} if entries else values
        if shape is None and type(keyed) is not dict:
            shape = KINDS[type(keyed)].foreign_batch_size(keyed)
    if shape is None and remembered is not None:
        exact = None if schema is None else schema.exact_shape(schema.with_constants(values))
        shape = remembered if exact is None else exact
    if schema is not None:
        if not is_dynamo_compiling() and type(vars(type(node)).get("__dataclass_fields__")) is dict:
            show_to_sharding(type(node))  # a redundant @dataclass has undone the first call
        return schema.fill(node, values, shape, origin)
    shape = infer_shape(values.values()) if shape is None else shape
    state["_data"] = coerce_entries(node, values, shape)
    state["_shape"] = shape


# Pairing each step of a rollout with its successor.


def _row_count(value: object) -> int | None:
    """Return the number of rows of `value`, or None if it has no count to compare.

    That is the case for a constant, and for any value with keys except a batch that has rows.
    """
    if has_keys(value) and not (isinstance(value, Node) and value._shape and holds_rows(value)):
        return None
    count = common_rows([value], 1)
    return count if count >= 0 else None


def _row_counts(node: object, path: Path) -> Iterator[tuple[Path, int]]:
    """Yield the path and row count of each entry, looking inside those that have no count."""
    if len(path) >= MAX_DEPTH:
        raise add_path(too_deep(), *path)
    for key, value in entries_of(node).items():
        count = _row_count(value)
        if count is not None:
            yield (*path, key), count
        elif has_keys(value):
            yield from _row_counts(value, (*path, key))


def from_rollout(data: object, length: int | None, next_key: str | None) -> Node:
    """Return a batch of `length` steps, from entries that have `length` rows or one more.

    An entry with one more row is split into two overlapping views. The view without the last row
    keeps the key. The view without the first row goes under `next_key`, or is dropped if `next_key`
    is None. `length` defaults to the fewest rows of any entry.
    """
    if not has_keys(data):
        raise TypeError(f"expected a mapping of arrays, got {describe(data)}")
    counts = list(_row_counts(data, ()))
    if length is None and not counts:
        raise ValueError(
            "no entry has rows. Pass arrays or lists with one row per step, or length="
        )
    steps = min(count for _, count in counts) if length is None else as_int(length)
    for path, count in counts:
        if count - steps not in (0, 1) or steps < 0:
            shortest = show_path(min(counts, key=lambda pair: pair[1])[0])
            origin = f" ({shortest} has {steps})" if length is None else ""
            message = f"expected {steps} or {steps + 1} rows{origin}, got {count}. Trim it first"
            raise add_path(ValueError(message), *path)
    now, following = _split_steps(data, steps)
    if following and next_key is not None:
        if next_key in now:
            raise ValueError(f"the key {next_key!r} is taken. Pass another next_key")
        now[next_key] = following
    result = shallow_copy(coerce_node(Node._untyped, now, Size((steps,))))
    return as_view_of_all(result, _batches_in(data))


def _split_steps(node: object, steps: int) -> tuple[Entries, Entries]:
    """Return the entries for the steps, and the entries for the successors of those steps."""
    now: Entries = {}
    following: Entries = {}
    for key, value in entries_of(node).items():
        count = _row_count(value)
        if count == steps + 1:
            stored = coerce(value, Size([count]))
            now[key] = take_rows(stored, Size([count]), slice(steps))
            following[key] = take_rows(stored, Size([count]), slice(1, None))
        elif count is None and has_keys(value):
            inner, inner_following = _split_steps(value, steps)
            now[key] = _same_container(value, inner, steps)
            if inner_following:
                is_full = all(k in inner_following or not _has_rows(v) for k, v in inner.items())
                following[key] = (
                    _same_container(value, {**inner, **inner_following}, steps)
                    if is_full and is_struct(value)
                    else inner_following
                )
        else:
            now[key] = value
    return now, following


def _has_rows(value: object) -> bool:
    return any(_row_counts({"": value}, ()))


def _same_container(original: object, entries: Entries, steps: int) -> object:
    """Return `entries` as a structure of the type of `original`, or as they are for a mapping."""
    if is_mapping(original):
        return entries
    node = coerce_node(Node._untyped, entries, Size((steps,)))
    return build_struct(struct_type(original), node._data, node._shape)


def _batches_in(node: object) -> Iterator[Node]:
    """Yield the outermost batches in `node`, which may be `node` itself."""
    if isinstance(node, Node):
        yield node
    elif has_keys(node):
        for value in entries_of(node).values():
            yield from _batches_in(value)
