"""Where a replay buffer's arrays are allocated: in RAM, in a scratch file, or on a device."""

import mmap
import os
import shutil
import threading
import weakref
from contextlib import suppress
from errno import ENOSPC
from math import prod
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ..._arrays.backend import Ndarray, to_device
from ..._storage.saving import FilePath

# The first bytes of a scratch file. They mark one that a killed process left as safe to replace.
_SIGNATURE: Final = b"tdict replay buffer scratch file\n"


class Memory:
    """Allocates zeroed arrays in RAM, and tensors on the buffer's device.

    Attributes:
        device: The device of the storage, or None for the host.
        _uploaded: The slots that were last uploaded, and their tensor. All entries read the same.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self._uploaded: tuple[Ndarray, Tensor] | None = None

    def ndarray(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Ndarray:
        """Return a new ndarray of zeros."""
        return np.zeros(shape, dtype)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a new tensor of zeros on the device."""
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

    Attributes:
        _path: The file's path.
        _descriptor: The open file.
        _end: The number of bytes that are in use.
    """

    def __init__(self, path: FilePath) -> None:
        super().__init__()
        self._path = os.path.realpath(path)
        check_replaceable(self._path)
        with suppress(FileNotFoundError):
            os.unlink(self._path)  # a live buffer that has this file keeps it
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        weakref.finalize(self, _delete, self._path, self._descriptor, os.getpid())
        self._end = os.write(self._descriptor, _SIGNATURE)

    def ndarray(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Ndarray:
        start = self._end + -self._end % mmap.ALLOCATIONGRANULARITY
        size = max(prod(shape) * dtype.itemsize, 1)
        if size > (free := shutil.disk_usage(os.path.dirname(self._path)).free):
            message = f"No space left: the buffer needs {size} more bytes, and the disk has {free}"
            raise OSError(ENOSPC, message, self._path)
        os.ftruncate(self._descriptor, start + size)
        if hasattr(os, "posix_fallocate"):  # on a full disk, a write to a hole kills the process
            os.posix_fallocate(self._descriptor, start, size)
        pages = mmap.mmap(self._descriptor, size, offset=start)
        if hasattr(mmap, "MADV_RANDOM"):
            pages.madvise(mmap.MADV_RANDOM)  # read-ahead would load megabytes for each sampled row
        self._end = start + size
        return np.ndarray(shape, dtype, pages)


def check_replaceable(path: FilePath) -> None:
    """Raise unless `path` is new, an empty file or an old scratch file, in an existing folder."""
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


def _delete(path: str, descriptor: int, owner: int) -> None:
    """Close a scratch file, and delete it unless this is a fork or the path has a new file."""
    opened = os.fstat(descriptor)
    os.close(descriptor)
    with suppress(OSError):
        if os.getpid() == owner and os.path.samestat(opened, os.stat(path)):
            os.unlink(path)


class OneProcessLock:
    """A lock that a forked process cannot take, since it would share its parent's scratch file."""

    def __init__(self) -> None:
        self._lock, self._owner = threading.RLock(), os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(
                "a buffer with path= belongs to the process that made it. Send steps to that "
                "process through a queue"
            )
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()
