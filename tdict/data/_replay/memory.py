"""Where a replay buffer's arrays are allocated, and which threads and processes may touch them."""

import mmap
import os
import shutil
import sys
import threading
import weakref
from contextlib import AbstractContextManager, suppress
from errno import EINVAL, ENOSPC, EOPNOTSUPP
from math import prod
from typing import Final
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ..._arrays.backend import Ndarray, check_supported, to_device
from ..._storage.saving import FilePath

# The first bytes of a scratch file. They mark one that a killed process left as safe to replace.
_SIGNATURE: Final = b"tdict replay buffer scratch file\n"
_STAT_BLOCK: Final = 512  # the unit of `st_blocks`


class Memory:
    """Allocates zeroed arrays in RAM, and tensors on the buffer's device.

    Attributes:
        device: The device of the storage, or None for the host.
        _uploaded: The slots that were last uploaded, and their tensor. All entries read the same.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self._uploaded: tuple[Ndarray, Tensor] | None = None

    def ndarray(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Ndarray:
        """Return a new ndarray of zeros."""
        try:
            return np.zeros(shape, dtype)
        except MemoryError as error:
            raise MemoryError(f"{error}. Lower the capacity, or pass path=") from None

    def claim(self) -> None:
        """Take the place of the buffer's earlier memory, now that nothing can fail."""

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a new tensor of zeros on the device."""
        check_supported(self.device, dtype)
        with torch.inference_mode(mode=False):  # or it could be written only in that mode
            return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, slots: Ndarray) -> Tensor:
        """Return `slots` on the device. The caller must not change them afterwards."""
        assert self.device is not None
        if self._uploaded is None or self._uploaded[0] is not slots:
            self._uploaded = slots, to_device(torch.from_numpy(slots), self.device)
        return self._uploaded[1]


class ScratchFile(Memory):
    """Allocates ndarrays in a mapped file, which is deleted with this object.

    Until `claim`, the file has ".new" after its name, so that a refused load leaves the old one.

    Attributes:
        _path: The file's path.
        _descriptor: The open file.
        _end: The number of bytes that are in use.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path, self._new_path = path, path + ".new"
        check_replaceable(self._path)
        check_replaceable(self._new_path)
        with suppress(FileNotFoundError):
            os.unlink(self._new_path)
        self._descriptor = os.open(self._new_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        weakref.finalize(self, _delete, [path, self._new_path], self._descriptor, os.getpid())
        self._end = os.write(self._descriptor, _SIGNATURE)

    def claim(self) -> None:
        os.replace(self._new_path, self._path)  # a live buffer that has the old file keeps it

    def ndarray(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Ndarray:
        start = self._end + -self._end % mmap.ALLOCATIONGRANULARITY
        size = max(prod(shape) * dtype.itemsize, 1)
        # Where space cannot be reserved, the earlier arrays have yet to take theirs.
        needed = start + size - os.fstat(self._descriptor).st_blocks * _STAT_BLOCK
        if needed > (free := shutil.disk_usage(os.path.dirname(self._path)).free):
            message = (
                f"No space left: the buffer needs {needed} more bytes, and the disk has {free}"
            )
            raise OSError(ENOSPC, message, self._path)
        os.ftruncate(self._descriptor, start + size)
        try:
            # On a full disk, a write to a hole kills the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._descriptor, start, size)
        except OSError as error:
            if error.errno not in (EOPNOTSUPP, EINVAL):
                raise
        pages = mmap.mmap(self._descriptor, size, offset=start)
        pages.madvise(mmap.MADV_RANDOM)  # read-ahead would load megabytes for each sampled row
        self._end = start + size
        return np.ndarray(shape, dtype, pages)


def check_replaceable(path: FilePath) -> None:
    """Raise unless `path` is new, an empty file or an old scratch file, in an existing folder."""
    if sys.platform == "win32":  # which cannot replace or delete a file while it is mapped
        raise OSError("path= needs Linux or macOS. Leave it out, to keep the rows in RAM")
    name, folder = os.fspath(path), os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot make the scratch file {name!r}: create {folder!r} first")
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(len(_SIGNATURE)) in (b"", _SIGNATURE):
                return
    if os.path.exists(path):
        raise FileExistsError(
            f"path= names a new scratch file, and {name!r} is something else. Choose another "
            "name. To open a saved buffer, call ReplayBuffer.load"
        )


def _delete(paths: list[str], descriptor: int, owner: int) -> None:
    """Close a scratch file, and delete it unless this is a fork or its path has a new file."""
    opened = os.fstat(descriptor)
    os.close(descriptor)
    for path in paths:
        with suppress(OSError):
            if os.getpid() == owner and os.path.samestat(opened, os.stat(path)):
                os.unlink(path)


# The lock of a replay buffer, and what becomes of it in another process.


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
