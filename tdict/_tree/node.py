"""`Node`, the stored form of a batch, and the functions that build one without any checks."""

import dataclasses
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Final, Generic, Literal, Protocol, TypeVar, cast

import torch
from torch import Size
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self

from .._arrays.torch_private import untraced_attribute

# Weak records of which objects may share memory. `copy_on_write` acts on them.
#
# Nothing here runs when an object is freed, except that its weak reference is marked. Whether
# memory is still shared is decided when a write needs to know.

T = TypeVar("T")


class WeakIdSet(Generic[T]):
    """A weak set by identity, for objects without a hash. Any thread may add while others read.

    A freed member's callback only notes it in `_freed`. If the callback held `_refs`, a dead set
    would be a reference cycle, and Python 3.11 can crash when it collects such a cycle while it
    frees one of the members.

    Attributes:
        _refs: A weak reference to each member, by its id.
        _freed: The items of `_refs` whose members have been freed since the last `_prune`.
    """

    def __init__(self) -> None:
        self._refs: dict[int, weakref.ref[T]] = {}
        self._freed: dict[int, weakref.ref[T]] = {}

    def _prune(self) -> None:
        with suppress(KeyError):  # `_freed` is empty
            while True:
                key, ref = self._freed.popitem()
                if key in self._refs and self._refs[key] is ref:  # the id may be in use again
                    del self._refs[key]

    def add(self, member: T) -> None:
        """Add `member`, until it is freed."""
        if self._freed:
            self._prune()
        key = id(member)
        self._refs[key] = weakref.ref(member, partial(self._freed.__setitem__, key))

    def discard(self, member: object) -> None:
        """Remove `member` if it is in the set."""
        self._refs.pop(id(member), None)

    def __len__(self) -> int:
        if self._freed:
            self._prune()
        return len(self._refs)

    def __iter__(self) -> Iterator[T]:
        return (member for ref in self._refs.copy().values() if (member := ref()) is not None)


class SharedRefs:
    """A base class for objects that may share memory with others of their class.

    Attributes:
        refs: All the objects that this one may share with, and itself. They all hold the same set.
            It is None until there are any.
    """

    refs: WeakIdSet[Self] | None = None

    def add_reference(self, sources: Iterable[Self]) -> None:
        """Record that this object may share memory with `sources`, by merging their `refs`."""
        for source in sources:
            if source.refs is None:
                source.refs = WeakIdSet()
                source.refs.add(source)
            if self.refs is None:
                self.refs = source.refs
                self.refs.add(self)
            elif self.refs is not source.refs:
                smaller, larger = sorted((self.refs, source.refs), key=len)
                for member in smaller:
                    member.refs = larger
                    larger.add(member)

    def has_references(self) -> bool:
        """Return whether any other object in `refs` is alive."""
        return len(self.refs or ()) > 1

    def drop_references(self) -> None:
        """Record that this object no longer shares memory with any other."""
        if self.refs is not None:
            self.refs.discard(self)
            self.refs = None


class ViewGroup(SharedRefs):
    """The identity that a node and all its views have in common.

    A lazy copy starts a new group, which holds a reference to the groups of its source.

    Attributes:
        has_lazy_copies: A lazy copy was made of this group since its last write.
        nodes: In a lazy copy, all the nodes of the group, so that they can get their own arrays
            together. None in any other group.
        shared_allocations: In a lazy copy, the blocks of memory that it has not copied yet. They
            are held as objects and not as addresses, because torch can move a storage.
        has_other_owner: The memory belongs to something other than a batch, such as a module or a
            table. A lazy copy of it then copies on write even when its source batch is gone.
        is_shared: `copy_on_write.is_shared`, in a form that the compiler evaluates in its guards
            and does not trace. So a compiled write breaks the graph only while memory is shared.
    """

    has_lazy_copies = False
    nodes: WeakIdSet[Any] | None = None
    shared_allocations: WeakIdSet[Any] | None = None
    has_other_owner = False
    is_shared: ClassVar[bool]


# `Node`, the stored form of a batch, and the functions that build one without any checks.

N = TypeVar("N", bound="Node")

Path = tuple[str, ...]
Entries = dict[str, Any]  # values of any kind, by key
Groups = tuple[ViewGroup, ...]
Device = torch.device | str | int

NO_ROWS: Final = Size(())
# The types that are immutable, and have nothing inside to visit.
ATOMIC: Final[frozenset[type]] = frozenset((str, bytes, int, float, bool, complex, type(None)))

Origin = Literal["built", "assigned", "cast", "rebuilt", "joined", "loaded"]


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

    fields: dict[str, dataclasses.Field[Any]]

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


class _LazyEntries:
    """The class's fallback for `Node._data`, which builds the entries after an `append`.

    `append` deletes the instance's `_data`, so that a loop of appends makes no views. The next read
    lands here, and gets views of the growth buffer.
    """

    def __get__(self, node: Any, cls: object = None) -> object:
        if node is None:
            return self
        if not is_dynamo_compiling():  # dynamo guards on `_data` being absent
            node.__dict__["_data"] = node._entries_from_buffer
        return node._entries_from_buffer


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
        _groups: The view groups that the node belongs to. See `view_groups.py`.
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
    _parents: WeakIdSet[Any] | None = None
    _groups: Groups = ()
    _growth_buffer: Any = None
    _number_paths: Collection[Path] = ()
    _is_kept: bool = False
    _casting: set[str] | None = None
    _is_struct: ClassVar[bool] = False
    _schema: ClassVar[Declared | None] = None
    _untyped: ClassVar[type["Node"]]

    _data: Entries = cast(Entries, _LazyEntries())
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
        set_groups(node, groups)
    return node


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
            members.add(node)
    return node


def as_view(node: N, source: Node) -> N:
    """Record that `node` is a view of `source`, and return `node`."""
    return set_groups(node, groups_of(source))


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
            state.setdefault("_parents", WeakIdSet()).add(parent)


def is_nested(node: Node) -> bool:
    """Return whether `node` is an entry of a batch that has rows, and so must not be resized."""
    # A call that failed, or that only compared, may have left a parent that lacks the node.
    return node._nested or any(
        any(value is node for value in vars(parent).get("_data", {}).values()) and parent._shape
        for parent in node._parents or ()
    )
