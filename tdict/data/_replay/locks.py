"""The lock of a replay buffer, and what becomes of it in another process."""

import os
import threading
from contextlib import AbstractContextManager
from typing import Final
from weakref import WeakSet


class _Refusal:
    """Stands in for the lock in a process that may not use it."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __enter__(self) -> None:
        raise RuntimeError(self._message)

    def __exit__(self, *error: object) -> None:
        pass


_NO_WRITES: Final = _Refusal(
    "this process got a copy of the buffer when it started, so its parent would never see the "
    "change. Send steps to the parent through a queue. For a buffer of this process's own, make "
    "one here, or call copy.deepcopy(buffer)"
)
_NO_READS: Final = _Refusal(
    "a buffer with path= belongs to the process that made it. Send steps to that process through "
    "a queue"
)


class Access:
    """The lock that a buffer's methods hold.

    Attributes:
        reading: The lock, for a method that changes no row or priority.
        writing: The same lock, for one that does.
    """

    def __init__(self, *, has_file: bool) -> None:
        self._lock, self._has_file = threading.RLock(), has_file
        self.reading: AbstractContextManager[object] = self._lock
        self.writing: AbstractContextManager[object] = self._lock
        with _FORKING:
            _LIVE.add(self)

    def restrict_to_child(self) -> None:
        """Refuse writes. Refuse reads too if the rows are in a file that the parent may change."""
        self.writing = _NO_READS if self._has_file else _NO_WRITES
        self.reading = _NO_READS if self._has_file else self.reading


_LIVE: Final[WeakSet[Access]] = WeakSet()
_FORKING: Final = threading.RLock()
_held: Final[list[Access]] = []


def _before_fork() -> None:
    """Wait for other threads to leave every buffer, so that the child's copies are whole."""
    _FORKING.acquire()
    for access in list(_LIVE):
        access._lock.acquire()
        _held.append(access)


def _after_fork() -> None:
    while _held:
        _held.pop()._lock.release()
    _FORKING.release()


def _in_child() -> None:
    for access in _LIVE:
        access.restrict_to_child()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
