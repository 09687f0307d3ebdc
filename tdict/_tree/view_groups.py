"""Weak records of who may share memory with whom. `sharing` acts on them."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Final, Generic, TypeVar

from typing_extensions import Self

from .._arrays.memory import Spans


class _Ref(weakref.ref[Any]):
    """Compared by identity, since a batch has no hash."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


T = TypeVar("T")

# Among more kin, a look at them all as each one goes would be quadratic. A write settles those.
_FEW: Final = 256


class Kin(Generic[T]):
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


class Related:
    """Something that may share memory with its `kin`, which include itself."""

    kin: Kin[Self] | None = None

    def relate(self, sources: Iterable[Self]) -> None:
        """Join the kin of all `sources`, which become one."""
        for source in sources:
            if source.kin is None:
                source.kin = Kin()
                source.kin.add(source)
            if self.kin is None:
                self.kin = source.kin
                self.kin.add(self)
            elif self.kin is not source.kin:
                smaller, larger = sorted((self.kin, source.kin), key=len)
                for member in smaller:
                    member.kin = larger
                    larger.add(member)

    def leave_kin(self) -> None:
        if self.kin is not None:
            self.kin.remove(self)
            self.kin = None


class ViewGroup(Related):
    """Levels that are views of one another. Its kin lent it memory, or borrowed some from it."""

    has_lent = False
    # Only in the group of a partly shared result: that memory, and the levels to move off it.
    borrowed: Spans | None = None
    levels: Kin[Any] | None = None
    is_seen_outside = False  # some of that memory is in a file, or shared with other processes

    def __del__(self) -> None:
        """When one side of a loan is gone, the other has nobody left to protect."""
        if self.kin is not None and len(self.kin) <= _FEW:
            rest = [group for group in self.kin if group is not self]
            if len(rest) == 1 and not rest[0].is_seen_outside:
                rest[0].borrowed = rest[0].levels = None
            if all(group.borrowed is None for group in rest):
                for group in rest:
                    group.has_lent, group.kin = False, None
