"""Weak records of who may share memory with whom. `sharing` acts on them."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Final, Generic, TypeVar

from typing_extensions import Self

from .._arrays.memory import AddressRanges


class _Ref(weakref.ref[Any]):
    """Compared by identity, since a batch has no hash."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


T = TypeVar("T")

# Among more kin, a look at them all as each one goes would be quadratic. A write settles those.
_FEW: Final = 256


class WeakIdSet(Generic[T]):
    """A weak set that is quick to add to, and safe to read while another thread adds."""

    def __init__(self) -> None:
        self._refs: set[_Ref] = set()

    def add(self, member: T) -> None:
        self._refs.add(_Ref(member, self._refs.discard))

    def remove(self, member: object) -> None:
        self._refs.difference_update([ref for ref in self._refs.copy() if ref() is member])

    def __len__(self) -> int:
        return len(self._refs)

    def __iter__(self) -> Iterator[T]:
        return (member for ref in self._refs.copy() if (member := ref()) is not None)


class SharedRefs:
    """Something that may share memory with its `refs`, which include itself."""

    refs: WeakIdSet[Self] | None = None

    def add_reference(self, sources: Iterable[Self]) -> None:
        """Join the kin of all `sources`, which become one."""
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

    def drop_references(self) -> None:
        if self.refs is not None:
            self.refs.remove(self)
            self.refs = None


class ViewGroup(SharedRefs):
    """Levels that are views of one another. Its kin lent it memory, or borrowed some from it."""

    has_lazy_copies = False
    # Only in the group of a partly shared result: that memory, and the levels to move off it.
    borrowed: AddressRanges | None = None
    nodes: WeakIdSet[Any] | None = None
    is_seen_outside = False  # some of that memory is in a file, or shared with other processes

    def __del__(self) -> None:
        """When one side of a loan is gone, the other has nobody left to protect."""
        if self.refs is not None and len(self.refs) <= _FEW:
            rest = [group for group in self.refs if group is not self]
            if len(rest) == 1 and not rest[0].is_seen_outside:
                rest[0].borrowed = rest[0].nodes = None
            if all(group.borrowed is None for group in rest):
                for group in rest:
                    group.has_lazy_copies, group.refs = False, None
