"""Replacing a file atomically, so that a failed write leaves the old file intact."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO, Final

from .._arrays.disk import sync

# `Path` turns "s3://b" into "s3:/b". One letter before the colon is a Windows drive.
_SCHEME: Final = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*:([/\\]|$)")


def check_local(path: str | os.PathLike[str]) -> None:
    """Raise ValueError if `path`, as the user gave it, starts with a scheme such as `s3://`."""
    if _SCHEME.match(name := os.fsdecode(path)):
        raise ValueError(
            f"{name!r} starts with a scheme, and tdict uses only local files. Mount the storage, "
            "or copy the data. If it is a local path, make it absolute"
        )


@contextmanager
def replacing(
    path: str | os.PathLike[str], tag: str = "tdict", *, must_be_new: bool = False
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and on the disk.

    If the block raises, the temporary file is deleted. The new file keeps the old file's
    permissions. If `path` is a symbolic link, its target is replaced. The temporary file's name
    starts with a dot and `tag`. With `must_be_new`, a file at `path` raises FileExistsError.
    """
    check_local(path)
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save to {os.fspath(path)!r}: create {folder!r} first")
    if must_be_new and os.path.exists(target):
        message = 'The file exists. Open it with load(path, mmap="r+"), or delete it first'
        raise FileExistsError(errno.EEXIST, message, os.fspath(path))
    mode = _mode_to_keep(target, os.fspath(path))
    temporary = os.path.join(folder, f".{tag}-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode or 0o666)) as file:
            if mode is not None:
                with suppress(OSError):  # some filesystems have no permissions
                    os.chmod(temporary, mode)
            yield file
            file.flush()
            sync(file.fileno())
        if must_be_new:
            open(target, "xb").close()  # of several processes that got this far, only one goes on
        _rename(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    with suppress(OSError):  # Windows and some filesystems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def _mode_to_keep(target: str, name: str) -> int | None:
    """Return the permissions of `target`, or None if it does not exist.

    Raise if `target` is not a writable file. Errors call the file `name`.
    """
    if not os.path.exists(target):
        return None
    if not os.path.isfile(target):
        raise ValueError(f"cannot save to {name!r}, which is not a file. Name a file")
    mode = stat.S_IMODE(os.stat(target).st_mode)
    if not (mode & 0o222 and os.access(target, os.W_OK)):  # a rename would ignore the mode
        message = "The file is read-only. Make it writable, or save to another path"
        raise PermissionError(errno.EACCES, message, name)
    return mode


def _rename(temporary: str, target: str) -> None:
    try:
        os.replace(temporary, target)
    except PermissionError as error:
        message = (
            "The file cannot be replaced. Windows refuses while it is open or mapped: delete the "
            "batches that were loaded from it with mmap, or save to another path"
        )
        raise PermissionError(errno.EACCES, message, target) from error
