"""Writing rows in place, as `batch[index] = value`, `batch.at` and `with_rows` do.

Everything is checked and converted before anything is written.
"""

from collections.abc import Iterator, Mapping, Sequence
from operator import getitem
from typing import Any, Final, NoReturn, TypeGuard, cast

import numpy as np
from numpy import ndarray, vdot
from torch import Tensor, from_numpy
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import ARRAY_TYPES, is_array
from .._arrays.dtypes import BOUNDS, FLOAT32_LIMIT, LOSSLESS_CASTS, NUMPY_DTYPES
from .._arrays.memory import can_write_directly
from .._arrays.torch_private import is_traced
from .._kinds.column_storage import Column
from .._tree.coerce import as_path
from .._tree.commit import assign_all, commit
from .._tree.copy_on_write import copy_on_write, is_shared
from .._tree.errors import AtKey, add_path, suggest
from .._tree.index import parse_index
from .._tree.kind import Memo
from .._tree.node import ATOMIC, Entries, N, Node, Path, Struct, add_parent, build_like
from .._tree.sharing import track_sharing
from .._tree.stored_kind import STORED, Assignment, Lengths, Write
from .._tree.structs import flatten_struct, is_registered, struct_type
from .._tree.values import (
    describe,
    entries_of,
    has_keys,
    holds_rows,
    is_mapping,
    read_table_column,
    unwrap,
)
from .._tree.walk import MISSING, clone_tree, find, lookup, rebuild

# The fast path copies an ndarray in case it lies in the batch. Above this, the copy costs too much.
_MOST_COPIED: Final = 1 << 19
_FLOAT32: Final = np.dtype(np.float32)
_FLOAT64: Final = np.dtype(np.float64)
# What a fast path raises, on purpose or not, for a write that the general path must do or explain.
NOT_SIMPLE: Final = (LookupError, ValueError, RuntimeError, ArithmeticError)


def write_one_row(node: Node, index: int, value: object) -> bool:
    """Try `node[index] = value`, and return whether it was written. If not, no data has changed.

    This is the fast path for a step as an environment or a model gives it. It takes only writes
    that are sure to succeed.
    """
    if is_dynamo_compiling() or is_traced():
        return False
    try:
        assignments = _plan_row(node, range(node._shape[0])[index], value)
        into_arrays = [step for step in assignments if isinstance(step[0], ARRAY_TYPES)]
        targets = [target for target, _, _ in into_arrays]
        sources = [source for _, _, source in into_arrays if type(source) is Tensor]
        lists = [id(holder) for holder, _, _ in assignments if isinstance(holder, list)]
        if len(set(lists)) < len(lists) or not can_write_directly(targets, sources):
            return False
    except NOT_SIMPLE:
        return False
    assign_all(assignments)
    return True


def _plan_row(node: Node, row: int, value: object) -> list[Assignment]:
    """Return the assignments that write `value` to one row, or raise one of `NOT_SIMPLE`."""
    sources = value._data if isinstance(value, Node) else value
    if type(sources) is not dict or len(sources) != len(node._data):
        raise ValueError("the keys differ")
    if any(map(is_shared, node._groups)):
        raise ValueError("the arrays must be copied first")
    assignments: list[Assignment] = []
    for key, target in node._data.items():
        source = sources[key]
        if type(target) is Tensor:
            assignments.append((target, row, _row_for_tensor(target, source)))
        elif type(target) is ndarray and target.flags.carray:
            assignments.append((target, row, as_row(source, target.dtype, target.shape[1:])))
        elif isinstance(target, Node):
            assignments += _plan_row(target, row, source)
        else:
            assignments += plan_cell(target, row, source, from_batch=sources is not value)
    return assignments


def _row_for_tensor(target: Tensor, source: object) -> object:
    """Return `source` as a tensor or a number that torch is sure to write to a row of `target`."""
    if not is_simple_tensor(target) or target.is_inference():
        raise ValueError("the target needs a closer look")
    row_shape = target.shape[1:]
    if is_simple_tensor(source) and source.dtype is target.dtype and source.shape == row_shape:
        return source
    row = as_row(source, NUMPY_DTYPES[target.dtype], row_shape)
    return from_numpy(row) if isinstance(row, ndarray) else row


