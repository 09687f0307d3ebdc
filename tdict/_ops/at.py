"""Proxies that read and write one entry of some rows without touching the other entries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._core.admit import as_path
from .._core.errors import missing_key
from .._core.kinds import expose
from .._core.node import NO_ROWS, Node, Path
from .._core.rearrange import move
from .._core.structs import Struct
from .selection import parse_index
from .write import write_rows

_new = object.__new__


class At:
    """What `batch.at` gives."""

    __slots__ = ("_batch",)

    def __init__(self, batch: Node) -> None:
        self._batch = batch

    def __getitem__(self, index: Any) -> "RowProxy":
        proxy = _new(RowProxy)
        proxy.__dict__["_place"] = (self._batch, index, ())
        return proxy

    def __setitem__(self, index: Any, value: Any) -> None:
        write_rows(self._batch, index, value)

    def __iter__(self) -> Iterator[Any]:
        # Python would otherwise count upwards for ever, since making a proxy checks nothing.
        raise TypeError("batch.at cannot be iterated. Use batch.rows")


class _Proxy:
    _place: tuple[Node, Any, Path]  # the batch, the index, and the path to this level

    def _level(self) -> Node:
        batch, _, path = self._place
        level: Node = _find(batch, path)
        return level

    def _full_path(self, key: Any) -> Path:
        return (*self._place[2], *as_path(key))

    def __len__(self) -> int:
        return len(self._level()._data)

    def __getitem__(self, key: Any) -> Any:
        batch, index, path = self._place
        if type(index) is int and type(key) is str and not path:
            value, shape = batch._data.get(key), batch._shape
            if type(value) is Tensor and shape and -shape[0] <= index < shape[0]:
                return value[index]
        path = self._full_path(key)
        value = _find(batch, path)
        op = parse_index(batch, index)
        if isinstance(value, Node):
            is_tuple = isinstance(value, Struct) and issubclass(value._role, tuple)
            proxy = _new(TupleProxy if is_tuple else RowProxy)
            proxy.__dict__["_place"] = (batch, index, path)
            return proxy
        extra = _find(batch, path[:-1])._shape[len(batch._shape) :] if path[:-1] else NO_ROWS
        return expose(move(value, op, extra))

    def __setitem__(self, key: Any, value: Any) -> None:
        batch, index, _ = self._place
        path = self._full_path(key)
        _find(batch, path)
        write_rows(batch, index, value, path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __repr__(self) -> str:
        return f"<rows of a batch, with the keys {list(self._level()._data)}>"


class RowProxy(_Proxy, Mapping[str, Any]):
    """What `batch.at[index]` gives."""

    __hash__ = None  # type: ignore[assignment]

    def __iter__(self) -> Iterator[str]:
        return iter(self._level()._data)

    def update(self, values: Mapping[Any, Any] | None = None, /, **entries: Any) -> None:
        """Write some entries, at any depth, and leave the others."""
        batch, index, path = self._place
        given = {**(values or {}), **entries} if entries or values is None else values
        write_rows(batch, index, given, partial=True, path=path)


class TupleProxy(_Proxy, Sequence[Any]):
    """A tuple or namedtuple in `batch.at[index]`."""

    def _full_path(self, key: Any) -> Path:
        if isinstance(key, int):
            key = list(self._level()._data)[key]
        return super()._full_path(key)


def _find(batch: Node, path: Path) -> Any:
    value: Any = batch
    for depth, key in enumerate(path):
        data = value._data if isinstance(value, Node) else {}
        if key not in data:
            raise missing_key(path[: depth + 1], data)
        value = data[key]
    return value
