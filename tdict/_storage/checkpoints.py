"""`state_dict` and `load_state_dict`, in the form that `torch.distributed.checkpoint` needs.

That library asks for a state, overwrites its tensors and replaces its other values, and hands it
back. So the state is a copy, and the batch changes in one step at the end.
"""

from collections import OrderedDict, UserList
from collections.abc import Mapping
from typing import SupportsIndex

import torch
from torch import Size

from .._arrays.backend import is_array, is_tensor
from .._ops.devices import detach
from .._ops.keys import exclude, to_dict
from .._ops.take import take
from .._ops.write import write_rows
from .._tree.coerce import as_batch, coerce, common_rows, is_empty_batch
from .._tree.commit import assign_all
from .._tree.errors import AtKey, add_path
from .._tree.node import NO_ROWS, Entries, Node, build_like, is_nested, replace_contents, untyped
from .._tree.stored_kind import STORED, TAGGED
from .._tree.values import describe, entries_of, has_keys, holds_rows, is_mapping, same, unwrap
from .._tree.walk import clone_tree, find, leaves


class _State(dict[str, object]):
    """A state that `torch.save` stores as it does a batch, so that `weights_only` accepts it.

    It is loaded as an `OrderedDict`, which `weights_only` allows, and a `dict` it does not.

    Attributes:
        batch_id: The `id` of the batch that made it.
    """

    batch_id = 0

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        if int(protocol) != torch.serialization.DEFAULT_PROTOCOL:
            return dict, (dict(self),)
        # Each value goes in as a constant, which a batch gives back just as it was.
        plain = {k: list(v) if type(v) is UserList else v for k, v in self.items()}
        boxed = {k: TAGGED["const"].decode("const", [v], NO_ROWS) for k, v in plain.items()}
        return OrderedDict, (untyped(boxed, NO_ROWS),)


def state_dict(node: Node) -> Entries:
    """Return a detached copy of `node` as nested dicts."""
    state = _kept_whole(to_dict(clone_tree(detach(node))))
    state.batch_id = id(node)
    return state


def _kept_whole(entries: Entries) -> _State:
    """Wrap each list that a checkpoint would take apart, and so load only in its present form."""

    def has_parts(cell: object) -> bool:
        is_part = isinstance(cell, Mapping) or is_tensor(cell)
        return is_part or (isinstance(cell, list) and any(map(has_parts, cell)))

    for key, value in entries.items():
        if type(value) is dict and all(type(inner) is str for inner in value):
            entries[key] = _kept_whole(value)
        elif type(value) is list and has_parts(value):
            entries[key] = UserList(value)
    return _State(entries)


def load_state_dict(node: Node, state: object) -> None:
    """Give `node` a copy of the values in `state`, in place if they have the same sizes."""
    if not is_mapping(state):
        raise TypeError(f"expected the result of state_dict(), got {describe(state)}")
    if is_empty_batch(node):
        if type(state) is _State and not state and state.batch_id == id(node):
            raise ValueError(
                "nothing was loaded. torch.distributed.checkpoint loads only the keys that a batch "
                "already has, so give it its keys and shapes first, or save pickle.dumps(batch)"
            )
        return replace_contents(node, clone_tree(as_batch(state)))
    rows = common_rows([state], 1) if node._shape else -1
    loaded = _shaped_like(node, state, node._shape[:1] if rows < 0 else Size([rows]))
    if _has_same_sizes(node, loaded):
        constants = [(p, leaf) for p, leaf in leaves(clone_tree(loaded)) if not holds_rows(leaf)]
        with torch.no_grad():
            write_rows(node, ..., exclude(loaded, [path for path, _ in constants]), partial=True)
        assign_all([(find(node, path[:-1])._data, path[-1], leaf) for path, leaf in constants])
    elif is_nested(node) and loaded._shape != node._shape:
        raise ValueError("a nested batch cannot change its size. Load the batch around it")
    else:
        replace_contents(node, clone_tree(loaded))


def _shaped_like(model: Node, state: object, first: Size) -> Node:
    """Return `state` as nodes like `model`, whose first batch dimension is `first`."""
    if not has_keys(state):
        raise TypeError(f"expected a dict with the keys {list(model._data)}, got {describe(state)}")
    entries, shape = entries_of(state), first + model._shape[len(first) :]
    for key in entries.keys() ^ model._data.keys():
        side = "the state has this key, and the batch" if key in entries else "the state"
        raise add_path(KeyError(f"{side} lacks it. Give both the same keys"), key)
    result = build_like(model, {}, shape, nested=True)
    for key, old in model._data.items():
        with AtKey(key):
            new = list(entries[key]) if type(entries[key]) is UserList else entries[key]
            if isinstance(old, Node):
                result._data[key] = _shaped_like(old, unwrap(new), first)
            elif has_keys(new) and not shape:  # a sample's cell, and not a nested batch
                result._data[key] = take(as_batch({key: [new]}), 0)._data[key]
            else:
                result._data[key] = coerce(new, shape)
    if model._schema is not None:
        model._schema.fill(result, dict(result._data), shape, "loaded")
    return result


def _has_same_sizes(node: Node, loaded: Node) -> bool:
    """Return whether each entry of `loaded` can be written into that of `node`."""
    shape = node._shape

    def fits(old: object, new: object) -> bool:
        if not (holds_rows(old) and holds_rows(new)):
            return holds_rows(old) == holds_rows(new)
        if is_array(old) and is_array(new):
            return old.shape == new.shape and old.dtype == new.dtype
        kind = STORED[type(old)]
        if kind is STORED[type(new)] and kind.is_ragged:
            return same(kind.lengths(old, shape), kind.lengths(new, shape))
        return kind is STORED[type(new)]

    return shape == loaded._shape and all(fits(old, find(loaded, p)) for p, old in leaves(node))
