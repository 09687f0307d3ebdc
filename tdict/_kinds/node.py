"""The kinds of nested batches and stored structures.

The walks recurse into nodes themselves, so few operations reach these kinds.
"""

from torch import Size

from .._tree.coerce import check_nesting, common_rows, with_batch_size
from .._tree.kind import ANY_LENGTH, KINDS, NOT_A_BATCH, Memo, register
from .._tree.node import Entries, Node, Struct, build_like
from .._tree.structs import MutableStruct, struct_type, unflatten_struct
from .._tree.values import is_mapping, unwrap
from .._tree.walk import clone_tree, unbind_first
from .column.nested_lists import nest
from .containers import Container


class NodeKind(Container[Node]):
    """What the kinds of batches and of stored structures have in common."""

    has_keys = True

    def count_rows(self, value: Node, depth: int) -> int:
        if value._shape:
            return value._shape[0]
        return ANY_LENGTH if common_rows(value._data.values(), depth) == ANY_LENGTH else NOT_A_BATCH

    def entries(self, value: Node) -> Entries:
        return value._data

    def flatten(self, value: Node) -> Entries:
        return dict(value._data)

    def unflatten(self, value: Node, contents: Entries) -> object:
        return build_like(value, contents, value._shape, value._nested)

    def clone(self, value: Node, memo: Memo | None, depth: int) -> object:
        return clone_tree(value, memo, depth + 1)

    def to_rows(self, value: Node, shape: Size) -> object:
        rows = [clone_tree(value)]
        for _ in shape:
            rows = [row for node in rows for row in unbind_first(node)]
        return nest(list(map(unwrap, rows)), shape)


class BatchKind(NodeKind):
    """The kind of a `NestedBatch` that is an entry of another batch, or lies inside a cell."""

    is_mapping = True

    def coerce(self, value: Node, shape: Size, depth: int) -> object:
        """Keep a batch whose size starts with `shape`, or view a shorter size as `shape`."""
        size = value._shape
        if size[: len(shape)] == shape:
            check_nesting(value, depth + 1)
            return value
        if size == shape[: len(size)]:
            return with_batch_size(value, shape, depth + 1)
        raise ValueError(
            f"expected a batch size that starts with {tuple(shape)}, got a batch of size "
            f"{tuple(size)}. Give it the same rows as its parent"
        )

    def is_comparable(self, value: Node, other: object) -> bool:
        if not isinstance(other, Node):
            return is_mapping(other)
        # A constant can equal a sample's object, but never an entry that has rows.
        constants = [
            {k for k, v in n._data.items() if not KINDS[type(v)].has_rows} for n in (value, other)
        ]
        return (
            is_mapping(other)
            and value._shape == other._shape
            and (not value._shape or constants[0] == constants[1])
        )


class StructKind(NodeKind):
    """The kind of a structure as it is stored: a node that `unwrap` turns into the user's type."""

    def coerce(self, value: Node, shape: Size, depth: int) -> object:
        return with_batch_size(value, shape, depth + 1)

    def unwrap(self, value: Node) -> object:
        members = {name: unwrap(member) for name, member in value._data.items()}
        if isinstance(value, MutableStruct):
            return value.instance_with(members)
        return unflatten_struct(struct_type(value), members)

    def describe(self, value: Node) -> str:
        return f"a {struct_type(value).__name__} of {len(value._data)}"


register(BatchKind(), Node)
register(StructKind(), Struct, MutableStruct)
