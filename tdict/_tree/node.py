"""One level of a batch, and its unchecked constructors."""

import dataclasses
import weakref
from collections.abc import Collection
from typing import Any, ClassVar, Final, Literal, Protocol, TypeVar, cast

import torch
from torch import Size
from torch.compiler import is_dynamo_compiling

from .._arrays.aliases import Alias
from .._arrays.torch_private import untraced_attribute
from .view_groups import ViewGroup, WeakIdSet

N = TypeVar("N", bound="Node")

Path = tuple[str, ...]
# Values of any kind, by key. `KINDS` says what can be done with each.
Entries = dict[str, Any]

Groups = tuple[ViewGroup, ...]

NO_ROWS: Final = Size(())
# Immutable, with nothing inside to visit.
ATOMIC: Final[frozenset[type]] = frozenset((str, bytes, int, float, bool, complex, type(None)))

# How a typed batch came to be. "built" is by keywords or from_dict, and "assigned" is one field.
# "cast" is one field by a framework, which may change its dtype, and "rebuilt" is all of them by
# one, which may change types too. "joined" is by a stack or collate of samples, whose arrays may
# be of the other library. "loaded" is from bytes.
Origin = Literal["built", "assigned", "cast", "rebuilt", "joined", "loaded"]


class Declared(Protocol):
    """What the layers below `_typed` need from a typed class. `Schema` explains each member."""

    fields: dict[str, dataclasses.Field[Any]]

    def coerce(self, node: "Node", entries: Entries) -> Entries: ...
    def fill(self, node: "Node", given: Entries, shape: Size | None, origin: Origin) -> None: ...
    def exact_shape(self, given: Entries) -> Size | None: ...
    def check_missing(self, name: str, value: object) -> None: ...
    def ragged_paths(self) -> Collection[Path]: ...
    def no_field(self, name: str) -> str: ...
    def zeros(self, shape: Size, device: "Device | None", sizes: dict[str, int]) -> "Node": ...


Device = torch.device | str | int


class _LazyEntries:
    """Every constructor sets `_data`. `append` takes it away, and leaves the means to make it."""

    def __get__(self, node: Any, cls: object = None) -> object:
        if node is None:
            return self
        if not is_dynamo_compiling():  # whose guards insist that it stays away
            node.__dict__["_data"] = node._entries_from_buffer
        return node._entries_from_buffer


class Node:
    """Stored values by key, and the batch size they share.

    The state lives in `__dict__`: the public class overrides `__setattr__`, and that is the
    fastest way past it that torch.compile traces.
    """

    _shape: Size
    # Whether it was made as a level of another, as most are. And the batches it was given to.
    _nested: bool = True
    _parents: WeakIdSet[Any] | None = None
    # One for each batch that it is a view of, or has views of its own.
    _groups: Groups = ()
    # By key, the columns of other libraries that it was given. See `given`.
    _table_columns: dict[str, Any] | None = None
    _growth_buffer: Any = None
    _aliases: dict[str, Alias | None] | None = None
    _in_memory: "dict[str, weakref.ref[Any]] | None" = None
    _casting: set[str] | None = None
    _is_struct: ClassVar[bool] = False
    _schema: ClassVar[Declared | None] = None
    # The class for a level that has no type of its own. It is defined far above this module.
    _untyped: ClassVar[type["Node"]]

    _data: Entries = cast(Entries, _LazyEntries())
    _entries_from_buffer = untraced_attribute(lambda node: node._growth_buffer.show(node._shape[0]))


class Struct(Node):
    """A tuple or dataclass instance in a batch. As a node, it gets every operation for free."""

    _is_struct = True
    _type: type


_new = object.__new__


def build(cls: type[N], data: Entries, shape: Size, nested: bool = False) -> N:
    node = _new(cls)
    state = node.__dict__
    state["_data"] = data
    state["_shape"] = shape
    if not nested:
        state["_nested"] = False
    return node


def untyped(data: Entries, shape: Size, nested: bool = False) -> Node:
    return build(Node._untyped, data, shape, nested)


def build_like(
    model: N, data: Entries, shape: Size, nested: bool = False, groups: Groups = ()
) -> N:
    """A level of the same class as `model`, which is how subclasses survive every operation."""
    cls = type(model)
    node = _new(cls)
    state = node.__dict__
    state["_data"] = data
    state["_shape"] = shape
    if not nested:
        state["_nested"] = False
    if cls._is_struct:
        state["_type"] = model.__dict__["_type"]
    if groups:
        state["_groups"] = groups
        for group in groups:
            if (members := group.nodes) is not None:
                members.add(node)
    return node


def groups_of(node: Node) -> Groups:
    """Many batches never have a view, so the first group is made only when it is asked for."""
    if not node._groups:
        node.__dict__["_groups"] = (ViewGroup(),)
    return node._groups


def set_groups(node: N, groups: Groups) -> N:
    node.__dict__["_groups"] = groups
    for group in groups:
        if (members := group.nodes) is not None:
            members.add(node)
    return node


def view_groups(source: Node) -> Groups:
    """The groups for a view of `source`. Compiled code keeps no such records."""
    return () if is_dynamo_compiling() else source._groups or groups_of(source)


def as_view(node: N, source: Node) -> N:
    return set_groups(node, view_groups(source))


def replace_contents(node: Node, other: Node) -> None:
    """Give `node` the entries and size of `other`, in one step that Ctrl-C cannot split."""
    node.__dict__.update({"_data": other._data, "_shape": other._shape, "_nested": False})
    set_groups(node, other._groups)


def add_parent(value: object, parent: Node) -> None:
    """If `value` is a batch of the user's, remember that it has been put in `parent`."""
    if isinstance(value, Node):
        state = value.__dict__
        if is_dynamo_compiling():
            state["_nested"] = True
        else:
            state.setdefault("_parents", WeakIdSet()).add(parent)


def is_nested(node: Node) -> bool:
    """Return whether `node` is an entry of a batch that has rows, and so must not be resized."""
    # A call that failed, or that only compared, may have left a parent that lacks the node.
    return node._nested or any(
        any(value is node for value in vars(parent).get("_data", {}).values()) and parent._shape
        for parent in node._parents or ()
    )
