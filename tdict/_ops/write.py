"""Writing rows in place. Everything is checked and converted before anything is written."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from math import hypot
from typing import Any, Final, NoReturn, cast

import numpy as np
from numpy import ndarray, vdot
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.aliases import Alias, alias_of
from .._arrays.backend import Array, Ndarray, is_array
from .._arrays.dtypes import BOUNDS, FLOAT32_LIMIT, LOSSLESS_CASTS
from .._arrays.mapped import file_of, has_mapped_files
from .._arrays.memory import LOW_ADDRESS, AddressRanges, has_borrowed, is_borrowed, is_freed
from .._arrays.torch_private import increment_version, is_traced
from .._kinds.column_storage import Column
from .._tree.coerce import as_path
from .._tree.commit import assign_all, commit
from .._tree.copy_on_write import copy_on_write, is_shared
from .._tree.errors import add_path, suggest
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
from .._tree.walk import MISSING, clone_tree, find, rebuild

# The fast path for the commonest write: one row, as an environment or a model gives it.
#
# It makes as few calls as possible, and takes only writes that are sure to succeed. All other
# writes go to the general path in `write.py`.

# A source may lie in the batch. Up to this many bytes it is copied, and above, checked for overlap.
_MOST_COPIED: Final = 1 << 17
_FLOAT32: Final = np.dtype(np.float32)
_FLOAT64: Final = np.dtype(np.float64)


def write_one_row(node: Node, index: int, value: object, is_private: bool = False) -> bool:
    """Try `node[index] = value`, and return whether it was written. If not, no data has changed.

    `is_private` says that users have only views of the leaves, as with a reserve. They then cannot
    have changed a leaf's shape, dtype or strides, so those checks are skipped.
    """
    shape = node._shape
    if (
        is_dynamo_compiling()
        or not (shape and -(count := shape[0]) <= index < count)
        or is_traced()
    ):
        return False
    aliased: list[Tensor] = []
    uncopied: list[Array] = []
    assignments: list[Assignment] = []
    targets: list[object] = []
    try:
        if not _plan(
            node, index % count, value, is_private, assignments, targets, aliased, uncopied
        ):
            return False
    except (LookupError, ValueError, RuntimeError, ArithmeticError):  # the general path reports it
        return False
    if not (is_private or _are_separate(node, targets)):
        return False
    if uncopied:
        written = AddressRanges(
            [*aliased, *[holder for holder, _, _ in assignments if is_array(holder)]]
        )
        if any(map(written.overlaps, uncopied)):
            return False
    if aliased:
        increment_version(aliased)
    assign_all(assignments)
    return True


def _plan(
    node: Node,
    index: int,
    value: Any,
    is_private: bool,
    assignments: list[Assignment],
    targets: list[object],
    aliased: list[Tensor],
    uncopied: list[Array],
) -> bool:
    """Plan the write of one row, and return False if it needs the general path.

    This is one long loop, since a call for each leaf would cost a tenth of the write.

    Args:
        node: The batch or nested batch to write into.
        index: The row's number, which is not negative.
        value: The row's new entries.
        is_private: As in `write_one_row`.
        assignments: Gets the assignments that make up the write.
        targets: Gets an ndarray over each array, and the root of each list column.
        aliased: Gets the tensors written through aliases, whose version counters must be raised.
        uncopied: Gets the sources that were too large to copy, which must not overlap a target.
    """
    sources = value if type(value) is dict or not isinstance(value, Node) else value._data
    data, aliases, has_files = node._data, None, has_mapped_files() or has_borrowed()
    if type(sources) is not dict or len(sources) != len(data):
        return False
    for group in node._groups:
        if (group.has_lazy_copies or group.nodes is not None) and is_shared(group):
            return False
    for key, target in data.items():
        source = sources[key]
        cls, source_cls = type(target), type(source)
        if cls is Tensor:
            if aliases is None:
                aliases = node._aliases or node.__dict__.setdefault("_aliases", {})
            alias: Alias | None = aliases.get(key)
            if (
                alias is None
                or alias.address != target.data_ptr()
                or (storage := alias.storage()) is None
                or len(storage) < alias.end  # its bytes, and quicker than `nbytes()`
                or target.requires_grad
                or not (
                    is_private
                    or (
                        alias.shape == target.shape
                        and alias.dtype is target.dtype
                        and target.is_contiguous()
                    )
                )
            ):
                alias = aliases[key] = alias_of(target)
                if alias is None:
                    return False
            targets.append(alias.array)
            if source_cls is Tensor:
                if not (
                    source.dtype is alias.dtype
                    and source.shape == alias.row_shape
                    and source.is_cpu
                    and source.is_contiguous()
                    and not (source.requires_grad or source.is_neg())
                    and (address := source.data_ptr())
                    and (address > LOW_ADDRESS or not is_freed(source))
                ):
                    return False
                if (size := alias.row_size) > _MOST_COPIED:
                    uncopied.append(source)
                    assignments.append((target, index, source))
                    continue
                copy = alias.row_type.from_address(address).raw
                assignments.append((alias.bytes, slice(start := index * size, start + size), copy))
            elif source_cls is not ndarray:
                low, high = alias.bounds[source_cls]
                if not low <= source <= high:
                    return False
                assignments.append((alias.array, index, source))
            elif source.shape != alias.row_shape:
                return False
            elif alias.pack and source.dtype is _FLOAT64:
                numbers, size = source.tolist(), alias.row_size
                if not hypot(*numbers) < FLOAT32_LIMIT:
                    return False
                copy = alias.pack(*numbers)
                assignments.append((alias.bytes, slice(start := index * size, start + size), copy))
            else:
                assignments.append((alias.array, index, _cast(source, alias.array.dtype, uncopied)))
            aliased.append(target)
        elif cls is ndarray:
            if not target.flags.carray or (has_files and _is_special(node, key, target)):
                return False
            if source_cls is ndarray and source.shape == target.shape[1:]:
                dtype = target.dtype
                is_as_is = (
                    source.dtype is dtype and source.nbytes <= _MOST_COPIED and not dtype.hasobject
                )
                source = source.copy() if is_as_is else _cast(source, dtype, uncopied)
            else:
                low, high = BOUNDS[target.dtype][source_cls]
                if target.ndim > 1 or not low <= source <= high:
                    return False
            targets.append(target)
            assignments.append((target, index, source))
        elif isinstance(target, Node):
            if not _plan(
                target, index, source, is_private, assignments, targets, aliased, uncopied
            ):
                return False
        elif isinstance(target, Column) and len(target.shape) == 1:
            cell = source if source_cls in ATOMIC else unwrap(source)
            if type(cell) not in ATOMIC and sources is not value:
                return False
            targets.append(target.root)
            assignments += target.plan((index,), (cell,))
        elif source is not target or holds_rows(target):
            return False
    return True


def _are_separate(node: Node, targets: list[object]) -> bool:
    """Return whether no two `targets` share memory or a list. `node` remembers a yes."""
    ids = list(map(id, targets))
    if ids != node._separate[0]:
        lists = [id(target._rows) for target in targets if isinstance(target, Column)]
        arrays = [target for target in targets if isinstance(target, ndarray)]
        if len(set(lists)) < len(lists) or AddressRanges(arrays).has_overlaps:
            return False
        # A freed target's id may be used again, so its weak reference then clears the record.
        refs = [weakref.ref(target, lambda _: ids.clear()) for target in targets]
        node.__dict__["_separate"] = ids, refs
    return True


def _cast(source: Ndarray, dtype: np.dtype[Any], uncopied: list[Array]) -> Ndarray:
    """Return a copy of `source` in `dtype`, or raise ValueError to use the general path.

    A large source that needs no cast is not copied, but appended to `uncopied` and returned.
    """
    source_dtype = source.dtype
    if source_dtype is dtype and not source_dtype.hasobject:
        if source.nbytes <= _MOST_COPIED:
            return source.copy()
        uncopied.append(source)
        return source
    if (
        vdot(source, source) < FLOAT32_LIMIT * FLOAT32_LIMIT
        if source_dtype is _FLOAT64 and dtype is _FLOAT32
        else (source_dtype, dtype) in LOSSLESS_CASTS
    ):
        return source.astype(dtype)
    raise ValueError("the cast needs a closer look")


def _is_special(node: Node, key: str, array: Ndarray) -> bool:
    """Return whether `array`, the entry `key` of `node`, is mapped from a file or borrowed.

    An ndarray is slow to give its address, so `node` remembers the arrays that are neither.
    """
    known = node.__dict__.setdefault("_in_memory", {})
    if key not in known or known[key]() is not array:
        if file_of(array) or is_borrowed(array):
            return True
        known[key] = weakref.ref(array)
    return False


# Writing rows in place. Everything is checked and converted before anything is written.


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
    arrays: list[_Entry] = []
    lists: list[_Entry] = []
    parent, from_batch = find(node, path[:-1]), isinstance(value, Node)
    _pair_up(parent, path, value, partial, from_batch, bool(write.shape), (arrays, lists))
    copy_on_write([parent for parent, _, _, _ in arrays + lists])
    for parent, write.path, new, write.from_batch in arrays + lists:
        try:
            target = parent._data[write.path[-1]]
            STORED[type(target)].plan_write(target, new, write)
        except Exception as error:
            add_path(error, *write.path)
            raise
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
_Entry = tuple[Node, Path, object, bool]


def _pair_up(
    parent: Node,
    path: Path,
    value: object,
    partial: bool,
    from_batch: bool,
    has_rows: bool,
    found: Sequence[list[_Entry]],
) -> None:
    """Match each leaf at or under `path` with its new value, and append the pair to `found`.

    Args:
        parent: The node that holds the entry `path[-1]`, or the batch itself if `path` is empty.
        path: The path of the entry that `value` is for.
        value: The new value.
        partial: Whether `value` may leave keys out.
        from_batch: Whether `value` comes out of a batch.
        has_rows: Whether the index leaves any batch dimension, so that a table column means rows.
        found: Two lists: the first for array leaves, and the second for all other leaves.
    """
    node = parent._data[path[-1]] if path else parent
    value = read_table_column(value) if has_rows else value
    if not isinstance(node, Node):
        return found[not is_array(node)].append((parent, path, value, from_batch))
    try:
        sources = _entries_for(node, value)
        if sources.keys() != node._data.keys():
            _check_keys(node._data, sources, partial)
    except Exception as error:
        add_path(error, *path)
        raise
    from_batch = from_batch or isinstance(value, Node)
    for key, new in sources.items():
        _pair_up(node, (*path, key), new, partial, from_batch, has_rows, found)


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


# Proxies that read and write one entry of some rows without touching the other entries.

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


# `copy.deepcopy` of a batch, and `with_rows`, which copies only the leaves that it changes.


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
