"""`Node`, the stored form of a batch, its view groups, and ways to build one without checks."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Final, Literal, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

import torch
from torch import Size, UntypedStorage
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Ndarray
from .._arrays.torch_private import untraced_attribute

T = TypeVar("T")
N = TypeVar("N", bound="Node")

Path = tuple[str, ...]
Entries = dict[str, Any]  # values of any kind, by key
Groups = tuple["ViewGroup", ...]
Device = torch.device | str | int

NO_ROWS: Final = Size(())
# The types that are immutable, and have nothing inside to visit.
ATOMIC: Final[frozenset[type]] = frozenset((str, bytes, int, float, bool, complex, type(None)))

Origin = Literal["built", "assigned", "cast", "rebuilt", "joined", "loaded"]


def living(objects: WeakValueDictionary[int, T] | None) -> list[T]:
    """Return the members of a weak table of objects by id, while other threads may add to it."""
    refs = [] if objects is None else objects.valuerefs()
    return [member for ref in refs if (member := ref()) is not None]


class ViewGroup:
    """The identity that a node and all its views have in common. A lazy copy starts a new group.

    `copy_on_write` acts on these records. All of them are weak, and keyed by id.

    Attributes:
        family: This group and all others that it is linked to by lazy copies, which hold the same
            table. So a source still finds a copy of a copy when the one in between is gone.
        has_lazy_copies: A lazy copy was made of this group since its last write.
        nodes: In a lazy copy, all the nodes of the group, so that they can get their own arrays
            together. None in any other group.
        borrowed: In a lazy copy, the blocks of memory that it has to copy. They are held as objects
            and not as addresses, because torch can move a storage.
        is_module: The group comes from `from_module`, so its tensors must stay the module's own.
        is_shared: `copy_on_write.is_shared`, in a form that the compiler evaluates in its guards
            and does not trace. So a compiled write breaks the graph only while memory is shared.
    """

    family: "WeakValueDictionary[int, ViewGroup] | None" = None
    has_lazy_copies = False
    nodes: "WeakValueDictionary[int, Node] | None" = None
    borrowed: WeakValueDictionary[int, UntypedStorage | Ndarray]
    is_module = False
    is_shared: ClassVar[bool]


class Declared(Protocol):
    """What the layers below `_typed` need from a typed class. `Schema` explains each member.

    An `Origin` says how the fields were obtained, which decides how strictly they are checked:

        "built"     from keywords or `from_dict`.
        "assigned"  the user set one field.
        "cast"      a framework set one field, and may have changed its dtype.
        "rebuilt"   a framework replaced all fields, and may have changed their types too.
        "joined"    by `stack` or `collate`, from samples whose arrays may be of the other library.
        "loaded"    from a pickle, a file or a message.
    """

    fields: dict[str, dataclasses.Field[object]]

    def coerce(self, node: "Node", entries: Entries) -> Entries: ...
    def fill(self, node: "Node", entries: Entries, shape: Size | None, origin: Origin) -> None: ...
    def exact_shape(self, entries: Entries) -> Size | None: ...
    def check_joined(self, name: str, values: Sequence[object], joined: object) -> None: ...
    def ragged_paths(self) -> Collection[Path]: ...
    def declared_paths(self) -> list[tuple[Path, type]]: ...
    def with_constants(self, data: T) -> T: ...
    def check_removal(self, name: str) -> None: ...
    def no_field(self, name: str) -> str: ...
    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> "Node": ...


class _EntriesOnUse:
    """The class's fallback for `_data`, which a grown batch lacks until it is first read."""

    def __get__(self, node: "Node | None", cls: object = None) -> object:
        if node is None:
            return self
        entries = node._entries_from_buffer
        if not is_dynamo_compiling():  # dynamo guards on the attribute being absent
            object.__setattr__(node, "_data", entries)
        return entries