def is_simple_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether `value` is a contiguous CPU tensor that needs no gradient."""
    if type(value) is not Tensor:
        return False
    return value.is_cpu and value.is_contiguous() and not value.requires_grad


def as_row(source: object, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> object:
    """Return a Python number, or a copy of an ndarray in `dtype`, to store in a row of `shape`.

    Raise one of `NOT_SIMPLE` for any other `source`, or if the cast might need an error or warning.
    """
    if type(source) is not ndarray:
        low, high = BOUNDS[dtype][type(source)]
        number = cast(float, source.item() if isinstance(source, np.generic) else source)
        if shape or not low <= number <= high:
            raise ValueError("the number does not fit")
        return number
    if source.dtype is _FLOAT64 and dtype is _FLOAT32:
        is_safe = float(vdot(source, source)) < FLOAT32_LIMIT**2
    else:
        is_safe = source.dtype is dtype or (source.dtype, dtype) in LOSSLESS_CASTS
    if not is_safe or source.shape != shape or dtype.hasobject or source.nbytes > _MOST_COPIED:
        raise ValueError("the array needs a closer look")
    return source.astype(dtype, "C")


def plan_cell(target: object, row: int, source: object, *, from_batch: bool) -> list[Assignment]:
    """Do as `_plan_row` does for a list column, or for a constant that stays as it is."""
    if source is target and not holds_rows(target):
        return []
    cell = unwrap(source)
    must_be_copied = from_batch and type(cell) not in ATOMIC
    if must_be_copied or not (isinstance(target, Column) and len(target.shape) == 1):
        raise ValueError("the entry needs a closer look")
    return target.plan((row,), (cell,))


def write_rows(
    node: Node,
    index: object,
    value: object,
    *,
    partial: bool = False,
    path: Path = (),
    lengths: Lengths = "same",
) -> None:
    """Do `node[index] = value`, writing either all the entries or none.

    Args:
        node: The batch to write into.
        index: Any index of rows.
        value: A batch or mapping, or with `path` the value for that one entry.
        partial: Whether `value` may leave keys out.
        path: The path of the only entry to write, or `()` for the whole batch.
        lengths: Whether ragged rows must keep their lengths. `Write.lengths` explains the choices.
    """
    if type(index) is not int or path or not write_one_row(node, index, value):
        commit(plan_write(node, index, value, partial, path, lengths))


def plan_write(
    node: Node,
    index: object,
    value: object,
    partial: bool = False,
    path: Path = (),
    lengths: Lengths = "same",
) -> Write:
    """Check and cast `value`, and return the `Write` for `commit`. Arguments as in `write_rows`.

    No row is written yet, but copy on write has already happened for the target leaves.
    """
    write = Write(parse_index(node, index))
    write.lengths = lengths
    if isinstance(value, Node) and is_mapping(value) and write.shape:
        write.only_rows, write.saw_sample = bool(value._shape), not value._shape
    # Arrays are planned first: their shapes decide whether a list means one cell or several rows.
    parent, from_batch = find(node, path[:-1]), isinstance(value, Node)
    pairs = _pair_up(parent, path, value, partial, from_batch, bool(write.shape))
    pairs = sorted(pairs, key=_is_not_into_array)
    copy_on_write([parent for parent, _, _, _ in pairs])
    for parent, write.path, new, write.from_batch in pairs:
        with AtKey(*write.path):
            target = parent._data[write.path[-1]]
            STORED[type(target)].plan_write(target, new, write)
    if write.filled is not None:
        _check_fill(write, index)
    return write


def _check_fill(write: Write, index: object) -> None:
    """Raise if an entry seems to have been given one row by mistake, where it needs several.

    A whole sample may fill several rows, except in a new row. A number may fill rows that a slice
    or a mask selects, as in `batch[done] = {"obs": first_observations, "reward": 0.0}`.
    """
    if write.lengths == "new":
        path = write.filled
        found = f"the new row has shape {tuple(write.shape)}, and one value fills it all"
    elif write.saw_rows or write.saw_ragged_rows:
        is_one_step = isinstance(index, (int, np.integer))
        path = write.filled if is_one_step else write.filled_by_array
        found = "one value fills all the selected rows, while other entries have one for each"
    else:
        return
    if path is not None:
        fix = "Give a value for each place, or wrap this one in Const"
        raise add_path(ValueError(f"{found}. {fix}"), *path)


# A leaf's node and path, its new value, and whether the new value comes out of a batch.
_Pair = tuple[Node, Path, object, bool]


def _is_not_into_array(pair: _Pair) -> bool:
    parent, path, _, _ = pair
    return not is_array(parent._data[path[-1]])


def _pair_up(
    parent: Node, path: Path, value: object, partial: bool, from_batch: bool, has_rows: bool
) -> list[_Pair]:
    """Match each leaf at or under `path` with its new value.

    Args:
        parent: The node that holds the entry `path[-1]`, or the batch itself if `path` is empty.
        path: The path of the entry that `value` is for.
        value: The new value.
        partial: Whether `value` may leave keys out.
        from_batch: Whether `value` comes out of a batch.
        has_rows: Whether the index leaves any batch dimension, so that a table column means rows.
    """
    node = parent._data[path[-1]] if path else parent
    value = read_table_column(value) if has_rows else value
    if not isinstance(node, Node):
        return [(parent, path, value, from_batch)]
    with AtKey(*path):
        sources = _entries_for(node, value)
        if sources.keys() != node._data.keys():
            _check_keys(node._data, sources, partial)
    from_batch = from_batch or isinstance(value, Node)
    pairs = []
    for key, new in sources.items():
        pairs += _pair_up(node, (*path, key), new, partial, from_batch, has_rows)
    return pairs


def _entries_for(node: Node, value: object) -> Entries:
    """Return the entries of `value` by the keys of `node`. A structure also takes a sequence."""
    if isinstance(node, Struct) and is_registered(node._type) and not is_mapping(value):
        if struct_type(value) is not node._type:
            raise TypeError(
                f"expected a {node._type.__name__}, got {describe(value)}. Replace the whole "
                "entry, or keep a list"
            )
        return value._data if isinstance(value, Node) else flatten_struct(value)
    if has_keys(value) and type(value) is not tuple:
        return entries_of(value)
    if isinstance(node, Struct) and isinstance(value, Sequence) and not isinstance(value, str):
        if len(value) != len(node._data):
            raise ValueError(f"expected {len(node._data)} members, got {len(value)}")
        return dict(zip(node._data, value, strict=True))
    raise TypeError(
        f"expected a batch or mapping with the keys {list(node._data)}, got {describe(value)}. "
        "To write one entry, use batch.at[index][key] = value"
    )


def _check_keys(data: Entries, sources: Entries, partial: bool) -> None:
    """Raise KeyError for a key that `data` lacks, or for one with rows that `sources` lacks.

    With `partial`, `sources` may lack keys.
    """
    for key in sources:
        if key not in data:
            message = f"the batch has no such key, and a row write adds none. {suggest(key, data)}"
            if not data:
                message += ". For a dict whose keys come and go, store a list with one in each row"
            raise add_path(KeyError(message), key)
    for key, value in () if partial else data.items():
        if key not in sources and holds_rows(value):
            message = (
                "the value lacks this key. Add it, or to change only some entries "
                "of a row that exists, use batch.at[index].update()"
            )
            raise add_path(KeyError(message), key)


class At:
    """The value of `batch.at`. Indexing it gives a `RowProxy`, and assigning writes rows."""

    __slots__ = ("_batch",)

    def __init__(self, batch: Node) -> None:
        self._batch = batch

    def __getitem__(self, index: object) -> "RowProxy":
        return RowProxy(self._batch, index, ())

    def __setitem__(self, index: object, value: object) -> None:
        write_rows(self._batch, index, value)

    def __iter__(self) -> NoReturn:
        # Python would otherwise count upwards for ever, since making a proxy checks nothing.
        raise TypeError("batch.at cannot be iterated. Use batch.rows")

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._batch, "at")  # so that pickles store no private name


class _Proxy:
    """Some rows of one node of a batch. Each read or write goes to the batch's current data.

    Attributes:
        _place: The batch, the index of the rows, and the path from the batch to the node.
    """

    _place: tuple[Node, object, Path]

    def __init__(self, batch: Node, index: object, path: Path) -> None:
        self.__dict__["_place"] = batch, index, path

    def __reduce__(self) -> tuple[object, ...]:
        batch, index, path = self._place
        return getitem, (RowProxy(batch, index, ()), path) if path else (At(batch), index)

    def _node(self) -> Node:
        batch, _, path = self._place
        return cast(Node, find(batch, path))

    def _full_path(self, key: object) -> Path:
        return (*self._place[2], *as_path(key))

    def __len__(self) -> int:
        return len(self._node()._data)

    def __getitem__(self, key: object) -> Any:
        batch, index, path = self._place
        # `at[i][key] += 1` changes the view that this returns, before it assigns it.
        copy_on_write([batch])
        if type(index) is int and type(key) is str and not path:
            value, shape = batch._data.get(key), batch._shape
            if type(value) is Tensor and shape and -shape[0] <= index < shape[0]:
                return value[index]
        path = self._full_path(key)
        if isinstance(parent := lookup(batch, path[:-1]), Node):
            copy_on_write([parent])
        value, rows = find(batch, path), parse_index(batch, index)
        if isinstance(value, Node):
            is_tuple = isinstance(value, Struct) and issubclass(value._type, tuple)
            return (TupleProxy if is_tuple else RowProxy)(batch, index, path)
        return unwrap(STORED[type(value)].take(value, rows))

    def __setitem__(self, key: object, value: object) -> None:
        path = self._full_path(key)
        find(self._place[0], path)
        self._write(path, value, partial=False)

    def _write(self, path: Path, value: object, *, partial: bool) -> None:
        batch, index, _ = self._place
        write_rows(batch, index, value, partial=partial, path=path)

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

    def update(self, values: Mapping[Any, object] | None = None, /, **entries: object) -> None:
        """Write the named entries, at any depth, and leave the other entries as they are."""
        updates = {**(values or {}), **entries} if entries or values is None else values
        self._write(self._place[2], updates, partial=True)


class TupleProxy(_Proxy, Sequence[Any]):
    """A tuple or namedtuple in `batch.at[index]`, whose members can be reached by position."""

    def _full_path(self, key: object) -> Path:
        if isinstance(key, int):
            key = list(self._node()._data)[key]
        return super()._full_path(key)


def deep_copy(node: N, memo: Memo) -> N:
    """Return a deep copy of `node`, but keep each top-level value that `memo` maps to itself."""
    kept = {
        key: value
        for key, value in node._data.items()
        if memo.get(id(item := unwrap(value)), MISSING) is item
    }
    rest = {key: value for key, value in node._data.items() if key not in kept}
    data = {**node._data, **clone_tree(build_like(node, rest, node._shape), memo)._data}
    result = build_like(node, data, node._shape)
    for value in kept.values():
        add_parent(value, result)
    # Lightning casts a dataclass by copying it with its fields kept, and then assigning each.
    result.__dict__["_casting"] = set(kept)
    return result


def with_rows(node: N, index: object, values: object) -> N:
    """Return a batch like `node` in which the rows at `index` are set to `values`.

    `values` may leave keys out. The leaves that it names are copied now, and the others lazily.
    """
    result = rebuild(node, lambda value: value)
    _copy_named_leaves(result, values)
    write_rows(result, index, values, partial=True, lengths="any")
    return track_sharing(result, node, may_be_view=False)


def _copy_named_leaves(node: Node, values: object) -> None:
    """Replace each leaf of `node` that `values` will be written to by a copy."""
    data = node._data
    # Any value but a mapping either sets all members of a structure, or is refused by the write.
    named = entries_of(values) if is_mapping(values) else dict.fromkeys(data)
    for key in named.keys() & data.keys():
        value = data[key]
        if isinstance(value, Node):
            _copy_named_leaves(value, named[key])
        else:
            data[key] = STORED[type(value)].lazy_copy(value, None)
