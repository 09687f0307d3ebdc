"""`copy.deepcopy` of a batch, and `with_rows`, which copies only the leaves that it changes."""

from .._tree.kind import Memo
from .._tree.node import N, Node, add_parent, build_like
from .._tree.sharing import track_sharing
from .._tree.stored_kind import STORED
from .._tree.values import entries_of, is_mapping, unwrap
from .._tree.walk import MISSING, clone_tree, rebuild
from .write import write_rows


def deep_copy(node: N, memo: Memo) -> N:
    """Return a deep copy of `node`, but keep each top-level value that `memo` maps to itself."""
    kept = {
        key: value
        for key, value in node._data.items()
        if memo.get(id(item := unwrap(value)), MISSING) is item
    }
    rest = {key: value for key, value in node._data.items() if key not in kept}
    data = {**node._data, **clone_tree(build_like(node, rest, node._shape), memo)._data}
    result = build_like(node, data, node._shape)
    for value in kept.values():
        add_parent(value, result)
    # Lightning casts a dataclass by copying it with its fields kept, and then assigning each.
    result.__dict__["_casting"] = set(kept)
    return result


def with_rows(node: N, index: object, values: object) -> N:
    """Return a batch like `node` in which the rows at `index` are set to `values`.

    `values` may leave keys out. The leaves that it names are copied now, and the others lazily.
    """
    result = rebuild(node, lambda value: value)
    _copy_named_leaves(result, values)
    write_rows(result, index, values, partial=True, lengths="any")
    return track_sharing(result, node, may_be_view=False)


def _copy_named_leaves(node: Node, values: object) -> None:
    """Replace each leaf of `node` that `values` will be written to by a copy."""
    data = node._data
    # Any value but a mapping either sets all members of a structure, or is refused by the write.
    named = entries_of(values) if is_mapping(values) else dict.fromkeys(data)
    for key in named.keys() & data.keys():
        value = data[key]
        if isinstance(value, Node):
            _copy_named_leaves(value, named[key])
        else:
            data[key] = STORED[type(value)].lazy_copy(value, None)
