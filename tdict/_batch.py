"""The public class, `NestedBatch`: its signatures, docstrings and argument handling.

Each method calls a function in a lower module, which does the work. docs/api.md is generated from
the docstrings and section comments here, by `python -m tests.api_reference`.
"""

from __future__ import annotations

import copyreg
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from math import prod
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeVar, cast, overload

import numpy as np
import torch
from torch import Size, Tensor
from typing_extensions import Self, Unpack, dataclass_transform

from ._arrays.accumulate import Reduction
from ._arrays.backend import Ndarray, is_array, to_ndarray, to_tensor, view_as_tensor
from ._inspect import compare
from ._inspect.report import Summary
from ._inspect.summary import summarize
from ._interop.from_table import TableReader
from ._interop.functions import call_torch_function
from ._interop.peers import to_tensordict
from ._interop.register import register_class
from ._interop.to_table import to_table
from ._join import collate, extend, stacking
from ._join.casts import Dtypes
from ._join.collate_options import CollateOptions, Options
from ._join.fill import Fills
from ._join.filters import Patterns
from ._join.joiner import KeyMode
from ._join.pad import pad_stack
from ._join.pad.convert import pad_gathered, to_padded, to_ragged
from ._join.pad.options import Padding, PadOptions, Pads
from ._join.samples import Constants
from ._join.where import where
from ._kinds import containers
from ._kinds.ragged.array import Ragged
from ._ops import (
    apply,
    arithmetic,
    attributes,
    balance,
    copying,
    devices,
    display,
    fsdp,
    growth,
    guesses,
    keys,
    reductions,
    rollouts,
    sampling,
    shapes,
    shared_memory,
    split,
    streams,
    transfer,
)
from ._ops.apply import Only
from ._ops.at import At
from ._ops.construct import as_entries, construct
from ._ops.rows import Rows
from ._ops.take import take
from ._ops.take_windows import take_windows
from ._ops.windows import Ends, Offsets
from ._ops.write import write_rows
from ._storage import checkpoints, collectives, loading, pickling, saving
from ._storage.collectives import Group
from ._storage.saving import FilePath
from ._tree.coerce import as_batch, as_path, as_shape, unpack_sizes, with_batch_size
from ._tree.kind import KINDS, NO_KINDS, DeclaredKinds
from ._tree.node import NO_ROWS, Device, Node, Path, replace_contents
from ._tree.sharing import convert, share_with_module, switch_library
from ._tree.table_columns import read_entry
from ._tree.values import is_mapping, same, unwrap
from ._tree.walk import MISSING, batch_arrays, clone_tree, find, leaves, shallow_copy
from ._typed.constants import items_with_constants
from ._typed.declare import declare
from ._typed.rules import as_class

T = TypeVar("T")
B = TypeVar("B", bound="NestedBatch")

Key = str | tuple[str, ...]
BatchSize = int | Sequence[int]
IndexPart = SupportsIndex | slice | EllipsisType | None | range | list[Any] | Ndarray | Tensor
Index = IndexPart | tuple[IndexPart, ...]
Operand = complex | Tensor | Ndarray | np.number[Any]


class _BatchSizeField:
    """Tells type checkers that `batch_size` is passed as ints and is read as a `torch.Size`."""

    if TYPE_CHECKING:

        def __get__(self, batch: object, owner: object = None) -> Size: ...
        def __set__(self, batch: object, value: BatchSize | None) -> None: ...


class _DeviceField:
    """Tells type checkers that `device` is passed in any form and is read as a `torch.device`."""

    if TYPE_CHECKING:

        def __get__(self, batch: object, owner: object = None) -> torch.device | None: ...
        def __set__(self, batch: object, value: Device | None) -> None: ...


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class _Dataclass:
    """Makes type checkers read NestedBatch, and so its subclasses, as dataclasses."""


