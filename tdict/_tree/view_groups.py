"""Weak records of which objects may share memory. `copy_on_write` acts on them.

Nothing here runs when an object is freed, except that its weak reference is marked. Whether
memory is still shared is decided when a write needs to know.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from typing_extensions import Self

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
