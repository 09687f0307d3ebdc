"""The files in a corpus's folder, and what they say about whether it is complete.

worker0-000000.safetensors   the shards of the writer named "worker0", numbered from 0
worker0.unfinished           present until that writer closes, and locked while it runs
worker0.finished             written when it closes: the rows and bytes of each shard
"""

import io
import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple
from weakref import WeakSet

from ..._storage.header import parse_json
from ..._storage.saving import check_local, replacing

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SHARD: Final = ".safetensors"
_UNFINISHED: Final = ".unfinished"
_FINISHED: Final = ".finished"


class ShardSize(NamedTuple):
    """A shard's number of rows, and the size of its file."""

    rows: int
    nbytes: int


class WriterFiles:
    """The files of one writer.

    Attributes:
        folder: The corpus's folder.
        name: The writer's name.
        marker: The file that says that the writer has not finished.
        record: The file that lists a finished writer's shards.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.marker, self.record = folder / (name + _UNFINISHED), folder / (name + _FINISHED)

    def shard(self, number: int) -> Path:
        """Return the path of the shard with this number."""
        return self.folder / f"{self.name}-{number:06}{_SHARD}"

    def shards(self, listing: Iterable[str]) -> list[Path]:
        """Return this writer's shards among the file names in `listing`. Raise if one is lost."""
        pattern = re.compile(rf"{re.escape(self.name)}-(\d{{6}}){re.escape(_SHARD)}")
        numbers = {int(found[1]) for found in map(pattern.fullmatch, listing) if found}
        count = max(max(numbers, default=-1) + 1, len(self.recorded()))
        for number in sorted(set(range(count)) - numbers):
            raise FileNotFoundError(
                f"the shard {str(self.shard(number))!r} is missing. Restore it, or write the "
                f"shards of {self.name!r} again"
            )
        return [self.shard(number) for number in range(count)]

    def recorded(self) -> dict[Path, ShardSize]:
        """Return the size of each shard as it was when the writer last finished."""
        try:
            sizes = parse_json(self.record.read_bytes())["shards"]
            return {self.shard(i): ShardSize(*size) for i, size in enumerate(sizes)}
        except FileNotFoundError:
            return {}
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{str(self.record)!r} is damaged ({error}). Restore it, or delete it to do "
                "without the check for missing shards"
            ) from None

    def lock(self, *, resume: bool) -> "Marker":
        """Mark the folder as unfinished, and return the marker, which is locked until it closes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        was_begun, has_rows = self.marker.exists(), self.record.exists() or self.shard(0).exists()
        if has_rows and not resume:
            raise self._name_is_taken()
        marker = Marker(self.marker, "a")
        try:
            marker.lock()
        except (BlockingIOError, PermissionError):
            marker.close()
            raise FileExistsError(
                f"another writer named {self.name!r} is writing to {str(self.folder)!r} now. Give "
                "each writer its own name"
            ) from None
        except OSError:
            if was_begun and not resume:  # Lustre and NFS may be mounted without locks
                marker.close()
                raise self._name_is_taken() from None
        return marker

    def _name_is_taken(self) -> FileExistsError:
        return FileExistsError(
            f"{str(self.folder)!r} already has a writer named {self.name!r}. Give each writer its "
            "own name, or delete that one's files. To go on with it, pass resume=True, and skip "
            "the first writer.rows_written of your rows"
        )

    def delete_temporary_files(self) -> None:
        """Delete the partly written shards that a killed writer of this name left behind."""
        pattern = re.compile(rf"\.{re.escape(self.name)}-[0-9a-f]{{16}}\.tmp")
        for name in filter(pattern.fullmatch, os.listdir(self.folder)):
            (self.folder / name).unlink()

    def write_record(self, sizes: list[ShardSize]) -> None:
        """Record the `sizes` of all the writer's shards."""
        with replacing(self.record, self.name) as file:
            file.write(json.dumps({"shards": sizes}).encode())