class NestedBatch(Node, _Dataclass, MutableMapping[str, Any]):
    """A mapping of nested tensors, arrays and per-row objects that share a batch size.

    `data` is a mapping or an iterable of pairs, and keywords add entries. The default `batch_size`
    is `(n,)` if all arrays and lists have `n` rows, and `()` otherwise. `device` moves the arrays,
    as `to` does. A subclass with annotations is a typed batch, which is a keyword-only dataclass.

    >>> batch = NestedBatch(obs={"pos": torch.zeros(3, 2)}, name=["a", "b", "c"])
    >>> batch[1:]["name"]
    ['b', 'c']
    >>> batch[0]["obs", "pos"]
    tensor([0., 0.])
    """

    # Construction

    def __init__(
        self,
        data: Mapping[Any, Any] | Iterable[tuple[Key, Any]] | None = None,
        /,
        batch_size: BatchSize | None = None,
        *,
        device: Device | None = None,
        **entries: Any,
    ) -> None:
        construct(self, data, batch_size, entries, "built" if data is None else "rebuilt")
        if device is not None:
            replace_contents(self, self.to(device))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare(cls)
        guesses.leave_ordering_to(cls)
        register_class(cls)

    @classmethod
    def from_dict(cls, data: Mapping[Any, Any], batch_size: BatchSize | None = None) -> Self:
        """Build a batch from nested mappings, in which any string may be a key.

        The default `batch_size` is inferred as in the constructor. A typed class checks the
        entries, and converts nested mappings to the classes that its fields declare.
        """
        batch = object.__new__(cls)
        construct(batch, data, batch_size, {}, "built")
        return batch

    def to_dict(self) -> dict[str, Any]:
        """Return nested dicts that hold the same leaves, without copying them.

        A constant is wrapped in `Const` if the constructor would otherwise read it as rows.
        """
        return keys.to_dict(self)

    @classmethod
    def zeros(cls, batch_size: BatchSize, *, device: Device | None = None, **sizes: int) -> Self:
        """Allocate a typed batch of zeros from its fields' specs, with the tensors on `device`.

        `batch_size` gives the rows, and keywords give the sizes of the specs' named dimensions.
        """
        schema = cls._schema
        if schema is None:
            raise TypeError(f"{cls.__name__} has no fields to allocate. Use sample.new_zeros(size)")
        return cast(Self, schema.zeros(as_shape(batch_size), device, sizes))

    def new_zeros(self, batch_size: BatchSize) -> Self:
        """Return a batch with the same keys and dtypes, and `batch_size` new rows.

        Arrays hold zeros, list columns hold None, and ragged rows are empty.
        """
        return growth.new_zeros(self, as_shape(batch_size))

    @classmethod
    def from_module(cls, module: torch.nn.Module) -> Self:
        """Return a module's parameters and buffers, without copying them, under dotted names.

        The batch size is `()`. The names are those that `torch.func.functional_call` takes.
        """
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        return share_with_module(cls.from_dict(tensors, ()))

    @classmethod
    def from_rollout(
        cls, data: Mapping[str, Any], length: int | None = None, *, next_key: str | None = "next"
    ) -> Self:
        """Return a view that pairs each step of a rollout with the next step.

        Each entry of `data` has `length` or `length + 1` rows. By default, `length` is the fewest
        rows that any entry has. A longer entry keeps its first `length` rows, and its last `length`
        rows go under `next_key`. With `next_key=None`, a longer entry only loses its last row.

        >>> steps = NestedBatch.from_rollout({"obs": torch.arange(3), "reward": torch.ones(2)})
        >>> steps["obs"], steps["next", "obs"]
        (tensor([0, 1]), tensor([1, 2]))
        """
        return as_class(cls, rollouts.from_rollout(data, length, next_key), "built")

    @classmethod
    def from_table(cls, table: object, *, fill: Fills = None, as_ragged: Patterns = None) -> Self:
        """Build a batch from the rows of a table.

        `table` is a pandas or polars frame, an Arrow table, a `datasets.Dataset` or a structured
        ndarray. Numbers become ndarrays, with no copy where the source allows. Strings become
        lists.

        `fill` maps a column's name or path to the value that replaces its nulls. `as_ragged` takes
        regular expressions. A string column that matches becomes a `Ragged`, which is much faster
        than a list.
        """
        reader = TableReader(fill, as_ragged, cls._declared_kinds())
        return as_class(cls, reader.read(table), "joined")

    def to_table(self) -> Any:
        """Return a copy as a `pyarrow.Table`. Constants are repeated for each row."""
        return to_table(self)

    def to_tensordict(self) -> Any:
        """Return a `TensorDict` that shares the tensors. `NestedBatch(td)` converts it back."""
        return to_tensordict(self)

    @staticmethod
    def register_type(
        cls: type[T],
        flatten: Callable[[T], Mapping[str, Any]],
        unflatten: Callable[[dict[str, Any]], T],
    ) -> None:
        """Treat instances of `cls` as structures, whose members are indexed with the batch's rows.

        `flatten(instance)` returns the members by name, and `unflatten(members)` builds an
        instance. Subclasses of `cls` must be registered separately.

        >>> class Boxes:
        ...     def __init__(self, corners): self.corners = corners
        >>> NestedBatch.register_type(Boxes, vars, lambda members: Boxes(**members))
        >>> NestedBatch(boxes=Boxes(torch.zeros(5, 4)))[:2]["boxes"].corners.shape
        torch.Size([2, 4])
        """
        containers.register_type(cls, flatten, unflatten)

    @classmethod
    def _declared_kinds(cls) -> DeclaredKinds:
        """Return, by path, the kind that a join must produce for each `Ragged` field."""
        if cls._schema is None:
            return NO_KINDS
        return dict.fromkeys(cls._schema.ragged_paths(), KINDS[Ragged])

    # Size and place

    if TYPE_CHECKING:
        batch_size: _BatchSizeField = _BatchSizeField()
        device: _DeviceField = _DeviceField()
    else:

        @property
        def batch_size(self) -> Size:
            """The leading dimensions that all entries share."""
            return self._shape

        @property
        def device(self) -> torch.device | None:
            """The device of all the tensors, or None if they differ or there are none."""
            return devices.common_device(self)

    @property
    def shape(self) -> Size:
        """The same as `batch_size`."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of batch dimensions."""
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        """The total size in bytes of the elements of all arrays, ragged ones included."""
        return sum(prod(array.shape) * array.itemsize for array in batch_arrays(self, is_array))

    def numel(self) -> int:
        """Return the number of rows, over all batch dimensions."""
        return prod(self._shape)

    def with_batch_size(self, size: BatchSize) -> Self:
        """Return a view with the batch size `size`. The leaves keep their shapes.

        This changes only how many of their leading dimensions count as batch dimensions.
        """
        return with_batch_size(self, as_shape(size))

    # Keys and rows

    @overload
    def __getitem__(self, key: Key) -> Any: ...
    @overload
    def __getitem__(self, key: Index) -> Self: ...
    def __getitem__(self, key: Any) -> Any:
        """Return the entry at a key or path, or the rows at any index that a tensor takes."""
        cls = type(key)
        if cls is str:
            try:
                value = self._data[key]
            except KeyError:
                pass
            else:
                return value if type(value) is Tensor else read_entry(self, key)
        elif cls is int or cls is slice or not keys.is_key(key):
            return take(self, key)
        return keys.get(self, as_path(key))

    def __setitem__(self, key: Key | Index, value: Any) -> None:
        """Set an entry, or write into rows in place from a batch or mapping."""
        if type(key) is not int and keys.is_key(key):
            keys.assign(self, as_path(key), value)
        else:
            write_rows(self, key, value)

    def __delitem__(self, key: Key) -> None:
        keys.remove(self, as_path(key))

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._data)

    def __len__(self) -> int:
        """Return the number of top-level keys. To count rows, use `len(batch.rows)`."""
        return len(self._data)

    def __contains__(self, key: object) -> bool:
        return key in self._data if type(key) is str else keys.contains(self, key)

    def get(self, key: Key, default: Any = None) -> Any:
        """Return the entry at a key or path, or `default` if there is none."""
        return keys.get(self, as_path(key)) if key in self else default

    def pop(self, key: Key, default: Any = MISSING) -> Any:
        """Remove the entry at a key or path, and return it.

        If there is no such entry, return `default` if it was passed, or else raise KeyError.
        """
        if default is not MISSING and key not in self:
            return default
        return keys.remove(self, as_path(key))

    def popitem(self) -> tuple[str, Any]:
        """Remove the last entry, and return it with its key."""
        if not self._data:
            raise KeyError("popitem(): the batch has no keys")
        key = next(reversed(self._data))
        return key, keys.remove(self, (key,))

    def setdefault(self, key: Key, default: Any = None) -> Any:
        """Return the entry at a key or path. If there is none, set it to `default` first."""
        if key not in self:
            keys.assign(self, as_path(key), default)
        return self[key]

    def update(self, other: Any = (), /, **entries: Any) -> None:
        """Set several entries, and merge nested batches. If any entry is refused, none is set."""
        sources = (as_entries(other, explains=False), entries)
        keys.update(self, [source for source in sources if source])

    def __or__(self, other: Mapping[Any, Any]) -> NestedBatch:
        """Return a view with the entries of `other` set as in `update`.

        A typed batch keeps its class, unless `other` has keys that are not its fields.

        >>> (NestedBatch(x=torch.ones(2)) | {"name": ["a", "b"]}).to_dict()
        {'x': tensor([1., 1.]), 'name': ['a', 'b']}
        """
        if not is_mapping(other):
            return NotImplemented
        return _as_nested_batch(keys.merged(self, other))

    def __ror__(self, other: Mapping[Any, Any]) -> NestedBatch:
        if not is_mapping(other):
            return NotImplemented
        return _as_nested_batch(keys.merged(self, other, reflected=True))

    def __ior__(self, other: Mapping[Any, Any]) -> Self:
        self.update(other)
        return self

    if not TYPE_CHECKING:  # type checkers would otherwise accept any misspelled field

        def __getattr__(self, name: str) -> Any:
            return attributes.get_attribute(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            attributes.set_attribute(self, name, value)

        def __delattr__(self, name: str) -> None:
            attributes.delete_attribute(self, name)

        # These only say what to write instead, so type checkers must go on rejecting them too.
        keys = guesses.without_options(Mapping.keys)
        values = guesses.without_options(Mapping.values)
        items = guesses.without_options(Mapping.items)
        __lt__, __le__, __gt__, __ge__ = map(guesses.refused_operator, ("<", "<=", ">", ">="))
        __pow__, __floordiv__, __mod__ = map(guesses.refused_operator, ("**", "//", "%"))
        __invert__ = guesses.refused_operator("~")

    def __dir__(self) -> list[str]:
        return attributes.list_attributes(self, super().__dir__())

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        """Yield the path and value of each entry that is not a nested batch or a structure."""
        return ((path, unwrap(value)) for path, value in leaves(self))

    def select(self, *paths: Key, strict: bool = True) -> NestedBatch:
        """Return a view with only these keys and paths. Missing ones raise if `strict`."""
        return _as_nested_batch(keys.select(self, paths, strict))

    def exclude(self, *paths: Key, strict: bool = True) -> NestedBatch:
        """Return a view without these keys and paths. Missing ones raise if `strict`."""
        return _as_nested_batch(keys.exclude(self, paths, strict))

    def rename(self, mapping: Mapping[Any, Key]) -> NestedBatch:
        """Return a view with entries moved, by a `mapping` from old keys or paths to new ones.

        All entries move at once, so two keys can be swapped.
        """
        return _as_nested_batch(keys.rename(self, mapping))

    def flatten_keys(self, sep: str = ".") -> NestedBatch:
        """Return a view with the entries of nested batches at the top, under joined keys.

        `sep` goes between the parts of each path. An empty nested batch stays as it is.
        """
        return _as_nested_batch(keys.flatten_keys(self, sep))

    def unflatten_keys(self, sep: str = ".") -> NestedBatch:
        """Return a view in which each key is split at `sep` into a path of nested batches."""
        return _as_nested_batch(keys.unflatten_keys(self, sep))

    @property
    def rows(self) -> Rows[Self]:
        """The rows of the first dimension, as a `Sequence` that is also a torch `Dataset`."""
        return Rows(self)

    @property
    def at(self) -> At:
        """A proxy whose `at[index][key]` reads or writes one entry of some rows, in place.

        >>> batch = NestedBatch(reward=torch.ones(3), name=["a", "b", "c"])
        >>> batch.at[1:].reward = 0.0
        >>> batch["reward"]
        tensor([1., 0., 0.])
        """
        return At(self)

    def __getitems__(self, indices: object) -> NoReturn:
        """Raise TypeError. A DataLoader calls this if it is given a batch as its dataset."""
        raise TypeError(
            "a DataLoader would count this batch's keys as its rows. Use DataLoader(batch.rows)"
        )

    def __eq__(self, other: object) -> bool:
        """Return whether the keys, batch size, dtypes and values all match. NaN equals NaN."""
        if not isinstance(other, Mapping):
            return NotImplemented
        try:
            batch = as_batch(other, self._shape)
        except (TypeError, ValueError):
            return False
        return same(self, batch)

    def __repr__(self) -> str:
        return display.as_text(self)

    def summarize(self, rows: int = 3, *, read_all: bool = False) -> Summary:
        """Return a report on the values, which prints as a table and renders in a notebook.

        For each entry it shows the type, dtype, shape, device and size, the minimum, mean and
        maximum of the finite numbers, the counts of NaN and infinity, the range of lengths, and the
        start of the first `rows` rows. Numbers and arrays inside lists count too.

        Of a large mapped file it reads only a sample, and says so, unless `read_all` is set. Memory
        use is bounded either way.
        """
        return summarize(self, rows, read_all)

    def allclose(
        self,
        other: Mapping[str, Any],
        *,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> bool:
        """Return whether `other` holds the same data, with a tolerance for floating numbers.

        A floating or complex `a` is close to `other`'s `b` if `abs(a - b) <= atol + rtol * abs(b)`.
        NaN matches NaN only with `equal_nan`. All else must match as in `==`: the keys, batch
        sizes, shapes, lengths, dtypes, integers and objects. Devices may differ.

        >>> batch = NestedBatch(x=torch.ones(2), name=["a", "b"])
        >>> batch.allclose(batch + 1e-6), batch.allclose(batch + 1e-3)
        (True, False)
        """
        return compare.allclose(self, other, rtol, atol, equal_nan)

    def assert_close(
        self,
        other: Mapping[str, Any],
        *,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> None:
        """Raise AssertionError unless `allclose` is true for `other`, `rtol`, `atol`, `equal_nan`.

        The message lists every entry that differs, with its worst row.
        """
        __tracebackhide__ = True  # pytest then shows the user's line
        compare.assert_close(self, other, rtol, atol, equal_nan)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._data)

    # Joining and splitting

    @overload
    @classmethod
    def stack(
        cls,
        items: Iterable[B],
        dim: int = 0,
        *,
        key_mode: KeyMode = "same",
        list_as_tuple: bool = False,
        names: Sequence[str] | None = None,
        fill: Fills = None,
        dtype: Dtypes = None,
    ) -> B: ...
    @overload
    @classmethod
    def stack(
        cls,
        items: Iterable[object],
        dim: int = 0,
        *,
        key_mode: KeyMode = "same",
        list_as_tuple: bool = False,
        names: Sequence[str] | None = None,
        fill: Fills = None,
        dtype: Dtypes = None,
    ) -> Self: ...
    @classmethod
    def stack(
        cls,
        items: Iterable[object],
        dim: int = 0,
        *,
        key_mode: KeyMode = "same",
        list_as_tuple: bool = False,
        names: Sequence[str] | None = None,
        fill: Fills = None,
        dtype: Dtypes = None,
    ) -> Any:
        """Join batches or samples along a new batch dimension, at `dim`.

        `key_mode` handles items whose keys differ: "same" raises, "intersect" keeps the keys that
        all items have, and "union" keeps every key, with None where an item lacks it.
        `list_as_tuple` stacks the samples' lists position by position. `names` gives keys to
        samples that are plain tuples.

        `fill` maps a key or path to the value for items that lack that entry or have None. `dtype`
        maps a key or path to the dtype of the joined entry.

        >>> NestedBatch.stack([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}]).to_dict()
        {'x': tensor([1, 2]), 'name': ['a', 'b']}
        """
        items, declared = items_with_constants(cls, items, names), cls._declared_kinds()
        joined = stacking.stack(items, dim, key_mode, list_as_tuple, names, fill, dtype, declared)
        return as_class(cls, joined, "joined")

    @overload
    @classmethod
    def cat(
        cls,
        items: Iterable[B],
        dim: int = 0,
        *,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        pad: Padding = None,
        constants: Constants = "same",
        **options: Unpack[PadOptions],
    ) -> B: ...
    @overload
    @classmethod
    def cat(
        cls,
        items: Iterable[object],
        dim: int = 0,
        *,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        pad: Padding = None,
        constants: Constants = "same",
        **options: Unpack[PadOptions],
    ) -> Self: ...
    @classmethod
    def cat(
        cls,
        items: Iterable[object],
        dim: int = 0,
        *,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        pad: Padding = None,
        constants: Constants = "same",
        **options: Unpack[PadOptions],
    ) -> Any:
        """Join batches along `dim`, a batch dimension that they already have.

        Empty batches are skipped. With no other items, the result has size `(0,)` and no keys.

        `key_mode` and `fill` are as in `stack`. `pad` joins rows of different widths. `pad`,
        `pad_side`, `pad_to_multiple_of` and `mask` are as in `collate`.

        Constants that differ between items raise, unless `constants="column"` makes them a list
        column. That option also turns a single number beside an item's rows, such as a loss, into a
        list column.

        >>> outputs = [{"ids": torch.ones(1, n, dtype=int), "loss": n / 2} for n in (1, 2)]
        >>> NestedBatch.cat(outputs, pad=0, constants="column").to_dict()
        {'ids': tensor([[1, 0], [1, 1]]), 'loss': [0.5, 1.0]}
        """
        pads = Pads(pad, **options) if pad is not None or options else None
        items = items_with_constants(cls, items)
        joined = stacking.cat(items, dim, key_mode, fill, cls._declared_kinds(), pads, constants)
        return as_class(cls, joined, "joined")

    def unbind(self, dim: int = 0) -> list[Self]:
        """Return one view for each position along `dim`. `stack` joins them again."""
        return split.unbind(self, dim)

    def split(self, size_or_sizes: int | Sequence[int], dim: int = 0) -> list[Self]:
        """Return views along `dim`, as `torch.split` does.

        `size_or_sizes` is the size of each view, or one size for all but a shorter last view.
        """
        return split.split(self, size_or_sizes, dim)

    def chunk(self, n: int, dim: int = 0) -> list[Self]:
        """Return at most `n` views along `dim`, as `torch.chunk` does. The last may be shorter."""
        return split.chunk(self, n, dim)

    def tensor_split(
        self, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
    ) -> list[Self]:
        """Return views along `dim`, as `torch.tensor_split` does.

        An int gives that many views, whose sizes differ by one at most. A sequence gives the
        indices to cut at.
        """
        return split.tensor_split(self, indices_or_sections, dim)

    # Collation

    @classmethod
    def collate(cls, samples: Iterable[object], **options: Unpack[CollateOptions]) -> Self:
        """Join samples for a model: pad if asked, else make a tensor, else keep a list.

        `pad` is a pad value, a `Pad`, or a mapping from keys to either. `pad_side` and `mask` set
        those options for all padded keys, and `pad_to_multiple_of` for the keys that `pad` names.
        `key_mode`, `fill`, `dtype` and `names` are as in `stack`.

        `include` and `exclude` choose keys by regular expressions on the dotted path. In the same
        way, `as_list` and `as_ragged` choose the entries that must be a list or a `Ragged`. With
        `ragged="error"`, unequal shapes raise instead of becoming a list.

        >>> NestedBatch.collate([{"ids": [1, 2]}, {"ids": [3]}], pad={"ids": 0})["ids"]
        tensor([[1, 2],
                [3, 0]])
        """
        samples = items_with_constants(cls, samples, options.get("names"))
        joined = collate.collate(samples, Options(**options), cls._declared_kinds())
        return as_class(cls, joined, "joined")

    @classmethod
    def collator(cls, **options: Unpack[CollateOptions]) -> Callable[[Iterable[object]], Self]:
        """Return a picklable `collate_fn` that calls `collate` with these options."""
        return partial(cls.collate, **Options.check(options))

    @classmethod
    def pad_stack(
        cls,
        batches: Iterable[Mapping[str, Any]],
        value: complex = 0,
        mask_key: str | None = "mask",
        *,
        constants: Constants = "same",
    ) -> Self:
        """Pad batches of unequal length, and stack them to size `(n, longest)`.

        `value` is the pad value for arrays. The result has a mask under `mask_key` that is false on
        padding; pass None for no mask. `constants` is as in `cat`.
        """
        items = items_with_constants(cls, batches)
        return as_class(cls, pad_stack.pad_stack(items, value, mask_key, constants), "joined")

    def unpad(self, mask_key: str = "mask") -> list[NestedBatch]:
        """Return the batches that `pad_stack` joined. `mask_key` names a boolean or 0/1 entry."""
        return [_as_nested_batch(batch) for batch in pad_stack.unpad(self, mask_key)]

    def to_ragged(self, *keys: Key, mask: Key | None = None) -> NestedBatch:
        """Return a batch in which list columns and jagged tensors have become `Ragged`.

        `keys` names the entries to convert, by default all that hold sequences of numbers. `mask`
        is the key of a boolean or 0/1 entry. With a mask, dense entries are converted too, and lose
        the elements where the mask is false.

        >>> ids = torch.tensor([[0, 7], [8, 9]])
        >>> NestedBatch(ids=ids, real=ids > 0).to_ragged("ids", mask="real")["ids"].tolist()
        [[7], [8, 9]]
        """
        return _as_nested_batch(to_ragged(self, keys, mask))

    def to_padded(self, pad: Padding = 0, **options: Unpack[PadOptions]) -> NestedBatch:
        """Return a batch with its ragged entries padded to dense arrays.

        That covers `Ragged`, and list columns and ndarrays of objects that hold numeric sequences.
        `pad`, `pad_side`, `pad_to_multiple_of` and `mask` are as in `collate`.
        """
        padded = None if options else pad_gathered(self, pad)
        return _as_nested_batch(to_padded(self, Pads(pad, **options)) if padded is None else padded)

    # Copying and mapping

    def clone(self) -> Self:
        """Return a copy that shares nothing mutable. The autograd graph is kept."""
        return clone_tree(self)

    def copy(self) -> Self:
        """Return a shallow copy, which has its own keys and nested batches but the same leaves."""
        return shallow_copy(self)

    def __copy__(self) -> Self:
        return shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return copying.deep_copy(self, memo)

    def with_rows(self, index: Index, values: Mapping[str, Any]) -> Self:
        """Return a batch with the rows at `index` set to `values`, and leave this one unchanged.

        `values` may leave keys out, and only the leaves that it names are copied. Ragged rows may
        change their length.
        """
        return copying.with_rows(self, index, values)

    def apply(
        self,
        fn: Callable[..., Any],
        *others: Mapping[str, Any],
        batch_size: BatchSize | None = None,
        with_path: bool = False,
        only: Only = None,
    ) -> Self:
        """Map `fn` over the tensors and numeric ndarrays, or over the values of type `only`.

        `fn` is called as `fn(value, *other_values)`, with the value that each of `others` has under
        the same key. With `with_path`, the path comes first. The results must fit the batch size,
        or the new `batch_size` if one is passed.

        >>> NestedBatch(x=torch.ones(2), name=["a", "b"]).apply(lambda x: x * 2).to_dict()
        {'x': tensor([2., 2.]), 'name': ['a', 'b']}
        """
        shape = None if batch_size is None else as_shape(batch_size)
        return apply.apply(self, fn, others, shape, with_path, only)

    def apply_(
        self,
        fn: Callable[..., Any],
        *others: Mapping[str, Any],
        with_path: bool = False,
        only: Only = None,
    ) -> Self:
        """Map `fn` as `apply` does, and write the results into the existing arrays.

        Nothing is written until all results are computed. They are cast as in a row write.
        `others`, `with_path` and `only` are as in `apply`.
        """
        apply.apply_in_place(self, fn, others, with_path, only)
        return self

    def to(
        self,
        *args: Device | torch.dtype | Tensor | bool | None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> Self:
        """Move to a `device`, or cast the floating leaves to `dtype`, as `Tensor.to` does.

        A device also turns numeric ndarrays into tensors. The data is ready on return, unless
        `non_blocking` is set. With `copy`, arrays that need no change are copied too.
        `memory_format` applies only to tensors with a number of dimensions that it supports.
        """
        return transfer.to(self, args, device, dtype, non_blocking, copy, memory_format)

    def cpu(self) -> Self:
        """Return `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        """Return `to("cuda")`, or move to the GPU `device`. `non_blocking` is as in `to`."""
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def detach(self) -> Self:
        """Return the same data, detached from the autograd graph."""
        return devices.detach(self)

    def contiguous(self) -> Self:
        """Return a batch with every array in C order. Arrays already in C order are not copied."""
        return devices.contiguous(self)

    def pin_memory(self) -> Self:
        """Return a batch with the tensors in page-locked memory.

        A packed batch is pinned one buffer at a time, rather than one leaf at a time.
        """
        return devices.pin_memory(self)

    def record_stream(self, stream: torch.Stream) -> None:
        """Call `Tensor.record_stream` on every tensor that `to` moves, except those on the host.

        Call it before `stream` uses a batch that was moved on another stream. The memory is then
        not reused until `stream` has finished with it.
        """
        streams.record_stream(self, stream)

    def share_memory_(self) -> Self:
        """Move the arrays to shared memory, where other processes see writes to them."""
        shared_memory.share_memory(self)
        return self

    def numpy(self) -> Self:
        """Return a batch with ndarrays in place of tensors, sharing memory where possible.

        Tensors are first detached and moved to the host.
        """
        viewed = switch_library(self, Tensor, Tensor.numpy)
        return convert(self, to_ndarray) if viewed is None else viewed

    def to_torch(self) -> Self:
        """Return a batch with tensors for the numeric ndarrays, sharing memory where possible."""
        viewed = switch_library(self, np.ndarray, view_as_tensor)
        return convert(self, to_tensor) if viewed is None else viewed

    def pack(self) -> Self:
        """Return a copy in which arrays of similar size share one buffer.

        Each buffer is then pinned or moved in a single transfer.
        """
        return devices.pack(self)

    # Buffers

    def append(self, sample: Mapping[str, Any]) -> None:
        """Add a row, in amortised constant time.

        An empty batch takes its keys, dtypes and shapes from the first `sample`.
        """
        if not growth.append_to_buffer(self, sample):
            extend.append(self, sample)

    def extend(self, batch: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
        """Add the rows of a batch, or of an iterable of samples."""
        extend.extend(self, batch)

    def resize_(self, n: int) -> Self:
        """Set the number of rows to `n`. New rows hold zeros in arrays, and None in lists."""
        growth.resize(self, n)
        return self

    def minibatches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        generator: sampling.Random = None,
        by: Key | None = None,
    ) -> Iterator[Self]:
        """Iterate once over the first dimension, `size` rows at a time.

        `by` is the key of an entry with a sequence in each row. With `by`, `size` limits the total
        length of those sequences instead, such as the number of tokens. `shuffle` draws a new order
        from `generator`. `drop_last` leaves out the last minibatch if it is not full. With `by`,
        that means it is smaller than all the others, and has room for another row.
        """
        return sampling.minibatches(self, size, shuffle, drop_last, generator, by)

    def sample_rows(
        self, n: int, *, replacement: bool = True, generator: sampling.Random = None
    ) -> Self:
        """Return `n` rows of the first dimension, drawn uniformly at random.

        With `replacement=False`, no row is drawn twice. `generator` is a torch or NumPy generator.
        """
        return sampling.sample_rows(self, n, replacement, generator)

    def balance_rows(self, n: int, *, by: Key, equal_rows: bool = False) -> list[Tensor]:
        """Return the row numbers of `n` parts whose total lengths in the entry `by` nearly match.

        With `equal_rows`, the parts' numbers of rows differ by one at most.

        >>> batch = NestedBatch(ids=Ragged([[1], [2, 2, 2], [3, 3]]))
        >>> batch.balance_rows(2, by="ids")
        [tensor([1]), tensor([0, 2])]
        """
        return balance.balance_rows(self, n, as_path(by), equal_rows)

    def split_episodes(self, done_key: Key) -> list[Self]:
        """Return one view per episode. An episode ends at a row whose `done_key` entry is true.

        Any rows after the last such row form a final, unfinished episode.
        """
        return sampling.split_episodes(self, as_path(done_key), find(self, as_path(done_key)))

    def take_windows(
        self, rows: Index, offsets: Offsets, *, ends: Ends = None, episode: Key | None = None
    ) -> NestedBatch:
        """Return a copy of `rows`, with some entries taken from earlier or later in their episode.

        `offsets` maps keys or paths to steps along the first dimension. An int takes the entry from
        that row. A sequence adds a dimension to the entry, and a boolean entry `<key>_mask`. If
        `offsets` is itself a sequence, it adds a batch dimension, and the mask is called "mask".

        An episode ends after a row in which any entry named in `ends` is true, or where the entry
        `episode` changes. An offset that leaves the episode or the data is clamped, and its mask is
        false. With several batch dimensions, `rows` is a tuple with an index array for each.

        >>> data = NestedBatch(obs=torch.arange(4), done=torch.tensor([False, True, False, False]))
        >>> stacks = data.take_windows([1, 2], {"obs": [-1, 0]}, ends="done")
        >>> stacks["obs"], stacks["obs_mask"]
        (tensor([[0, 1], [2, 2]]), tensor([[ True,  True], [False,  True]]))
        """
        return _as_nested_batch(take_windows(self, rows, offsets, ends, episode))

    # Shapes

    def reshape(self, *shape: BatchSize) -> Self:
        """Return the same rows with the batch size `shape`. One size may be -1."""
        return shapes.reshape(self, unpack_sizes(shape))

    def view(self, *shape: BatchSize) -> Self:
        """Reshape as `reshape` does, but raise if an array would have to be copied."""
        return shapes.reshape(self, unpack_sizes(shape), must_view=True)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge the batch dimensions from `start_dim` to `end_dim`, both included, into one."""
        return shapes.flatten(self, start_dim, end_dim)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """Split the batch dimension `dim` into several, of these `sizes`. One size may be -1."""
        return shapes.unflatten(self, dim, unpack_sizes(sizes))

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        """Drop the batch dimensions of size 1: all of them, or those in `dim`."""
        return shapes.squeeze(self, dim)

    def unsqueeze(self, dim: int) -> Self:
        """Add a batch dimension of size 1, at `dim`."""
        return shapes.unsqueeze(self, dim)

    def permute(self, *dims: int | Sequence[int]) -> Self:
        """Reorder the batch dimensions."""
        return shapes.permute(self, unpack_sizes(dims))

    def transpose(self, dim0: int, dim1: int) -> Self:
        """Swap two batch dimensions."""
        return shapes.transpose(self, dim0, dim1)

    def expand(self, *sizes: BatchSize) -> Self:
        """Stretch batch dimensions of size 1, or add some in front, without copying."""
        return shapes.expand(self, unpack_sizes(sizes))

    def repeat(self, *repeats: int | Sequence[int]) -> Self:
        """Tile the rows along each batch dimension."""
        return shapes.repeat(self, unpack_sizes(repeats))

    def repeat_interleave(
        self, repeats: int | Sequence[int] | Tensor, dim: int | None = None
    ) -> Self:
        """Repeat each row next to itself. `repeats` is one count for all, or one for each row.

        Without `dim`, the batch is flattened first.
        """
        return shapes.repeat_interleave(self, repeats, dim)

    def gather(self, dim: int, index: Tensor | Ndarray) -> Self:
        """Pick rows along `dim` by `index`, as `torch.gather` picks elements."""
        return shapes.gather(self, dim, index)

    # Arithmetic

    def __add__(self, other: NestedBatch | Operand) -> Self:
        """Add a number, a batch, or one value per row. `- * /` and in-place forms work alike."""
        return arithmetic.calculate(operator.add, self, other)

    def __sub__(self, other: NestedBatch | Operand) -> Self:
        return arithmetic.calculate(operator.sub, self, other)

    def __mul__(self, other: NestedBatch | Operand) -> Self:
        return arithmetic.calculate(operator.mul, self, other)

    def __truediv__(self, other: NestedBatch | Operand) -> Self:
        return arithmetic.calculate(operator.truediv, self, other)

    def __radd__(self, other: Operand) -> Self:  # type: ignore[misc]
        return arithmetic.calculate(operator.add, self, other, reflected=True)

    def __rsub__(self, other: Operand) -> Self:  # type: ignore[misc]
        return arithmetic.calculate(operator.sub, self, other, reflected=True)

    def __rmul__(self, other: Operand) -> Self:  # type: ignore[misc]
        return arithmetic.calculate(operator.mul, self, other, reflected=True)

    def __rtruediv__(self, other: Operand) -> Self:  # type: ignore[misc]
        return arithmetic.calculate(operator.truediv, self, other, reflected=True)

    def __iadd__(self, other: NestedBatch | Operand) -> Self:
        return arithmetic.calculate_in_place(operator.add, self, other)

    def __isub__(self, other: NestedBatch | Operand) -> Self:
        return arithmetic.calculate_in_place(operator.sub, self, other)

    def __imul__(self, other: NestedBatch | Operand) -> Self:
        return arithmetic.calculate_in_place(operator.mul, self, other)

    def __itruediv__(self, other: NestedBatch | Operand) -> Self:
        return arithmetic.calculate_in_place(operator.truediv, self, other)

    def __neg__(self) -> Self:
        """Negate the numeric arrays. A boolean or unsigned entry raises."""
        return arithmetic.negate(self)

    def __abs__(self) -> Self:
        """Return the absolute values of the numeric arrays."""
        return arithmetic.absolute(self)

    def lerp_(
        self, other: Mapping[str, Any], weight: float | Tensor | Ndarray | NestedBatch
    ) -> Self:
        """Move each array towards its counterpart in `other`, in place, as `Tensor.lerp_` does.

        The result is `self + weight * (other - self)`. `weight` is a number, one value per row, or
        a batch. An integer or boolean entry raises.

        >>> NestedBatch(x=torch.zeros(2)).lerp_({"x": torch.tensor([4.0, 8.0])}, 0.25)["x"]
        tensor([1., 2.])
        """
        arithmetic.lerp_in_place(self, other, weight)
        return self

    def where(self, condition: Tensor | Ndarray, other: Mapping[str, Any] | complex) -> Self:
        """Return this batch's rows where `condition` is true, and those of `other` elsewhere.

        `other` is a batch, a sample or a number.
        """
        return where(self, condition, other)

    def reduce(self, op: Reduction, dim: int | Sequence[int] | None = None) -> Self:
        """Reduce each entry over the batch dimensions in `dim`, by default all of them.

        `op` is "sum", "mean", "std", "min", "max", "any" or "all". Constants are kept.
        """
        return reductions.reduce(self, op, dim)

    # Files

    def save(self, path: FilePath) -> None:
        """Write one safetensors file. An existing file is replaced only once the write is done.

        The new file is on disk when this returns.
        """
        saving.save(self, path)

    @overload
    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        mmap: loading.Mmap = False,
        keys: None = None,
        device: Device | None = None,
    ) -> Self: ...
    @overload
    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        mmap: loading.Mmap = False,
        keys: Iterable[Key],
        device: Device | None = None,
    ) -> NestedBatch: ...
    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        mmap: loading.Mmap = False,
        keys: Iterable[Key] | None = None,
        device: Device | None = None,
    ) -> Any:
        """Open a saved batch or any safetensors file. With `keys`, read only those entries.

        With `mmap=True`, data is read as it is used, and writes do not reach the file. With
        `mmap="r+"`, they do. `device` moves the result, as `to` does.
        """
        loaded = loading.load(path, mmap, keys, device)
        batch = as_class(cls, loaded, "loaded") if keys is None else _as_nested_batch(loaded)
        return batch if device is None else batch.to(device)

    @classmethod
    def allocate(cls, path: FilePath, like: Mapping[str, Any], batch_size: BatchSize) -> Self:
        """Make a sparse file of zeroed rows, and open it with `mmap="r+"`.

        `like` is one sample, which gives the keys, dtypes and shapes. `batch_size` gives the rows.
        """
        sample = as_class(cls, with_batch_size(as_batch(like, NO_ROWS), NO_ROWS), "loaded")
        saving.save_zeros(sample, as_shape(batch_size), path)
        return cls.load(path, mmap="r+")

    def flush(self) -> None:
        """Wait until the writes to a batch opened with `mmap="r+"` are on disk."""
        loading.flush(self)

    @attributes.unless_key
    def state_dict(self) -> dict[str, Any]:
        """Return a detached copy as nested dicts, for `torch.distributed.checkpoint`.

        If the batch has a key called "state_dict", this attribute is that entry instead.
        """
        return checkpoints.state_dict(self)

    @attributes.unless_key
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a copy of the values in `state`, which must have the same keys.

        They are written in place if all sizes and dtypes match, and otherwise replace the entries.
        A key called "load_state_dict" hides this method.
        """
        checkpoints.load_state_dict(self, state)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...] | str:
        if (
            type(self).__getstate__ is not NestedBatch.__getstate__
            or type(self).__reduce__ is not object.__reduce__
        ):
            return super().__reduce_ex__(protocol)  # a subclass has customised its pickling
        return copyreg.__newobj__, (type(self),), pickling.get_state(self, int(protocol))  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return pickling.get_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.set_state(self, state)

    # torch.distributed

    @classmethod
    def broadcast(
        cls, batch: Mapping[str, Any] | None, src: int = 0, *, group: Group = None
    ) -> Self:
        """Return the batch of rank `src` on every rank. The other ranks may pass None.

        `group` is a process group, by default all ranks. `src` is a global rank, not one in
        `group`.
        """
        return as_class(cls, collectives.broadcast(batch, src, group), "loaded")

    @classmethod
    def scatter(
        cls,
        batch: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
        src: int = 0,
        *,
        group: Group = None,
    ) -> Self:
        """Split the rows of rank `src`'s batch among the ranks, and return this rank's share.

        Shares differ by one row at most. To choose them yourself, pass a list with one batch for
        each rank. The other ranks may pass None. `group` is a process group, by default all ranks.
        `src` is a global rank, not one in `group`.
        """
        return as_class(cls, collectives.scatter(batch, src, group), "loaded")

    def send(self, dst: int, *, group: Group = None) -> None:
        """Send this batch to rank `dst`, which calls `recv`.

        `group` is a process group, by default all ranks. `dst` is a global rank, not one in
        `group`.
        """
        collectives.send(self, dst, group)

    @classmethod
    def recv(cls, src: int, *, group: Group = None) -> Self:
        """Return the batch that rank `src` sends.

        `group` is a process group, by default all ranks. `src` is a global rank, not one in
        `group`.
        """
        return as_class(cls, collectives.recv(src, group), "loaded")

    def all_gather(self, *, group: Group = None) -> Self:
        """Return the rows of all ranks in `group`, in rank order. Samples are stacked."""
        return as_class(type(self), collectives.all_gather(self, group), "rebuilt")

    def all_reduce(self, op: collectives.ReduceOp = "sum", *, group: Group = None) -> Self:
        """Return a new batch that combines the batches of all ranks, element by element.

        `op` is "sum", "mean", "min" or "max". `group` is a process group, by default all ranks.
        """
        return as_class(type(self), collectives.all_reduce(self, op, group), "rebuilt")

    # torch and NumPy

    _tensors_for_sharding = property(fsdp.list_tensors)  # how DDP and FSDP find the tensors

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_torch_function(func, args, kwargs)

    __array_ufunc__ = None  # makes NumPy defer, so that ndarray + batch calls __radd__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a NestedBatch is not one array. Use batch.to_table().to_pandas() for a DataFrame, "
            "batch.numpy() for a batch of ndarrays, or batch.apply(fn) to call a NumPy function on "
            "each"
        )


def _as_nested_batch(node: Node) -> NestedBatch:
    """Narrow `node` to `NestedBatch` for type checkers. Lower modules cannot import the class."""
    assert isinstance(node, NestedBatch)
    return node


Node._untyped = NestedBatch  # lets lower modules build a batch without importing this one
