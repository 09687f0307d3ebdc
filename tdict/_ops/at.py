"""Proxies that read and write one entry of some rows without touching the other entries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, cast

from torch import Tensor

from .._tree.coerce import as_path
from .._tree.index import parse_index
from .._tree.node import Node, Path, Struct
from .._tree.stored_kind import STORED
from .._tree.values import unwrap
from .._tree.walk import find
from .write import write_rows

_new = object.__new__


class At:
    """The value of `batch.at`. Indexing it gives a `RowProxy`, and assigning writes rows."""

    __slots__ = ("_batch",)

    def __init__(self, batch: Node) -> None:
        self._batch = batch

    def __getitem__(self, index: object) -> "RowProxy":
        proxy = _new(RowProxy)
        proxy.__dict__["_place"] = (self._batch, index, ())
        return proxy

    def __setitem__(self, index: object, value: object) -> None:
        write_rows(self._batch, index, value)

    def __iter__(self) -> NoReturn:
        # Python would otherwise count upwards for ever, since making a proxy checks nothing.
        raise TypeError("batch.at cannot be iterated. Use batch.rows")


class _Proxy:
    """Some rows of one node of a batch. Each read or write goes to the batch's current data.

    Attributes:
        _place: The batch, the index of the rows, and the path from the batch to the node.
    """

    _place: tuple[Node, object, Path]

    def _node(self) -> Node:
        batch, _, path = self._place
        return cast(Node, find(batch, path))

    def _full_path(self, key: object) -> Path:
        return (*self._place[2], *as_path(key))

    def __len__(self) -> int:
        return len(self._node()._data)

    def __getitem__(self, key: object) -> Any:
        batch, index, path = self._place
        if type(index) is int and type(key) is str and not path:
            value, shape = batch._data.get(key), batch._shape
            if type(value) is Tensor and shape and -shape[0] <= index < shape[0]:
                return value[index]
        path = self._full_path(key)
        value = find(batch, path)
        rows = parse_index(batch, index)
        if isinstance(value, Node):
            is_tuple = isinstance(value, Struct) and issubclass(value._type, tuple)
            proxy = _new(TupleProxy if is_tuple else RowProxy)
            proxy.__dict__["_place"] = (batch, index, path)
            return proxy
        return unwrap(STORED[type(value)].take(value, rows))

    def __setitem__(self, key: object, value: object) -> None:
        batch, index, _ = self._place
        path = self._full_path(key)
        find(batch, path)
        write_rows(batch, index, value, path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __repr__(self) -> str:
        return f"<rows of a batch, with the keys {list(self._node()._data)}>"


class RowProxy(_Proxy, Mapping[str, Any]):
    """The value of `batch.at[index]`: a mapping that reads and writes entries of those rows."""

    __hash__ = None  # type: ignore[assignment]

    def __iter__(self) -> Iterator[str]:
        return iter(self._node()._data)

    def update(self, values: Mapping[Any, Any] | None = None, /, **entries: object) -> None:
        """Write the named entries, at any depth, and leave the other entries as they are."""
        batch, index, path = self._place
        updates = {**(values or {}), **entries} if entries or values is None else values
        write_rows(batch, index, updates, partial=True, path=path)


class TupleProxy(_Proxy, Sequence[Any]):
    """A tuple or namedtuple in `batch.at[index]`, whose members can be reached by position."""

    def _full_path(self, key: object) -> Path:
        if isinstance(key, int):
            key = list(self._node()._data)[key]
        return super()._full_path(key)