class Marker(io.FileIO):
    """A writer's open `.unfinished` file. Only the process that locked it holds the lock."""

    def lock(self) -> None:
        """Lock the file or raise. The system unlocks it when the process ends, however it ends."""
        _MARKERS.add(self)
        if sys.platform == "win32":
            msvcrt.locking(self.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(self, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self) -> None:
        if sys.platform != "win32" and not self.closed:
            with suppress(OSError):  # a child that was only just forked may still share the lock
                fcntl.flock(self, fcntl.LOCK_UN)
        super().close()


def _give_up_locks() -> None:
    """Point a forked child's markers at the null device, or it would share its parent's locks."""
    for marker in _MARKERS:
        if not marker.closed:
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), marker.fileno(), inheritable=False)


_MARKERS: Final[WeakSet[Marker]] = WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_give_up_locks)


def _refuse(markers: Iterable[Path]) -> None:
    for marker in sorted(markers):
        raise ValueError(
            f"{str(marker.parent)!r} is unfinished: {marker.name!r} says that a writer is still "
            "running, or was stopped. Finish it with ShardWriter(..., resume=True), or pass "
            "partial=True to read the shards that are there"
        )


def _check_listed(shards: list[Path], *, partial: bool) -> None:
    """Raise unless `shards` are files, and without `partial` unless their writers have finished."""
    if not shards:
        raise ValueError("the list of files is empty. Check the pattern that made it")
    for folder in filter(Path.is_dir, shards):
        raise IsADirectoryError(
            f"{str(folder)!r} is a folder. Join folders with ShardedDataset.cat"
        )
    markers = {shard.with_name(shard.name.rpartition("-")[0] + _UNFINISHED) for shard in shards}
    _refuse(marker for marker in markers if not partial and marker.exists())


def _list_shards(folder: Path, *, partial: bool) -> tuple[list[Path], dict[Path, ShardSize]]:
    """Return the shards in `folder`, and the sizes that their writers recorded.

    Raise if a shard is missing, or unless `partial` if a writer has not finished.
    """
    listing = [name for name in os.listdir(folder) if not name.startswith(".")]
    if not partial:
        _refuse(folder / name for name in listing if name.endswith(_UNFINISHED))
    by_writer: dict[str, list[str]] = {}
    for name in listing:
        by_writer.setdefault(name.rpartition("-")[0], []).append(name)
    states = [name for name in listing if name.endswith((_UNFINISHED, _FINISHED))]
    writers = {name.rpartition(".")[0] for name in states}
    recorded = {}
    for name in sorted(writers):
        files = WriterFiles(folder, name)
        files.shards(by_writer.get(name, ()))
        recorded.update(files.recorded())
    shards = [folder / name for name in listing if name.endswith(_SHARD)]
    if not (shards or writers):
        raise FileNotFoundError(
            f"{str(folder)!r} has no {_SHARD} files. Name the shards' own folder"
        )
    return shards, recorded


def find_shards(files: Files, *, partial: bool) -> list[tuple[Path, ShardSize | None]]:
    """Return the shards in a folder or a list, by name, each with any size that was recorded."""
    named = [files] if isinstance(files, (str, os.PathLike)) else list(files)
    for file in named:
        check_local(file)
    if isinstance(files, (str, os.PathLike)) and os.path.isdir(files):
        paths, recorded = _list_shards(Path(files).absolute(), partial=partial)
    else:
        paths, recorded = [Path(file).absolute() for file in named], {}
        _check_listed(paths, partial=partial)
    return [(path, recorded.get(path)) for path in sorted(paths, key=str)]


def check_size(path: Path, found: ShardSize, recorded: ShardSize | None) -> None:
    """Raise if the shard at `path` is not as its writer recorded it."""
    if recorded is not None and found != recorded:
        raise ValueError(
            f"the shard {str(path)!r} has {found.rows} rows in {found.nbytes} bytes, but its "
            f"writer recorded {recorded.rows} in {recorded.nbytes}. Restore it, or if you meant to "
            f"replace it, delete the writer's {_FINISHED} file"
        )