class Node:
    """A batch or a nested batch as it is stored: values by key, and the batch size they share.

    Code sets these attributes through `node.__dict__`. `NestedBatch.__setattr__` sets entries, and
    `__dict__` is the fastest way past it that torch.compile can trace. Most nodes never set the
    optional attributes, and read the class's defaults.

    Attributes:
        _data: The stored values by key. Each one fits `_shape`.
        _shape: The batch size.
        _nested: The node was made as an entry of another node. It must then not be resized.
        _parents: The batches that the user has put this batch in. See `is_nested`.
        _groups: The view groups that the node belongs to.
        _growth_buffer: The `GrowthBuffer` of a batch that has been appended to. See
            `_ops/growth.py`.
        _number_paths: The entries that `append` or `extend` began with plain numbers, whose
            dtype is therefore a guess.
        _is_kept: A variable was found to hold the node. See `_ops/lost_writes.py`.
        _casting: The fields that `deepcopy` was told to keep, and that have not been assigned
            since. Lightning casts a batch that way, so an assignment may change their dtype.
        _is_struct: The node stands for a tuple, a dataclass or a registered type.
        _schema: The rules of a typed class, or None.
        _untyped: `NestedBatch` itself, which this layer cannot import.
        _entries_from_buffer: Builds `_data` from the growth buffer, out of the compiler's sight.
    """

    _shape: Size
    _nested: bool = True
    _parents: "WeakValueDictionary[int, Node] | None" = None
    _groups: Groups = ()
    _growth_buffer: Any = None
    _number_paths: Collection[Path] = ()
    _is_kept: bool = False
    _casting: set[str] | None = None
    _is_struct: ClassVar[bool] = False
    _schema: ClassVar[Declared | None] = None
    _untyped: ClassVar[type["Node"]]

    # `append` deletes the instance's `_data`, so that a loop of appends makes no views.
    _data: Entries = cast(Entries, _EntriesOnUse())
    _entries_from_buffer = untraced_attribute(
        lambda node: node._growth_buffer.entries(node._shape[0])
    )


class Struct(Node):
    """A tuple, dataclass instance or registered type in a batch, stored as a node of its members.

    Attributes:
        _type: The class that the user gets back.
    """

    _is_struct = True
    _type: type


_new = object.__new__


def build(cls: type[N], data: Entries, shape: Size, nested: bool = False) -> N:
    """Return a new `cls` that holds `data`, without checks. See `Node._nested` for `nested`."""
    node = _new(cls)
    state = node.__dict__
    state["_data"] = data
    state["_shape"] = shape
    if not nested:
        state["_nested"] = False
    return node


def untyped(data: Entries, shape: Size, nested: bool = False) -> Node:
    """Return a new plain `NestedBatch` that holds `data`, without checks."""
    return build(Node._untyped, data, shape, nested)


def build_like(
    model: N, data: Entries, shape: Size, nested: bool = False, groups: Groups = ()
) -> N:
    """Return a new node of the same class as `model`, in the view groups `groups`.

    Operations build their results with this, which is how subclasses survive them.
    """
    node = build(type(model), data, shape, nested)
    if model._is_struct:
        node.__dict__["_type"] = model.__dict__["_type"]
    return set_groups(node, groups) if groups else node


def groups_of(node: Node) -> Groups:
    """Return the view groups of `node`. The first is made here, as many batches never need one."""
    if not node._groups:
        node.__dict__["_groups"] = (ViewGroup(),)
    return node._groups


def set_groups(node: N, groups: Groups) -> N:
    """Make `node` a member of `groups` and of no others, and return it."""
    node.__dict__["_groups"] = groups
    for group in () if is_dynamo_compiling() else groups:  # it cannot make weak references
        if (members := group.nodes) is not None:
            members[id(node)] = node
    return node


def as_view(node: N, source: Node) -> N:
    """Record that `node` is a view of `source`, and return `node`."""
    return set_groups(node, groups_of(source))


def is_from_module(node: Node) -> bool:
    """Return whether `node` is a result of `from_module`, or a view of one."""
    return any(group.is_module for group in node._groups)


def replace_contents(node: Node, other: Node) -> None:
    """Give `node` the entries and size of `other`, in one step that Ctrl-C cannot split."""
    node.__dict__.update({"_data": other._data, "_shape": other._shape, "_nested": False})
    set_groups(node, other._groups)


def add_parent(value: object, parent: Node) -> None:
    """Record that `value` has been put in `parent`, if `value` is a batch."""
    if isinstance(value, Node):
        state = value.__dict__
        if is_dynamo_compiling():
            state["_nested"] = True
        else:
            state.setdefault("_parents", WeakValueDictionary())[id(parent)] = parent


def is_nested(node: Node) -> bool:
    """Return whether `node` is an entry of a batch that has rows, and so must not be resized."""
    # A call that failed, or that only compared, may have left a parent that lacks the node.
    return node._nested or any(
        any(value is node for value in vars(parent).get("_data", {}).values()) and parent._shape
        for parent in living(node._parents)
    )
