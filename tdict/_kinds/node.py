"""Nested batches and structures. The walks go through them, so few operations come here."""

from torch import Size

from .._tree.coerce import check_levels, common_rows, resize_levels
from .._tree.kind import KINDS, NO_SAY, NOT_A_BATCH, Memo, expose, is_mapping, register
from .._tree.node import Entries, Node, Struct, build_like
from .._tree.structs import MutableStruct, assemble, struct_type
from .._tree.walk import clone_levels, unbind_first
from .column.nested_lists import nest
from .containers import Container


class LevelKind(Container[Node]):
    has_keys = True

    def count_rows(self, value: Node, depth: int) -> int:
        if value._shape:
            return value._shape[0]
        return NO_SAY if common_rows(value._data.values(), depth) == NO_SAY else NOT_A_BATCH

    def entries(self, value: Node) -> Entries:
        return value._data

    def open(self, value: Node) -> Entries:
        return dict(value._data)

    def refill(self, value: Node, contents: Entries) -> object:
        return build_like(value, contents, value._shape, value._nested)

    def clone(self, value: Node, memo: Memo | None, depth: int) -> object:
        return clone_levels(value, memo, depth + 1)

    def to_rows(self, value: Node, shape: Size) -> object:
        rows = [clone_levels(value)]
        for _ in shape:
            rows = [row for level in rows for row in unbind_first(level)]
        return nest(list(map(expose, rows)), shape)


class BatchKind(LevelKind):
    is_mapping = True

    def admit(self, value: Node, shape: Size, depth: int) -> object:
        own = value._shape
        if own[: len(shape)] == shape:
            check_levels(value, depth + 1)
            return value
        if own == shape[: len(own)]:
            return resize_levels(value, shape, depth + 1)
        raise ValueError(
            f"expected a batch size that starts with {tuple(shape)}, got a batch of size "
            f"{tuple(own)}. Give it the same rows as its parent"
        )

    def is_comparable(self, value: Node, other: object) -> bool:
        if not isinstance(other, Node):
            return is_mapping(other)
        # One row's object and a constant are alike in a sample, but not once there are rows.
        constants = [
            {k for k, v in n._data.items() if not KINDS[type(v)].has_rows} for n in (value, other)
        ]
        return (
            is_mapping(other)
            and value._shape == other._shape
            and (not value._shape or constants[0] == constants[1])
        )


class StructKind(LevelKind):
    def admit(self, value: Node, shape: Size, depth: int) -> object:
        return resize_levels(value, shape, depth + 1)

    def expose(self, value: Node) -> object:
        members = {name: expose(member) for name, member in value._data.items()}
        if isinstance(value, MutableStruct):
            return value.instance_with(members)
        return assemble(struct_type(value), members)

    def describe(self, value: Node) -> str:
        return f"a {struct_type(value).__name__} of {len(value._data)}"


register(BatchKind(), Node)
register(StructKind(), Struct, MutableStruct)
