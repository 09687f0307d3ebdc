"""Copies that share nothing, and copies that share all but a few leaves."""

from .._tree.kind import Memo
from .._tree.node import N, Node, add_parent, build_like
from .._tree.sharing import track_sharing
from .._tree.stored_kind import STORED
from .._tree.values import entries_of, is_mapping, unwrap
from .._tree.walk import MISSING, clone_tree, rebuild
from .write import write_rows


def deep_copy(node: N, memo: Memo) -> N:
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
    result = rebuild(node, lambda value: value)
    _copy_named_leaves(result, values)
    write_rows(result, index, values, partial=True, lengths="any")
    return track_sharing(result, node, may_be_view=False)


def _copy_named_leaves(node: Node, values: object) -> None:
    data = node._data
    # What is not a mapping names every member of a tuple, or else is refused by the write.
    named = entries_of(values) if is_mapping(values) else dict.fromkeys(data)
    for key in named.keys() & data.keys():
        value = data[key]
        if isinstance(value, Node):
            _copy_named_leaves(value, named[key])
        else:
            data[key] = STORED[type(value)].lazy_copy(value, None)
