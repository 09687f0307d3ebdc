"""The public class, `NestedBatch`: its signatures, docstrings and argument handling.

Each method calls a function in a lower module, which does the work. The site's reference is built
from the docstrings here.
"""

from __future__ import annotations

import copyreg
import dataclasses
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from math import prod
from sys import getrefcount
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypedDict, TypeVar, cast, overload

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self, Unpack, dataclass_transform

from ._arrays.backend import Ndarray, is_array, is_bytewise, is_tensor, to_ndarray, to_tensor
from ._arrays.memory import to_contiguous
from ._arrays.reductions import Reduction
from ._inspect import compare, summary
from ._inspect.summary import Summary, summarize
from ._interop.from_table import TableReader
from ._interop.peers import to_tensordict
from ._interop.to_table import to_table
from ._interop.torch_support import call_torch_function, register_class
from ._join import collate, extend, stacking
from ._join.collate import CollateOptions
from ._join.joiner import Constants, KeyMode
from ._join.names import NameList
from ._join.options import Dtypes, Fills
from ._join.pad_options import Padding, PadOptions, Pads
from ._join.padding import pad_plainly, to_padded, to_ragged
from ._join.stacking import where
from ._kinds import containers
from ._kinds.ragged.array import Ragged
from ._ops import (
    apply,
    arithmetic,
    attributes,
    construct,
    devices,
    growth,
    keys,
    sampling,
    shapes,
    write,
)
from ._ops.apply import Only
from ._ops.keys import IN_CALL, IN_STATEMENT
from ._ops.rows import Rows
from ._ops.take import take
from ._ops.windows import Ends, Offsets, take_windows
from ._ops.write import At, write_rows
from ._storage import checkpoints, collectives, loading, pickling, saving
from ._storage.collectives import Group
from ._storage.saving import FilePath
from ._tree.coerce import (
    MAX_OBJECTS,
    as_batch,
    as_dim,
    as_path,
    as_shape,
    as_size,
    batch_dim,
    unpack_sizes,
    with_batch_size,
)
from ._tree.kind import KINDS, NO_KINDS, DeclaredKinds
from ._tree.node import NO_ROWS, Device, Node, Path, replace_contents
from ._tree.sharing import convert, share_with_module, switch_library
from ._tree.stored_kind import backing_arrays
from ._tree.values import arrays_in, is_mapping, same, unwrap
from ._tree.walk import MISSING, batch_arrays, clone_tree, find, leaves, lookup, shallow_copy
from ._typed.declare import declare
from ._typed.rules import as_class
from ._typed.schema import items_with_constants

T = TypeVar("T")
B = TypeVar("B", bound="NestedBatch")

Key = str | tuple[str, ...]
BatchSize = int | Sequence[int]
IndexPart = SupportsIndex | slice | EllipsisType | None | range | list[Any] | Ndarray | Tensor
Index = IndexPart | tuple[IndexPart, ...]
Operand = complex | Tensor | Ndarray | np.number[Any]


class _StackOptions(TypedDict, total=False):
    """The keywords of `stack`, for its overloads."""

    key_mode: KeyMode
    list_as_tuple: bool
    names: Sequence[str] | None
    fill: Fills
    dtype: Dtypes


class _CatOptions(PadOptions, total=False):
    """The keywords of `cat`, for its overloads."""

    key_mode: KeyMode
    fill: Fills
    pad: Padding
    constants: Constants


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

    A string index picks an entry, and any other index picks rows. A subclass with annotations is a
    typed batch, which is a keyword-only dataclass. `Spec` describes its fields.

    Arrays and lists are stored without a copy. What a value becomes:

    - A tensor, an ndarray, a `Ragged` or a jagged tensor has the batch size as its first
      dimensions.
    - A list or `UserList` is a list column: one object for each row, nested once for each batch
      dimension. In a sample it is the row's own object. Its cells may be arrays of any shapes,
      which `clone`, `to`, `apply`, `==` and `save` reach one by one.
    - A mapping is a nested batch, up to 100 deep. A `NestedBatch` may have more batch dimensions
      than its parent.
    - A tuple, namedtuple or dataclass instance is a structure. It keeps its type, and its members
      follow the rows. Assigning to a dataclass member sets that entry. The batch checks the new
      value when it is next used. A bad value raises once, and the old value is put back.
    - A string, a number, None, `Const(x)` or any other object is a constant. It stays one in rows
      and slices. A 0-d array of strings, dates or objects reads as its element.

    Beside rows, any other collection raises, whatever its length, since it could be meant as rows
    or as a constant. Examples are a `range`, a `deque`, a generator, a DataFrame, and a plain tuple
    of strings or numbers. Make it a list, register its type, or wrap it in `Const`. Sets and
    `torch.Size` are constants.

    A table column, such as a pandas `Series`, a `Categorical` or an Arrow array, holds rows by
    position. It is converted as in `from_table`, and reads back as an array or a list. Editing the
    table later changes nothing in the batch. In a sample, a column is an ordinary object.

    `type(batch)(dict(batch))` keeps the batch size and the constants. Where the values do not show
    those, the keys are of a subclass of `str` that remembers them. `to_dict` gives plain keys.

    A `torch.distributions` object follows the rows, with gradients, if its `batch_shape` starts
    with the batch size. It does not affect the inferred size. Each read builds it again from its
    parameters, without `validate_args`. A temperature, or a mixture's weights or components,
    follows the rows if it broadcasts along them. Wrap a prior that all rows share in `Const`, or it
    raises if it has a `batch_shape` of its own. A `TransformedDistribution`, or a subclass with its
    own constructor, needs `register_type`.
    Joining plain samples that each hold a distribution gives a list column.

    A `TensorDict`, lazy stack, tensorclass or tianshou `Batch` is converted at any depth, over the
    same arrays. Dimension names are dropped, and an `UnbatchedTensor` becomes a constant. Its batch
    size is kept, unless that is TensorDict's default `()` and it holds only tensors. Where a lazy
    stack's items differ in shape or keys, the entry is a list.

    These torch functions take a batch, and act on its batch dimensions: `stack`, `cat`, `unbind`,
    `split`, `chunk`, `tensor_split`, `gather`, `index_select`, `narrow`, `where`, `clone`,
    `detach`, `zeros_like`, `ones_like`, `empty_like`, `reshape`, `flatten`, `unflatten`, `squeeze`,
    `unsqueeze`, `permute`, `transpose`, `movedim`, `swapaxes`, `flip`, `roll`, `tile`,
    `broadcast_to`, `repeat_interleave`, `allclose` and `equal`. Some are not methods, because a
    method would hide a key of the same name from `batch.key`.

    A pickle holds only the rows in view, and any Python object. With protocol 5, its arrays can
    travel as out-of-band buffers, which the receiver copies once. `torch.load(weights_only=True)`
    opens a batch once tdict is imported and any typed class is defined. Other classes in the batch
    need `torch.serialization.add_safe_globals`.

    Args:
        data: A mapping, or an iterable of `(key, value)` pairs. A key may be a path.
        batch_size: The leading dimensions of every entry. The default is `(n,)` if all arrays and
            lists have `n` rows, and otherwise `()`. A number or a 0-d array makes it `()`, so pass
            this or wrap the number in `Const`. Strings, None and empty mappings do not affect it.
        device: Where to move the arrays, as `to` does.
        entries: More entries, by keyword.

    Raises:
        ValueError: An entry does not fit the `batch_size` that was passed.
        TypeError: A key is neither a string nor a tuple of strings, or a collection cannot follow
            the rows.

    Examples:
        >>> batch = NestedBatch(obs={"pos": torch.zeros(3, 2)}, name=["a", "b", "c"])
        >>> batch[1:]["name"]
        ['b', 'c']
        >>> batch[0]["obs", "pos"]
        tensor([0., 0.])
    """

    # Construction

    def __init__(
        self,
        data: Mapping[Any, object] | Iterable[tuple[Key, object]] | None = None,
        /,
        batch_size: BatchSize | None = None,
        *,
        device: Device | None = None,
        **entries: object,
    ) -> None:
        construct.construct(self, data, batch_size, entries, "built" if data is None else "rebuilt")
        if device is not None:
            replace_contents(self, self.to(device))

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        declare(cls)
        attributes.leave_ordering_to(cls)
        register_class(cls)

    @classmethod
    def from_dict(cls, data: Mapping[Any, object], batch_size: BatchSize | None = None) -> Self:
        """Build a batch from nested mappings, in which any string may be a key.

        A typed class checks the entries, converts nested mappings to the classes that its fields
        declare, and runs `__post_init__`.

        Args:
            data: The entries. Keys such as "device" and "batch_size" are ordinary keys here.
            batch_size: As in the constructor.

        Returns:
            A batch of this class, which holds the same arrays and lists.

        Raises:
            ValueError: An entry does not fit `batch_size`, or its field's `Spec`.
            TypeError: A field of a typed class is missing, unknown, or of the wrong type.

        Examples:
            >>> NestedBatch.from_dict({"device": ["phone", "laptop"]})[0]["device"]
            'phone'
        """
        batch = object.__new__(cls)
        construct.construct(batch, data, batch_size, {}, "built")
        return batch

    def to_dict(self) -> dict[str, Any]:
        """Return nested dicts that hold the same leaves, without copying them.

        Returns:
            A new dict. A constant is wrapped in `Const` if the constructor would read it as rows.

        Examples:
            >>> batch = NestedBatch(obs={"x": torch.ones(2)}, task="qa", classes=Const(["a", "b"]))
            >>> batch.to_dict()
            {'obs': {'x': tensor([1., 1.])}, 'task': 'qa', 'classes': Const(['a', 'b'])}
        """
        return keys.to_dict(self)

    @classmethod
    def zeros(cls, batch_size: BatchSize, *, device: Device | None = None, **sizes: int) -> Self:
        """Allocate a typed batch of zeros from its fields' specs.

        A field that defaults to None stays None. A `Const` field needs a default.

        Args:
            batch_size: The batch size of the result.
            device: Where to put the tensors.
            sizes: The size of each dimension that the specs name.

        Returns:
            A new batch of this class.

        Raises:
            TypeError: The class has no fields.
            ValueError: A field's spec and `sizes` do not give its whole shape.

        Examples:
            >>> class Text(NestedBatch):
            ...     ids: Annotated[Tensor, Spec("length", dtype=int)]
            >>> Text.zeros(2, length=3).ids
            tensor([[0, 0, 0], [0, 0, 0]])
        """
        schema = cls._schema
        if schema is None:
            raise TypeError(f"{cls.__name__} has no fields to allocate. Use sample.new_zeros(size)")
        return cast(Self, schema.zeros(as_shape(batch_size), device, sizes))

    def new_zeros(self, batch_size: BatchSize) -> Self:
        """Return a batch of blank rows, with the keys, row shapes and dtypes of this one.

        Arrays hold zeros, list columns hold None, and ragged rows are empty. A sample's numbers fix
        their dtypes, so write `0.0` for a reward.

        Args:
            batch_size: The batch size of the result.

        Returns:
            A new batch of the same class, on the same devices.

        Examples:
            >>> step = NestedBatch(reward=0.0, note="", batch_size=())
            >>> step.new_zeros(3).to_dict()
            {'reward': tensor([0., 0., 0.]), 'note': [None, None, None]}
        """
        return growth.new_zeros(self, as_shape(batch_size))

    @classmethod
    def from_module(cls, module: torch.nn.Module) -> Self:
        """Return a module's parameters and buffers, without copying them.

        An operation in place on the result updates the module. `lerp_` shows a moving average.

        Args:
            module: Any `torch.nn.Module`.

        Returns:
            A batch of size `()`. Its keys are the dotted names that `torch.func.functional_call`
            takes.

        Examples:
            >>> list(NestedBatch.from_module(torch.nn.Sequential(torch.nn.Linear(2, 1))))
            ['0.weight', '0.bias']
        """
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        return share_with_module(cls.from_dict(tensors, ()))

    @classmethod
    def from_rollout(
        cls, data: Mapping[str, object], length: int | None = None, *, next_key: str | None = "next"
    ) -> Self:
        """Return a view that pairs each step of a rollout with the next step.

        An entry with one row too many becomes two views: its first rows under its own key, and its
        last rows under `next_key`. Any slice, mask or shuffle then keeps a step with its successor.

        The two views overlap, so a write to one shows in the other. In-place arithmetic with a
        number updates each element once. A write that would give an element two values raises, such
        as a shuffle in place. `clone()` the batch first.

        This method knows nothing about episodes. In an episode's last row, the next observation may
        belong to the next episode. That is harmless after termination, but wrong after a time
        limit. With time limits, store `next_obs` in each step.

        Args:
            data: Entries that each have `length` or `length + 1` rows.
            length: The number of steps. The default is the fewest rows that any entry has.
            next_key: Where the next steps go. With None, a longer entry only loses its last row.

        Returns:
            A batch of size `(length,)`.

        Raises:
            ValueError: An entry has another number of rows, or `data` already has `next_key`.

        Examples:
            >>> steps = NestedBatch.from_rollout({"obs": torch.arange(3), "reward": torch.ones(2)})
            >>> steps["obs"], steps["next", "obs"]
            (tensor([0, 1]), tensor([1, 2]))
        """
        return as_class(cls, construct.from_rollout(data, length, next_key), "built")

    @classmethod
    def from_table(cls, table: object, *, fill: Fills = None, as_ragged: NameList = None) -> Self:
        """Build a batch with one entry for each column of a table.

        This needs the `tables` extra. What a column becomes:

        - Numbers, booleans and timestamps with no time zone become an ndarray. A missing float is
          NaN.
        - Strings and categories become a list.
        - Lists of numbers become a `Ragged` of ndarrays.
        - Fixed-size lists and tensors become an ndarray with more dimensions.
        - Structs, and pandas columns under several headings, become a nested batch.
        - JSON, such as a `Json` feature of `datasets`, becomes a list of its values.
        - Maps become a list, in which each cell is a list of `(key, value)` tuples.
        - A pandas column of objects follows these rules if no cell would change, and is otherwise a
          list of the same cells.
        - Any other column with nulls or of another type, such as dates, becomes a list.

        A column of one chunk with no nulls is not copied, and is then read-only. A write through
        the batch copies it first, and so does `to_torch`. Editing the table later changes nothing
        in the batch, because all that could be edited in place is copied. The exception is an
        object in a pandas cell that is not a list, dict or ndarray.

        A named pandas index becomes a column, and an unnamed one is dropped. If a column has the
        index's name, the index becomes `__index_level_0__`, unless it only repeats that column or
        counts from 0. A name that is not a string becomes one.

        The library that read the file decides the types. By default pandas reads integers with
        nulls as floats, which loses those above 2^53. Pass it `dtype_backend="pyarrow"`.

        Args:
            table: A pandas or polars frame, an Arrow table or record batch, a structured ndarray,
                or a `datasets.Dataset`. A `Dataset` gives what it stores, in its current order: no
                transform runs, and images and audio are not decoded.
            fill: The value that replaces a column's nulls, by name or path. In a column of lists of
                numbers, any number gives an empty row. Give all parts of a corpus the same `fill`,
                or a column may be an array in some and a list in others.
            as_ragged: The string columns to make a `Ragged`, which is much faster than a list. They
                are named as in `collate`.

        Returns:
            A batch with the table's rows. A typed class converts each column to what its field
            declares.

        Raises:
            TypeError: `table` is not a table, or a fill value does not suit its column.
            ValueError: A name is repeated, or Python cannot hold a time, such as a time of day with
                nanoseconds. Cast that column first.

        Examples:
            >>> import pyarrow as pa
            >>> table = pa.table({"age": [31, None], "name": ["a", "b"], "ids": [[1, 2], [3]]})
            >>> NestedBatch.from_table(table, fill={"age": -1})
            NestedBatch(batch_size=[2])
              age: i64[2] numpy
              name: list[2]
              ids: Ragged(i64[2, *] numpy)
        """
        reader = TableReader(fill, as_ragged, cls._declared_kinds())
        return as_class(cls, reader.read(table), "joined")

    def to_table(self) -> Any:
        """Return a copy as a `pyarrow.Table`.

        Constants are repeated for each row. Nested batches, namedtuples and dataclasses become
        structs, and `bfloat16` becomes `float32`. A list column gets its type from all of its
        cells:

        - Integers get `int64` or `uint64`. Beside floats they get `float64`, if that is exact.
        - Datetimes and timedeltas get microseconds, or nanoseconds if they need them. Times with a
          zone take the first cell's zone.
        - Lists, tuples, sets and arrays get a list type. Lists of `(key, value)` tuples get a map,
          if they were read from a map or the keys and values differ in class.
        - Dicts that all have the same string keys get a struct.
        - None, `NaT` and `pd.NA` are null.
        - Any other column, such as dicts whose keys differ or `[1, "a"]`, gets Arrow's JSON type.

        After `from_table`, this gives the same values, except that a missing float comes back as
        NaN. The types may differ, and categories come back as plain values. To keep a schema,
        `cast` the table. Cells from maps are a subclass of `list`, which `save` stores as a list.

        Returns:
            A table with one column for each top-level key.

        Raises:
            ValueError: The batch does not have exactly one batch dimension.
            TypeError: Neither an Arrow type nor JSON holds a column exactly, as with dates beside
                strings, or a pandas `Interval`. Convert that column first.

        Examples:
            >>> NestedBatch(x=torch.arange(2), task="qa").to_table().to_pydict()
            {'x': [0, 1], 'task': ['qa', 'qa']}
        """
        return to_table(self)

    def to_tensordict(self) -> Any:
        """Return a `TensorDict` that shares the tensors.

        Numeric ndarrays become tensors, a `Ragged` becomes a jagged tensor, and tuples and
        dataclasses become nested TensorDicts. `NestedBatch(td)` converts back. For tianshou, write
        `Batch(batch.to_dict())`.

        Returns:
            A `TensorDict` of the same batch size.

        Raises:
            ImportError: The `tensordict` extra is not installed.

        Examples:
            >>> batch = NestedBatch(x=torch.zeros(2), name=["a", "b"])
            >>> NestedBatch(batch.to_tensordict()) == batch
            True
        """
        return to_tensordict(self)

    @staticmethod
    def register_type(
        cls: type[T],
        flatten: Callable[[T], Mapping[str, object]],
        unflatten: Callable[[dict[str, Any]], T],
    ) -> None:
        """Make a class a structure, whose members follow the batch's rows.

        `to`, `clone` and `save` then also reach inside instances in a list column. Register each
        subclass too. Register on import, so that worker processes know the class, and before you
        load a file that holds an instance.

        Each read builds a new instance, so set a member by its path, as in
        `batch["boxes", "corners"] = value`. A member that is a number needs `Const`, or an explicit
        batch size.

        Args:
            cls: The class.
            flatten: Returns an instance's members by name.
            unflatten: Builds an instance from such a dict. It must also take the members of one
                row.

        Examples:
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
            """The leading dimensions that all entries share.

            Examples:
                >>> NestedBatch(x=torch.zeros(4, 3)).batch_size
                torch.Size([4])
            """
            return self._shape

        @property
        def device(self) -> torch.device | None:
            """The device of all the tensors, or None if they differ or there are none.

            Examples:
                >>> NestedBatch(x=torch.zeros(4), name=list("abcd")).device
                device(type='cpu')
            """
            found = (backing_arrays(leaf) or arrays_in(leaf) for _, leaf in leaves(self))
            places = {array.device for arrays in found for array in arrays if is_tensor(array)}
            return places.pop() if len(places) == 1 else None

    @property
    def shape(self) -> Size:
        """The same as `batch_size`.

        Examples:
            >>> NestedBatch(x=torch.zeros(4, 3)).shape
            torch.Size([4])
        """
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of batch dimensions.

        Examples:
            >>> NestedBatch(x=torch.zeros(4, 3, 2), batch_size=(4, 3)).ndim
            2
        """
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        """The total size in bytes of the elements of all arrays, ragged ones included.

        Examples:
            >>> NestedBatch(x=torch.zeros(2, 3), name=["a", "b"]).nbytes
            24
        """
        return sum(prod(array.shape) * array.itemsize for array in batch_arrays(self, is_array))

    def numel(self) -> int:
        """Return the number of rows, over all batch dimensions.

        Returns:
            The product of the batch size, which is 1 for a sample.

        Examples:
            >>> NestedBatch(x=torch.zeros(4, 3, 2), batch_size=(4, 3)).numel()
            12
        """
        return prod(self._shape)

    def with_batch_size(self, size: BatchSize) -> Self:
        """Return a view in which more or fewer leading dimensions are batch dimensions.

        The leaves keep their shapes. To rearrange the rows, use `reshape`.

        Args:
            size: The new batch size.

        Returns:
            A view of the same class.

        Raises:
            ValueError: An entry's shape does not start with `size`.

        Examples:
            >>> NestedBatch(x=torch.zeros(4, 3)).with_batch_size((4, 3))[0].batch_size
            torch.Size([3])
        """
        return with_batch_size(self, as_shape(size))

    # Keys and rows

    @overload
    def __getitem__(self, key: Key) -> Any: ...
    @overload
    def __getitem__(self, key: Index) -> Self: ...
    def __getitem__(self, key: Any) -> Any:
        """Return the entry at a key or path, or the rows at an index.

        A path also reaches into structures, where a plain tuple's members are "0", "1" and so on.

        An index never reaches past the batch dimensions. It differs from torch's in four ways.
        Negative steps work, as a copy. A `uint8` index is refused, since torch reads it as a mask
        and NumPy as row numbers. A nested list is one index array, never a tuple. And a bare `bool`
        is refused, since `batch["name"] != "a"` gives one for the whole list.

        Rows of a sparse tensor are always copied, so a slice of such a batch is a copy. An
        index on a GPU is not checked, as that would wait for the device. A bad row fails there, as
        in torch.

        Args:
            key: A string, a tuple of strings, or an index. An index is an int, a slice, None,
                `...`, a range, a list, an array, a table column, a mask, or a tuple of those.

        Returns:
            The entry, or a batch of the same class. Ints and slices give views, and the rest copy.

        Raises:
            KeyError: There is no such entry.
            IndexError: A row is out of range, or the batch size is `()`.

        Examples:
            >>> batch = NestedBatch(obs={"x": torch.arange(3)}, name=["a", "b", "c"])
            >>> batch[batch["obs", "x"] > 0]["name"]
            ['b', 'c']
        """
        cls = type(key)
        if cls is str:
            try:
                value = self._data[key]
            except KeyError:
                pass
            else:
                return value if type(value) is Tensor else unwrap(value)
        elif cls is int or cls is slice or not keys.is_key(key):
            return take(self, key)
        return unwrap(find(self, as_path(key)))

    def __setitem__(self, key: Key | Index, value: object) -> None:
        """Set an entry, or write rows in place.

        Setting a path makes the nested batches on the way. A row write checks everything first, so
        a refused write changes nothing. It keeps the autograd graph.

        - One sample may fill many rows. If an index names a row twice, the last value wins.
        - If the value's arrays are shaped as one sample, each chosen row gets the whole of a list.
          Otherwise a list holds one cell for each row. `Const(x)` always puts `x` in every row.
        - A write raises if some entries have a value for each row and another has a single one.
          Wrap that one in `Const` if you mean it. A single number is fine for a slice, a mask or an
          index array.
        - A list column stores the objects of a mapping as they are. From another batch, it copies
          the arrays inside them.
        - As with tensors, `b[0], b[1] = b[1], b[0]` loses a row. Write `b[[0, 1]] = b[[1, 0]]`.

        Args:
            key: A key, a path or an index, as in `batch[key]`.
            value: For a key, any entry that fits the batch size. For an index, a batch or a mapping
                with all the keys. It may leave out constants.

        Raises:
            KeyError: A row write lacks a key, or has an unknown one.
            TypeError: A float goes into an integer entry. Or a key is set on a temporary, as in
                `batch[0]["x"] = 1`, where it would be lost. Use `at`.
            ValueError: A shape, a ragged row's length or a constant differs, or a value does not
                fit its dtype. Or the entry cannot be written: it is read-only, expanded or
                protected by autograd, or two of its rows are one list, as in `[[None] * n] * m`.

        Examples:
            >>> batch = NestedBatch(x=torch.zeros(3), name=["a", "b", "c"])
            >>> batch[:2] = {"x": 9.0, "name": "z"}
            >>> batch["info", "step"] = torch.arange(3)
            >>> batch.to_dict()
            {'x': tensor([9., 9., 0.]), 'name': ['z', 'z', 'c'],
             'info': {'step': tensor([0, 1, 2])}}
        """
        if type(key) is str:
            path: Path = (key,)
        elif type(key) is not int and keys.is_key(key):
            path = as_path(key)
        else:
            return write_rows(self, key, value)
        if not (self._is_kept or is_dynamo_compiling()) and getrefcount(self) <= IN_STATEMENT:
            keys.refuse_if_lost(self, path, value)
        keys.assign(self, path, value)

    def __delitem__(self, key: Key) -> None:
        if not is_dynamo_compiling() and getrefcount(self) <= IN_STATEMENT:
            keys.refuse_if_lost(self, as_path(key))
        keys.remove(self, as_path(key))

    def __iter__(self) -> Iterator[str]:
        return iter(keys.keys_of(self))

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._data)

    def __len__(self) -> int:
        """Return the number of top-level keys.

        Returns:
            The number of keys, as for a dict. To count rows, use `len(batch.rows)`.

        Examples:
            >>> batch = NestedBatch(x=torch.zeros(5))
            >>> len(batch), len(batch.rows)
            (1, 5)
        """
        return len(self._data)

    def __contains__(self, key: object) -> bool:
        if type(key) is str:
            return key in self._data
        parts = key if isinstance(key, tuple) else (key,)
        is_path = bool(parts) and all(isinstance(part, str) for part in parts)
        return is_path and lookup(self, as_path(key)) is not MISSING

    def get(self, key: Key, default: object = None) -> Any:
        """Return the entry at a key or path, or a default.

        Args:
            key: A key or a path.
            default: What to return if there is no such entry.

        Returns:
            The entry or `default`.

        Examples:
            >>> NestedBatch(x=torch.ones(2)).get(("info", "lives"), 3)
            3
        """
        return unwrap(find(self, as_path(key))) if key in self else default

    def pop(self, key: Key, default: object = MISSING) -> Any:
        """Remove the entry at a key or path, and return it.

        A field of a typed batch can be removed only if it has a default, which its attribute then
        gives. The Hugging Face Trainer may pop "labels", so give that field the default None.

        Args:
            key: A key or a path.
            default: What to return if there is no such entry.

        Returns:
            The entry or `default`.

        Raises:
            KeyError: There is no such entry, and no `default` was passed.
            TypeError: The entry is a field with no default.

        Examples:
            >>> batch = NestedBatch(x=torch.ones(2), label=torch.tensor([0, 1]))
            >>> batch.pop("label"), list(batch)
            (tensor([0, 1]), ['x'])
        """
        if default is not MISSING and key not in self:
            return default
        return keys.remove(self, as_path(key))

    def popitem(self) -> tuple[str, Any]:
        """Remove the last entry, and return it with its key.

        Returns:
            The key and the entry.

        Raises:
            KeyError: The batch has no keys.

        Examples:
            >>> NestedBatch(x=torch.ones(2), name=["a", "b"]).popitem()
            ('name', ['a', 'b'])
        """
        if not self._data:
            raise KeyError("popitem(): the batch has no keys")
        key = next(reversed(self._data))
        return key, keys.remove(self, (key,))

    def setdefault(self, key: Key, default: object = None) -> Any:
        """Return the entry at a key or path, and set it first if it is missing.

        Args:
            key: A key or a path.
            default: The value for a missing entry.

        Returns:
            The entry.

        Raises:
            ValueError: `default` is needed, and does not fit the batch size.

        Examples:
            >>> NestedBatch(x=torch.zeros(2)).setdefault("weight", torch.ones(2))
            tensor([1., 1.])
        """
        if key not in self:
            keys.assign(self, as_path(key), default)
        return self[key]

    def update(self, other: object = (), /, **entries: object) -> None:
        """Set several entries, and merge nested batches.

        If any entry is refused, none is set. `batch |= other` does the same.

        Args:
            other: A mapping, or an iterable of `(key, value)` pairs.
            entries: More entries, by keyword.

        Raises:
            ValueError: An entry does not fit the batch size.
            TypeError: A keyword is one of TensorDict's options, such as `inplace`. Or the batch is
                a temporary, as in `batch[0].update(...)`.

        Examples:
            >>> batch = NestedBatch(obs={"pos": torch.zeros(2)})
            >>> batch.update(obs={"vel": torch.ones(2)})
            >>> list(batch["obs"])
            ['pos', 'vel']
        """
        if not (self._is_kept or is_dynamo_compiling()) and getrefcount(self) <= IN_CALL:
            keys.refuse_if_lost(self)
        attributes.refuse_options(self, entries, attributes.UPDATE_OPTIONS)
        sources = (construct.as_entries(other, explains=False), construct.as_entries(entries))
        keys.update(self, *filter(None, sources))

    def __or__(self, other: Mapping[Any, object]) -> NestedBatch:
        """Return a view with more entries, which are set as in `update`.

        Args:
            other: A mapping.

        Returns:
            A view. A typed batch keeps its class, unless `other` has keys that are not its fields.

        Raises:
            ValueError: An entry does not fit the batch size.

        Examples:
            >>> (NestedBatch(x=torch.ones(2)) | {"name": ["a", "b"]}).to_dict()
            {'x': tensor([1., 1.]), 'name': ['a', 'b']}
        """
        if not is_mapping(other):
            return NotImplemented
        return _as_nested_batch(keys.merged(self, other))

    def __ror__(self, other: Mapping[Any, object]) -> NestedBatch:
        if not is_mapping(other):
            return NotImplemented
        return _as_nested_batch(keys.merged(self, other, reflected=True))

    def __ior__(self, other: Mapping[Any, object]) -> Self:
        self.update(other)
        return self

    if not TYPE_CHECKING:  # type checkers would otherwise accept any misspelled field

        def __getattr__(self, name: str) -> Any:
            return attributes.get_attribute(self, name)

        def __setattr__(self, name: str, value: object) -> None:
            if not (self._is_kept or is_dynamo_compiling()) and getrefcount(self) <= IN_STATEMENT:
                keys.refuse_if_lost(self, (name,), value)
            attributes.set_attribute(self, name, value)

        def __delattr__(self, name: str) -> None:
            if not is_dynamo_compiling() and getrefcount(self) <= IN_STATEMENT:
                keys.refuse_if_lost(self, (name,))
            try:
                keys.remove(self, (name,))
            except KeyError as error:
                raise AttributeError(*error.args) from None

        # These only say what to write instead, so type checkers must go on rejecting them too.
        keys = attributes.without_options(Mapping.keys)
        values = attributes.without_options(Mapping.values)
        items = attributes.without_options(Mapping.items)
        __lt__, __le__, __gt__, __ge__ = map(attributes.refused_operator, ("<", "<=", ">", ">="))
        __pow__, __floordiv__, __mod__ = map(attributes.refused_operator, ("**", "//", "%"))
        __invert__ = attributes.refused_operator("~")

    def __dir__(self) -> list[str]:
        unset = {
            n for n in ("__dataclass_fields__", "_entries_from_buffer") if not hasattr(self, n)
        }
        return sorted({*super().__dir__(), *filter(str.isidentifier, self._data)} - unset)

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        """Iterate over the entries at every depth, inside nested batches and structures too.

        Yields:
            The path and the value of each leaf.

        Examples:
            >>> list(NestedBatch(obs={"pos": torch.zeros(1)}, name=["a"]).leaves())
            [(('obs', 'pos'), tensor([0.])), (('name',), ['a'])]
        """
        return ((path, unwrap(value)) for path, value in leaves(self))

    def select(self, *paths: Key, strict: bool = True) -> NestedBatch:
        """Return a view with only some entries.

        Args:
            paths: The keys and paths to keep.
            strict: Whether a missing entry raises. Otherwise it is skipped.

        Returns:
            A plain `NestedBatch`.

        Raises:
            KeyError: An entry is missing, and `strict` is true.

        Examples:
            >>> batch = NestedBatch(obs={"pos": torch.zeros(1), "vel": torch.ones(1)}, name=["a"])
            >>> batch.select(("obs", "vel"), "name").to_dict()
            {'obs': {'vel': tensor([1.])}, 'name': ['a']}
        """
        return _as_nested_batch(keys.select(self, paths, strict))

    def exclude(self, *paths: Key, strict: bool = True) -> NestedBatch:
        """Return a view without some entries.

        Args:
            paths: The keys and paths to leave out.
            strict: Whether a missing entry raises. Otherwise it is skipped.

        Returns:
            A plain `NestedBatch`.

        Raises:
            KeyError: An entry is missing, and `strict` is true.

        Examples:
            >>> list(NestedBatch(x=torch.ones(1), name=["a"]).exclude("name"))
            ['x']
        """
        return _as_nested_batch(keys.exclude(self, paths, strict))

    def rename(self, mapping: Mapping[Any, Key]) -> NestedBatch:
        """Return a view with some entries under other keys.

        All entries move at once, so two keys can be swapped.

        Args:
            mapping: The new key or path for each old one.

        Returns:
            A plain `NestedBatch`.

        Raises:
            KeyError: An old key is missing.
            ValueError: Two entries would have the same key.

        Examples:
            >>> NestedBatch(ids=torch.ones(1)).rename({"ids": ("text", "input_ids")}).to_dict()
            {'text': {'input_ids': tensor([1.])}}
        """
        return _as_nested_batch(keys.rename(self, mapping))

    def flatten_keys(self, sep: str = ".") -> NestedBatch:
        """Return a view with the entries of nested batches at the top, under joined keys.

        An empty nested batch stays as it is.

        Args:
            sep: The text between the parts of a path.

        Returns:
            A plain `NestedBatch`.

        Raises:
            ValueError: Two entries would have the same key.

        Examples:
            >>> list(NestedBatch(obs={"pos": torch.zeros(2)}).flatten_keys())
            ['obs.pos']
        """
        return _as_nested_batch(keys.flatten_keys(self, sep))

    def unflatten_keys(self, sep: str = ".") -> NestedBatch:
        """Return a view in which each key is split into a path of nested batches.

        Args:
            sep: The text to split at.

        Returns:
            A plain `NestedBatch`.

        Raises:
            ValueError: One key is the start of another's path, such as "obs" beside "obs.pos".

        Examples:
            >>> NestedBatch({"obs.pos": torch.zeros(2)}).unflatten_keys().to_dict()
            {'obs': {'pos': tensor([0., 0.])}}
        """
        return _as_nested_batch(keys.unflatten_keys(self, sep))

    @property
    def rows(self) -> Rows[Self]:
        """The rows of the first dimension, as a `Sequence` that is also a torch `Dataset`.

        In a `DataLoader`, also behind `random_split`, each minibatch is gathered with one call for
        each entry. That holds with the default `collate_fn` and with `collator`. Any other
        `collate_fn` gets a list of samples, so Hugging Face's collators work.

        Never give the loader the batch itself, whose `len` counts keys. Iterating over
        `DataLoader(batch)` raises. tdict cannot detect `DataLoader(batch, batch_size=None)`, which
        yields only as many rows as the batch has keys.

        Under spawn, each worker gets its own copy of the batch, unless the batch is mapped or in
        shared memory.

        Examples:
            >>> batch = NestedBatch(x=torch.arange(3), name=["a", "b", "c"])
            >>> len(batch.rows), [row["name"] for row in batch.rows]
            (3, ['a', 'b', 'c'])
        """
        return Rows(self)

    @property
    def at(self) -> At:
        """A proxy whose `at[index][key]` reads or writes one entry of some rows, in place.

        It touches only the entry that you name, so its cost does not depend on the number of
        entries. `at[index].update(...)` writes several. Writes are checked as in
        `batch[index] = value`. A copy that borrows arrays gets its own at any use of `at`.

        Examples:
            >>> batch = NestedBatch(reward=torch.ones(3), name=["a", "b", "c"])
            >>> batch.at[1:].reward = 0.0
            >>> batch.at[0].update(reward=5.0, name="z")
            >>> batch.to_dict()
            {'reward': tensor([5., 0., 0.]), 'name': ['z', 'b', 'c']}
        """
        return At(self)

    def __getitems__(self, indices: object) -> NoReturn:
        """Raise TypeError. A DataLoader calls this if it is given a batch as its dataset."""
        raise TypeError(
            "a DataLoader would count this batch's keys as its rows. Use DataLoader(batch.rows)"
        )

    def __eq__(self, other: object) -> bool:
        """Return whether the keys, batch size, dtypes and values all match.

        NaN equals NaN here, but not in `torch.equal`. A tensor never equals an ndarray. The order
        of the keys, the class and the devices do not count.

        Args:
            other: A batch or a mapping.

        Returns:
            One `bool`.

        Examples:
            >>> batch = NestedBatch(x=torch.ones(2), name=["a", "b"])
            >>> batch == {"name": ["a", "b"], "x": torch.ones(2)}
            True
        """
        if not isinstance(other, Mapping):
            return NotImplemented
        try:
            batch = as_batch(other, self._shape)
        except (TypeError, ValueError):
            return False
        return same(self, batch)

    def __repr__(self) -> str:
        return summary.as_text(self)

    def summarize(self, rows: int = 3, *, read_all: bool = False) -> Summary:
        """Return a report on the values, which prints as a table and renders in a notebook.

        For each entry it shows the type, shape, device and bytes, the counts of NaN and infinity,
        and:

        - The minimum, mean and maximum of the finite numbers. For a list column they cover all
          numbers and arrays in its cells. For complex numbers they are of the absolute values.
        - The shortest and the longest ragged row, string or list. `Ragged` text counts bytes.

        Notes below the table name the entries with a NaN, an infinity or a None, and the first such
        row of an array. A tensor whose values cannot be read, such as a `DTensor`, has no
        statistics.

        Arrays are read in blocks, so a summary needs a few megabytes whatever their size.

        Args:
            rows: How many of the first rows to show.
            read_all: Whether to read every row of a mapped file. Otherwise about 130 MB are read,
                as evenly spaced runs of rows, and an entry that was only sampled is marked `*`.

        Returns:
            The report. In a script, `print` it.

        Examples:
            >>> print(NestedBatch(reward=torch.tensor([0.5, float("nan"), 1.5])).summarize())
            NestedBatch(batch_size=[3]): 1 entry, 12 B
            ...
            'reward' (first in row 1): has NaN or infinity
        """
        return summarize(self, rows, read_all)

    def allclose(
        self,
        other: Mapping[str, object],
        *,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> bool:
        """Return whether `other` holds the same data, with a tolerance for floating numbers.

        A floating or complex `a` is close to `other`'s `b` if `abs(a - b) <= atol + rtol * abs(b)`,
        also inside lists, constants and distributions. Nothing is broadcast or cast. So the keys,
        batch sizes, shapes, lengths, dtypes, integers and objects must match, and a tensor never
        matches an ndarray. The order of the keys, the class and the devices may differ. Meta
        tensors match if their shapes and dtypes do.

        Args:
            other: A batch or a mapping.
            rtol: The relative tolerance.
            atol: The absolute tolerance.
            equal_nan: Whether NaN matches NaN.

        Returns:
            One `bool`.

        Raises:
            ValueError: A tensor's values cannot be read, as with a `DTensor`.

        Examples:
            >>> batch = NestedBatch(x=torch.ones(2), name=["a", "b"])
            >>> batch.allclose(batch + 1e-6), batch.allclose(batch + 1e-3)
            (True, False)
        """
        return compare.allclose(self, other, rtol, atol, equal_nan)

    def assert_close(
        self,
        other: Mapping[str, object],
        *,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> None:
        """Raise unless `allclose` is true, and list every entry that differs.

        To compare in spite of other keys, `select` first. For other dtypes or libraries, call `to`
        or `to_torch` first. For two `Ragged`, write `NestedBatch(x=a).assert_close({"x": b})`.

        Args:
            other: A batch or a mapping.
            rtol: The relative tolerance.
            atol: The absolute tolerance.
            equal_nan: Whether NaN matches NaN.

        Raises:
            AssertionError: The batches differ. The message gives each entry's worst row, which has
                the largest absolute error among those that are not close.

        Examples:
            >>> batch = NestedBatch(x=torch.tensor([1.0, 2.0]))
            >>> batch.assert_close({"x": torch.tensor([1.0, 2.5])})
            Traceback (most recent call last):
            AssertionError: the batches differ (rtol=1e-05, atol=1e-08, equal_nan=False):
              'x': in row 1: 2.0 vs 2.5 (off by 0.5)
        """
        __tracebackhide__ = True  # pytest then shows the user's line
        compare.assert_close(self, other, rtol, atol, equal_nan)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._data)

    # Joining and splitting

    @overload
    @classmethod
    def stack(cls, items: Iterable[B], dim: int = 0, **options: Unpack[_StackOptions]) -> B: ...
    @overload
    @classmethod
    def stack(
        cls, items: Iterable[object], dim: int = 0, **options: Unpack[_StackOptions]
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
        """Join samples or batches along a new batch dimension.

        What the values under one key become:

        - Tensors, or tensors beside ndarrays, give a tensor. Ndarrays and NumPy scalars give an
          ndarray.
        - Python numbers give a tensor, with the dtype that `torch.tensor` picks. So floats become
          `float32`, or `float64` if that would round one of 2^24 or more, such as a timestamp.
        - Strings, lists and other objects give a list column. So does None in only some items, and
          a list column beside an array or a constant.
        - None in all items stays None, and equal constants stay a constant.

        A nested batch keeps extra batch dimensions only if it has them in all items. On a typed
        class, the result is checked, and arrays are converted to the library that their field
        declares.

        Args:
            items: Batches, mappings, namedtuples or dataclass instances. With `names`, plain
                tuples.
            dim: Where the new dimension goes.
            key_mode: What to do, at any depth, if the items' keys differ. "same" raises.
                "intersect" keeps the keys that all items have. "union" keeps all, with None where
                an item lacks one.
            list_as_tuple: Whether to stack the samples' lists position by position.
            names: The keys for items that are plain tuples.
            fill: By key or path, the value for items that lack the entry or have None. A number
                takes the shape and dtype of the other items' arrays, or gives an empty ragged row.
                For a nested batch, `0` covers all its entries: booleans get False, and objects
                None. If no item has the entry, the fill value itself becomes each row. So if an
                array can be missing from all items, give one row's array. If a nested batch can be,
                give every item at least an empty dict.
            dtype: By key or path, the dtype of the joined entry. It applies before any rounding,
                and turns lists into arrays. A torch dtype gives a tensor, and a NumPy dtype leaves
                tensors as tensors.

        Returns:
            A copy, with one more batch dimension than the items. Typed items keep their class.

        Raises:
            ValueError: There are no items. Or their keys, batch sizes, shapes or constants differ,
                or a value does not fit `dtype`. For unequal shapes, use `collate`.
            TypeError: An entry is an integer array in one item and a floating array in another.

        Examples:
            >>> steps = [{"x": 1, "name": "a"}, {"x": 2, "name": "b", "lives": 3}]
            >>> NestedBatch.stack(steps, fill={"lives": -1}).to_dict()
            {'x': tensor([1, 2]), 'name': ['a', 'b'], 'lives': tensor([-1,  3])}
        """
        items, declared = items_with_constants(cls, items, names), cls._declared_kinds()
        joined = stacking.stack(items, dim, key_mode, list_as_tuple, names, fill, dtype, declared)
        return as_class(cls, joined, "joined")

    @overload
    @classmethod
    def cat(cls, items: Iterable[B], dim: int = 0, **options: Unpack[_CatOptions]) -> B: ...
    @overload
    @classmethod
    def cat(cls, items: Iterable[object], dim: int = 0, **options: Unpack[_CatOptions]) -> Self: ...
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
        """Join batches along a batch dimension that they already have.

        Dense or list rows beside ragged ones become ragged. Items with no data need no special
        case:

        - An empty `NestedBatch()` is skipped. With no other items, the result has size `(0,)` and
          no keys. `select`, `exclude`, `rename`, `to_ragged` and `to_padded` accept any key on that
          batch.
        - An item with zero rows may have other keys, dtypes and shapes than the rest, which keep
          theirs. "union" also keeps a key that only that item has.
        - Such an item still counts where it fits. Its dtype takes part in promotion, as in
          `torch.cat`. Its empty list turns arrays into a list column, so a loop can collect rows of
          different shapes.

        `cat` cannot tell old padding from data. So with `mask`, collect the items and call `cat`
        once. If the items are already padded, keep their masks as entries and pad those with False.

        Args:
            items: Batches or mappings.
            dim: The batch dimension to extend.
            key_mode: What to do if the items' keys differ, as in `stack`.
            fill: The values for missing entries, as in `stack`.
            pad: Joins rows of different widths. It is a number, a `Pad`, or those by key, as in
                `collate`.
            constants: With "same", constants that differ raise. With "column", they become a list
                column. So does a single number or 0-d array beside an item's rows, such as a loss,
                even if it is equal in all items.
            pad_side: "right" or "left", as in `collate`.
            pad_to_multiple_of: Rounds the padded size up, as in `collate`.
            mask: Adds a mask for each padded entry, as in `collate`.

        Returns:
            A copy with the rows of all items. Typed items keep their class.

        Raises:
            ValueError: The items' keys, other batch dimensions, row shapes or constants differ.
            TypeError: An entry is an integer array in one item and a floating array in another.

        Examples:
            >>> outputs = [{"ids": torch.ones(1, n, dtype=int), "loss": n / 2} for n in (1, 2)]
            >>> NestedBatch.cat(outputs, pad=0, constants="column").to_dict()
            {'ids': tensor([[1, 0], [1, 1]]), 'loss': [0.5, 1.0]}
        """
        pads = Pads(pad, **options) if pad is not None or options else None
        items = items_with_constants(cls, items)
        joined = stacking.cat(items, dim, key_mode, fill, cls._declared_kinds(), pads, constants)
        return as_class(cls, joined, "joined")

    def unbind(self, dim: int = 0) -> list[Self]:
        """Return one view for each position along a batch dimension.

        Args:
            dim: The batch dimension to remove.

        Returns:
            A list of views, which `stack(views, dim)` joins again.

        Examples:
            >>> [row["name"] for row in NestedBatch(name=["a", "b"]).unbind()]
            ['a', 'b']
        """
        return shapes.unbind(self, dim)

    def split(self, size_or_sizes: int | Sequence[int], dim: int = 0) -> list[Self]:
        """Cut the batch into views of given sizes, as `torch.split` does.

        Args:
            size_or_sizes: The size of each view, or one size for all but a shorter last view.
            dim: The batch dimension to cut.

        Returns:
            A list of views.

        Raises:
            ValueError: The sizes do not add up to the number of rows.

        Examples:
            >>> [part["name"] for part in NestedBatch(name=list("abc")).split(2)]
            [['a', 'b'], ['c']]
        """
        return shapes.split(self, size_or_sizes, dim)

    def chunk(self, n: int, dim: int = 0) -> list[Self]:
        """Cut the batch into at most `n` views, as `torch.chunk` does.

        Args:
            n: The most views to return. For exactly that many, use `tensor_split`.
            dim: The batch dimension to cut.

        Returns:
            A list of views of one size, except that the last may be shorter.

        Raises:
            ValueError: `n` is not positive.

        Examples:
            >>> [part["name"] for part in NestedBatch(name=list("abcd")).chunk(3)]
            [['a', 'b'], ['c', 'd']]
        """
        total = self._shape[batch_dim(self, dim)]
        n = as_size(n, "n, the number of chunks,", 1, MAX_OBJECTS)
        return shapes.split(self, (total + n - 1) // n if total else [0] * n, dim)

    def tensor_split(
        self, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
    ) -> list[Self]:
        """Cut the batch into a number of views, or at given rows, as `torch.tensor_split` does.

        For parts of exactly equal size, first repeat some rows, and mark the repeats as below.

        Args:
            indices_or_sections: An int gives that many views, whose sizes differ by one at most. A
                sequence gives the rows to cut at.
            dim: The batch dimension to cut.

        Returns:
            A list of views.

        Raises:
            ValueError: The number of views is not positive.

        Examples:
            >>> batch = NestedBatch(name=list("abcd"))
            >>> [part["name"] for part in batch.tensor_split(3)]
            [['a', 'b'], ['c'], ['d']]
            >>> rows = torch.arange(6)
            >>> even = batch[rows % 4] | {"is_real": rows < 4}
            >>> [part["name"] for part in even.tensor_split(3)]
            [['a', 'b'], ['c', 'd'], ['a', 'b']]
        """
        return shapes.tensor_split(self, indices_or_sections, dim)

    # Collation

    @classmethod
    def collate(cls, samples: Iterable[object], **options: Unpack[CollateOptions]) -> Self:
        """Join samples for a model, and pad the entries that you name.

        Arrays of equal shape, numbers and lists of numbers become one tensor. Anything else becomes
        a list. So an entry whose shape varies is a tensor in a minibatch whose shapes happen to
        agree, and a list in the others. Name every such entry in `pad`, `as_list` or `as_ragged`.
        In rows that a loader reads from a batch or from shards, a `Ragged` stays one unless padded.

        A tuple is collated member by member, unless `pad` names its key. Python floats become
        `float32`, or `float64` where `stack` needs that for a large one. A type in torch's
        `default_collate_fn_map` goes to its function. A tensor subclass keeps its type. If stacking
        would drop its attributes, as with torchvision's boxes, it stays a list.

        Options name an entry by its key, a dotted string or a tuple for a path. That names all
        that a nested batch holds, and a list names several. `include`, `exclude`, `as_list` and
        `as_ragged` also take a compiled pattern, which is tried with `re.match` on the dotted path.

        Args:
            samples: Batches, mappings, namedtuples or dataclass instances. With `names`, plain
                tuples.
            pad: By key or path, a pad value or a `Pad`, as in `{"ids": 0, "labels": -100}`. The key
                `...` covers the numeric entries with dimensions that are not named, and pads
                booleans with False. `pad=0` is short for `{...: 0}`, and would give per-token
                labels class 0.
            pad_side: "right" or "left", for the entries whose `Pad` sets no side. They need it if
                another's is "left".
            pad_to_multiple_of: Rounds the padded size up, for the keys that `pad` names. Beside
                it, `...` needs a `Pad` with its own `multiple_of` or `length`.
            mask: True adds `<key>_mask` for each padded entry, which is true on data. A string
                names the mask of a single padded entry. A mask or a multiple on samples of several
                dimensions needs `Pad(dim=...)`.
            key_mode: "same", "intersect" or "union": what to do if the samples' keys differ, as in
                `stack`.
            fill: By key or path, the value for samples that lack the entry, as in `stack`. In a
                padded entry the whole row holds that value, and its mask is false.
            dtype: By key or path, the dtype of the result. Pass it if all rows can be empty lists,
                which would take the dtype of the pad value.
            include: The entries to keep. A nested batch that is left empty is dropped.
            exclude: The entries to drop, even if `include` matches them. They are
                dropped before the samples' keys are compared.
            as_list: The entries that must be list columns.
            as_ragged: The entries that must be a `Ragged`.
            ragged: What unequal shapes do in the other entries. "list" keeps a list, and "error"
                raises.
            names: The keys for samples that are plain tuples.

        Returns:
            A batch with one row for each sample. A typed class checks it, so a mask must be a
            field.

        Raises:
            ValueError: There are no samples, their keys differ, or an entry cannot be padded as
                asked. The message names the sample and the key.
            KeyError: An option names a key that no sample has. Under `exclude`, `fill`,
                `Pad(required=False)` or another `key_mode`, only if it nearly matches a key.
            TypeError: An option is unknown, or has the wrong type.

        Examples:
            >>> samples = [{"ids": [1, 2], "text": "ab"}, {"ids": [3], "text": "c"}]
            >>> NestedBatch.collate(samples, pad={"ids": 0}, mask=True).to_dict()
            {'ids': tensor([[1, 2], [3, 0]]), 'text': ['ab', 'c'],
             'ids_mask': tensor([[ True,  True], [ True, False]])}
        """
        samples = items_with_constants(cls, samples, options.get("names"))
        joined = collate.collate(samples, options, cls._declared_kinds())
        return as_class(cls, joined, "joined")

    @classmethod
    def collator(cls, **options: Unpack[CollateOptions]) -> Callable[[Iterable[object]], Self]:
        """Return a `collate_fn` that calls `collate` with these options.

        Without a `collate_fn`, a `DataLoader` joins `NestedBatch` samples with `stack`.

        A batch from a worker process arrives as a private copy, packed by size of entry.
        So it never changes, holds no file descriptor, and keeping a label does not keep the images.

        Args:
            pad: By key or path, a pad value or a `Pad`. `collate` explains each option in full.
            pad_side: "right" or "left".
            pad_to_multiple_of: Rounds the padded size up.
            mask: True to add `<key>_mask` for each padded entry, or the name of a single mask.
            key_mode: "same", "intersect" or "union": what to do if the samples' keys differ.
            fill: By key or path, the value for samples that lack the entry.
            dtype: By key or path, the dtype of the result.
            include: The entries to keep.
            exclude: The entries to drop.
            as_list: The entries that must be list columns.
            as_ragged: The entries that must be a `Ragged`.
            ragged: "list" or "error": what unequal shapes do in the other entries.
            names: The keys for samples that are plain tuples.

        Returns:
            A function of a list of samples. It pickles, so it works under spawn.

        Raises:
            TypeError: An option is unknown, or has the wrong type. Options are checked at once.
            ValueError: An option has a bad value.

        Examples:
            >>> from torch.utils.data import DataLoader
            >>> collate = NestedBatch.collator(pad={"ids": 0})
            >>> loader = DataLoader([{"ids": [1, 2]}, {"ids": [3]}], 2, collate_fn=collate)
            >>> next(iter(loader))["ids"]
            tensor([[1, 2], [3, 0]])
        """
        return partial(cls.collate, **collate.check_options(options))

    @classmethod
    def pad_stack(
        cls,
        batches: Iterable[Mapping[str, object]],
        value: complex = 0,
        mask_key: str | None = "mask",
        *,
        constants: Constants = "same",
    ) -> Self:
        """Pad batches with different numbers of rows, such as episodes, and stack them.

        Args:
            batches: Batches or mappings with the same keys.
            value: The pad value for arrays. List columns get None, and ragged rows are empty.
            mask_key: The key of a new entry that is false on padding, or None for no mask.
            constants: What to do with constants that differ, as in `cat`.

        Returns:
            A batch of size `(len(batches), longest)`.

        Raises:
            ValueError: The keys or constants differ, or the batches already have `mask_key`.

        Examples:
            >>> episodes = [NestedBatch(reward=torch.ones(n)) for n in (1, 2)]
            >>> NestedBatch.pad_stack(episodes).to_dict()
            {'reward': tensor([[1., 0.], [1., 1.]]),
             'mask': tensor([[ True, False], [ True,  True]])}
        """
        items = items_with_constants(cls, batches)
        return as_class(cls, stacking.pad_stack(items, value, mask_key, constants), "joined")

    def unpad(self, mask_key: str = "mask") -> list[NestedBatch]:
        """Return the batches that `pad_stack` joined.

        Args:
            mask_key: The key of a boolean or 0/1 entry that is true on data.

        Returns:
            A list of batches without the mask, one for each position of the first dimension.

        Raises:
            KeyError: The batch has no such entry.
            ValueError: The entry is not a mask of the batch's first two dimensions.

        Examples:
            >>> episodes = [NestedBatch(reward=torch.ones(n)) for n in (1, 3)]
            >>> NestedBatch.pad_stack(episodes).unpad() == episodes
            True
        """
        return [_as_nested_batch(batch) for batch in stacking.unpad(self, mask_key)]

    def to_ragged(self, *keys: Key, mask: Key | None = None) -> NestedBatch:
        """Return a batch with list columns, jagged tensors or padded arrays made `Ragged`.

        A mask removes padding only from the first dimension of each row, on either side. Once it
        has removed any, it is dropped from the result, since it fits no later padding.

        Args:
            keys: The keys and paths to convert. The default is all that hold sequences of numbers.
            mask: The key of a boolean or 0/1 entry. With it, dense entries are converted too, and
                lose the elements where the mask is false.

        Returns:
            A plain `NestedBatch`, since the entries' types change.

        Raises:
            KeyError: An entry is missing.
            ValueError: A named entry's shape does not start with the mask's.
            TypeError: A named entry has no rows.

        Examples:
            >>> ids = torch.tensor([[0, 7], [8, 9]])
            >>> NestedBatch(ids=ids, real=ids > 0).to_ragged("ids", mask="real")["ids"].tolist()
            [[7], [8, 9]]
        """
        return _as_nested_batch(to_ragged(self, keys, mask))

    def to_padded(self, pad: Padding = 0, **options: Unpack[PadOptions]) -> NestedBatch:
        """Return a batch with its ragged entries padded to dense arrays.

        That covers `Ragged`, and list columns and ndarrays of objects that hold sequences of
        numbers. Rows of ndarrays give an ndarray.

        Args:
            pad: A pad value or a `Pad` for all such entries, or those by key or path, as in
                `collate`. One for all entries pads booleans with False.
            pad_side: "right" or "left", for the entries whose `Pad` sets no side. They need it if
                another's is "left".
            pad_to_multiple_of: Rounds the padded size up, for the keys that `pad` names.
            mask: True to add `<key>_mask` for each padded entry, or the name of a single mask.

        Returns:
            A plain `NestedBatch`, since the entries' types change.

        Raises:
            KeyError: `pad` names a key that the batch lacks.
            ValueError: The dtype cannot hold the pad value, or a named entry is text.

        Examples:
            >>> NestedBatch(ids=Ragged([[5, 6], [7]])).to_padded({"ids": 0}, mask=True).to_dict()
            {'ids': tensor([[5, 6], [7, 0]]), 'ids_mask': tensor([[ True,  True], [ True, False]])}
        """
        padded = None if options else pad_plainly(self, pad)
        return _as_nested_batch(to_padded(self, Pads(pad, **options)) if padded is None else padded)

    # Copying and mapping

    def clone(self) -> Self:
        """Return a copy that shares nothing mutable, not even the objects in lists and constants.

        The autograd graph is kept, as in `Tensor.clone`. `copy.deepcopy` instead keeps parameters
        as parameters.

        Returns:
            A new batch of the same class.

        Examples:
            >>> batch = NestedBatch(x=torch.zeros(2))
            >>> batch.clone()["x"].add_(1), batch["x"]
            (tensor([1., 1.]), tensor([0., 0.]))
        """
        return clone_tree(self)

    def copy(self) -> Self:
        """Return a shallow copy, which has its own keys and nested batches but the same leaves.

        Returns:
            A view of the same class.

        Examples:
            >>> batch = NestedBatch(x=torch.zeros(2))
            >>> other = batch.copy()
            >>> other["y"] = torch.ones(2)
            >>> list(batch), other["x"] is batch["x"]
            (['x'], True)
        """
        return shallow_copy(self)

    def copy_(self, other: Mapping[str, object], non_blocking: bool = False) -> Self:
        """Write another batch's values into this one's arrays and lists, in place.

        Args:
            other: A batch or a mapping, as in `batch[...] = other`. It may leave keys out.
            non_blocking: Accepted as in torch. The copy is complete on return either way.

        Returns:
            This batch.

        Raises:
            KeyError: `other` has a key that this batch lacks.
            ValueError: A value has the wrong shape, or does not fit its dtype.

        Examples:
            >>> batch = NestedBatch(x=torch.zeros(2), name=["a", "b"])
            >>> batch.copy_({"x": torch.ones(2)}).to_dict()
            {'x': tensor([1., 1.]), 'name': ['a', 'b']}
        """
        write_rows(self, ..., other, partial=True)
        return self

    def __copy__(self) -> Self:
        return shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return write.deep_copy(self, memo)

    def with_rows(self, index: Index, values: Mapping[str, object]) -> Self:
        """Return a batch with some rows changed, and leave this one as it is.

        Args:
            index: The rows, as in `batch[index]`.
            values: Their new values, as in a row write. It may leave keys out, and a ragged row may
                change its length.

        Returns:
            A copy, which borrows the entries that `values` does not name.

        Raises:
            KeyError: `values` has an unknown key.
            ValueError: A value has the wrong shape, or does not fit its dtype.

        Examples:
            >>> batch = NestedBatch(ids=Ragged([[1], [2]]), name=["a", "b"])
            >>> batch.with_rows(0, {"ids": [7, 8]})["ids"].tolist(), batch["ids"].tolist()
            ([[7, 8], [2]], [[1], [2]])
        """
        return write.with_rows(self, index, values)

    def apply(
        self,
        fn: Callable[..., object],
        *others: Mapping[str, object],
        batch_size: BatchSize | None = None,
        with_path: bool = False,
        only: Only = None,
    ) -> Self:
        """Map a function over the tensors and numeric ndarrays, and keep the other entries.

        The arrays in a list column arrive one at a time. For a `Ragged`, the function gets the
        values of all rows at once, and must keep their number. A jagged tensor arrives whole. An
        exception from the function keeps its type, and gains the key's path.

        Args:
            fn: Called as `fn(value, *other_values)`.
            others: Batches or mappings, whose values are paired with this batch's by key.
            batch_size: The batch size of the results, if the function changes it.
            with_path: Whether `fn` gets the entry's path as its first argument.
            only: A type, or a tuple of types, to map over in place of the arrays.

        Returns:
            A batch of the same class. It is a view if `fn` copied nothing, a copy if `fn` copied
            every array, and otherwise a copy that borrows.

        Raises:
            ValueError: A result does not fit the batch size.
            KeyError: One of `others` lacks a key.

        Examples:
            >>> batch = NestedBatch(x=torch.tensor([1.0, 3.0]), name=["a", "b"])
            >>> batch.apply(torch.add, batch).to_dict()
            {'x': tensor([2., 6.]), 'name': ['a', 'b']}
            >>> batch.apply(str.upper, only=str)["name"]
            ['A', 'B']
            >>> batch.select("x").apply(torch.mean, batch_size=())["x"]
            tensor(2.)
        """
        shape = None if batch_size is None else as_shape(batch_size)
        return apply.apply(self, fn, others, shape, with_path, only)

    def apply_(
        self,
        fn: Callable[..., object],
        *others: Mapping[str, object],
        with_path: bool = False,
        only: Only = None,
    ) -> Self:
        """Map a function as `apply` does, and write the results into the existing arrays.

        Nothing is written until all results are computed. They are cast as in a row write. An array
        inside a list is replaced, and not changed, since other lists may hold it.

        Args:
            fn: Called as `fn(value, *other_values)`.
            others: Batches or mappings, whose values are paired with this batch's by key.
            with_path: Whether `fn` gets the entry's path as its first argument.
            only: A type of array, or a tuple of them, to map over.

        Returns:
            This batch.

        Raises:
            ValueError: A result has another shape than its array, or the array cannot be written.
            TypeError: A result is floating and its array is not, or `only` picks what is not an
                array.

        Examples:
            >>> x = torch.tensor([-2.0, 3.0])
            >>> _ = NestedBatch(x=x).apply_(torch.relu)
            >>> x
            tensor([0., 3.])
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
        """Move the arrays to a device, or cast the floating ones, as `Tensor.to` does.

        A move reaches the arrays in lists and constants too. An object in a list column that has a
        `to` method, such as a graph, is copied and then moved. Gradients and forward-mode tangents
        are kept. A blocking move casts on the host, and a non-blocking one on the GPU.

        When a move waits for the GPU:

        - `to("cuda")` waits once, after all the copies are queued.
        - `to("cuda", non_blocking=True)` never waits if the memory is pinned. You may drop the
          source at once, but not write to it until the copies are done. From unpinned memory the
          driver may wait, and graph capture refuses the copy.
        - `to("cpu")` waits once for all arrays of up to 64 KB, and once for each larger array or
          packed buffer. The result is not pinned.
        - `to("cpu", non_blocking=True)` gives pinned tensors, and you must synchronise before you
          read them. It waits only to rebuild an object in a list or a constant, such as a
          distribution.

        Args:
            args: A device, a dtype, or a tensor to take both from, in the forms of `Tensor.to`.
            device: Where the arrays go. It also turns numeric ndarrays into tensors. MPS has no
                `float64`, so there write `to("mps", torch.float32)`.
            dtype: A floating dtype for the floating entries. For any other cast, use `apply`.
            non_blocking: Whether to return before the data has arrived.
            copy: Whether to copy the arrays that need no change too.
            memory_format: The layout for those tensors whose number of dimensions supports it.

        Returns:
            A batch of the same class. It is a view if no array was copied, a copy if all were, and
            otherwise a copy that borrows.

        Raises:
            TypeError: `dtype` is not floating.

        Examples:
            >>> NestedBatch(x=torch.ones(2), ids=np.arange(2)).to("cpu", torch.float16).to_dict()
            {'x': tensor([1., 1.], dtype=torch.float16), 'ids': tensor([0, 1])}
        """
        move = devices.parse_to(args, device, dtype, non_blocking, copy, memory_format)
        return devices.to(self, move)

    def cpu(self) -> Self:
        """Move the arrays to the host.

        Returns:
            The result of `to("cpu")`, in which numeric ndarrays have become tensors.

        Examples:
            >>> NestedBatch(x=torch.ones(2)).cpu().device
            device(type='cpu')
        """
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Self:
        """Move the arrays to a GPU.

        Args:
            device: The GPU. The default is the current one.
            non_blocking: Whether to return before the data has arrived, as in `to`.

        Returns:
            The result of `to` for that GPU.

        Examples:
            >>> batch = NestedBatch(x=torch.ones(2))
            >>> if torch.cuda.is_available():
            ...     assert batch.cuda()["x"].is_cuda
        """
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def detach(self) -> Self:
        """Return the same data, detached from the autograd graph.

        Returns:
            A view of the same class, or a copy that borrows if there are tensors in a list.

        Examples:
            >>> NestedBatch(x=torch.ones(2, requires_grad=True)).detach()["x"].requires_grad
            False
        """
        return devices.detach(self)

    def contiguous(self) -> Self:
        """Return a batch with every array in C order.

        Returns:
            A batch of the same class. Arrays that are in C order already are not copied.

        Examples:
            >>> NestedBatch(x=torch.ones(2, 3).T).contiguous()["x"].is_contiguous()
            True
        """
        return convert(self, to_contiguous, is_bytewise)

    def pin_memory(self) -> Self:
        """Return a batch with the tensors in page-locked memory, so that uploads need not wait.

        A `DataLoader` with `pin_memory=True` calls this. A packed batch is pinned one buffer at a
        time.

        Returns:
            A batch of the same class.

        Examples:
            >>> batch = NestedBatch(x=torch.ones(2))
            >>> if torch.cuda.is_available():
            ...     assert batch.pin_memory()["x"].is_pinned()
        """
        return devices.pin_memory(self)

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the batch's GPU memory from being reused until a stream has finished with it.

        Call it before `stream` uses a batch that was moved on another stream. It calls
        `Tensor.record_stream` on every tensor that `to` moves, skips those on the host, and never
        waits.

        Jagged tensors of equal lengths share one offsets tensor. If another stream uploaded it,
        tdict makes the current stream wait for that upload, and records the use.

        Args:
            stream: The stream that will use the batch.

        Raises:
            TypeError: `stream` is not a stream.

        Examples:
            >>> if torch.cuda.is_available():
            ...     side, current = torch.cuda.Stream(), torch.cuda.current_stream()
            ...     with torch.cuda.stream(side):
            ...         batch = NestedBatch(x=torch.ones(2)).cuda(non_blocking=True)
            ...     current.wait_stream(side)
            ...     batch.record_stream(current)
        """
        devices.record_stream(self, stream)

    def share_memory_(self) -> Self:
        """Move the arrays to shared memory, where the processes that are sent the batch see writes.

        Python objects cannot be shared, so writes to list columns are then refused, even by `+=`. A
        ragged entry is shared only if its rows lie back to back. In a view such as `batch[::2]` it
        is sent as a copy, and row writes to it are refused too. A copy of a shared batch never
        borrows arrays, since another process may write.

        Call this on the whole batch, and take views afterwards. Earlier views move too only if
        every array can move in place. Otherwise all are copied, even those that were shared
        already, and the views keep the old data. Only arrays in a file stay where they are. An
        ndarray cannot move in place. Neither can a tensor whose memory NumPy has used, nor the
        tensors of a batch that has more than 256. Parameters, and the tensors of `from_module`,
        stay the same objects even then.

        If shared memory or file descriptors run out, this raises and changes nothing.

        Returns:
            This batch.

        Examples:
            >>> NestedBatch(x=torch.ones(2)).share_memory_()["x"].is_shared()
            True
        """
        devices.share_memory(self)
        return self

    def numpy(self) -> Self:
        """Return a batch with ndarrays in place of tensors.

        Tensors are first detached and moved to the host. `bfloat16` becomes `float32`.

        Returns:
            A batch of the same class, which shares memory with this one where it can.

        Examples:
            >>> NestedBatch(x=torch.arange(2)).numpy()["x"]
            array([0, 1])
        """
        return switch_library(self, to_ndarray)

    def to_torch(self) -> Self:
        """Return a batch with tensors in place of the numeric ndarrays.

        Returns:
            A batch of the same class. An ndarray is copied only if it is read-only, reversed,
            unaligned or big-endian.

        Examples:
            >>> NestedBatch(x=np.arange(2)).to_torch()["x"]
            tensor([0, 1])
        """
        return switch_library(self, to_tensor)

    def pack(self) -> Self:
        """Return a copy whose arrays lie in a few buffers, each of which moves in one transfer.

        That still holds after some entries are replaced. Batches from DataLoader workers and from
        collectives are packed already.

        Arrays share a buffer only if all are 16 KB or less, or within 4 times of each other's size.
        So a small array never keeps a much larger one alive. Each array is aligned to 64 bytes on
        the host, and 256 on a GPU.

        `torch.save` refuses loose tensors of different dtypes in one buffer. Save the batch, or
        `clone()` it before you take it apart.

        Returns:
            A copy of the same class.

        Examples:
            >>> packed = NestedBatch(x=torch.ones(4), label=torch.arange(4)).pack()
            >>> len({leaf.untyped_storage().data_ptr() for leaf in packed.values()})
            1
        """
        return devices.pack(self)

    # Buffers

    def append(self, sample: Mapping[str, object]) -> None:
        """Add a row to the first dimension in place, in amortised constant time.

        An empty batch takes its keys, dtypes and shapes from the first sample. Rows are checked as
        in a row write, with two exceptions. An entry that was None so far becomes a list column,
        which suits an `info` dict whose keys come and go. And an entry that began as an `int` or
        `bool` in an empty batch becomes floating when a float arrives.

        An entry that got `float32` from Python floats widens to `float64` for a number of 2^24 or
        more that it would round, such as a timestamp. A dtype that you chose stays, and rounds.

        - The first growth moves the data to private storage. Spare capacity never exceeds the data,
          except that a small batch gets room for 64 rows, if they fit in 64 KiB.
        - Views, copies and nested batches that you took earlier keep their length and values. So
          does a list of the batch that you still hold.
        - After you replace an entry, the next growth copies the whole batch again. Earlier views
          then become copies.
        - In a batch of size `(steps, envs)`, a row has a value for each environment. A single value
          is repeated if it is a `Const` or goes in a list column, and raises otherwise.
        - A refused or interrupted call never leaves a partly written row.

        Args:
            sample: A batch or a mapping with the values of one row. A ragged row may have any
                length.

        Raises:
            KeyError: The sample lacks a key, or has an unknown one.
            TypeError: A float goes into an integer entry.
            ValueError: A value does not fit. Or the batch is nested in another, in shared memory or
                in a file, and so cannot grow.

        Examples:
            >>> log = NestedBatch()
            >>> for t in range(2):
            ...     log.append({"t": t, "note": f"step {t}"})
            >>> log.to_dict()
            {'t': tensor([0, 1]), 'note': ['step 0', 'step 1']}
        """
        if not growth.append_to_buffer(self, sample):
            extend.append(self, sample)

    def extend(self, batch: Mapping[str, object] | Iterable[Mapping[str, object]]) -> None:
        """Add several rows in place, by the rules of `append`.

        Args:
            batch: A batch or a mapping with rows, or an iterable of samples.

        Raises:
            KeyError: The rows lack a key, or have an unknown one.
            TypeError: A float goes into an integer entry.
            ValueError: A value does not fit, or this batch cannot grow.

        Examples:
            >>> log = NestedBatch(t=torch.tensor([0]))
            >>> log.extend({"t": torch.tensor([1, 2])})
            >>> log["t"]
            tensor([0, 1, 2])
        """
        extend.extend(self, batch)

    def resize_(self, n: int) -> Self:
        """Set the size of the first dimension in place.

        New rows hold zeros in arrays and None in lists, and are empty in a `Ragged`. Shrinking
        copies the batch, so earlier views become copies.

        Args:
            n: The new number of rows.

        Returns:
            This batch.

        Raises:
            ValueError: `n` is negative, or the batch is nested in another, in shared memory or in a
                file.

        Examples:
            >>> NestedBatch(x=torch.ones(1), name=["a"]).resize_(2).to_dict()
            {'x': tensor([1., 0.]), 'name': ['a', None]}
        """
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
        """Go through the first dimension once, a few rows at a time.

        For several ranks, for resuming, or to group rows of similar length, use
        `tdict.data.MinibatchSampler`.

        Args:
            size: The number of rows in a minibatch. With `by`, the limit on their total length.
            shuffle: Whether to draw a new random order.
            drop_last: Whether to leave out a last minibatch that is not full. With `by`, that means
                it is smaller than all the others, and has room for another row.
            generator: A torch or NumPy generator for the order.
            by: The key of an entry with a sequence in each row, such as tokens. Rows are then taken
                in turn until the next would not fit.

        Returns:
            An iterator of batches of the same class. They are views, or copies if shuffled.

        Raises:
            ValueError: `size` is not positive, or a row of `by` is longer than `size`.

        Examples:
            >>> batch = NestedBatch(ids=Ragged([[1, 1, 1], [2], [3]]), name=["a", "b", "c"])
            >>> [part["name"] for part in batch.minibatches(2)]
            [['a', 'b'], ['c']]
            >>> [part["name"] for part in batch.minibatches(3, by="ids")]
            [['a'], ['b', 'c']]
        """
        return sampling.minibatches(self, size, shuffle, drop_last, generator, by)

    def sample_rows(
        self, n: int, *, replacement: bool = True, generator: sampling.Random = None
    ) -> Self:
        """Return rows of the first dimension, drawn uniformly at random.

        Args:
            n: The number of rows to draw.
            replacement: Whether a row may be drawn twice.
            generator: A torch or NumPy generator.

        Returns:
            A copy with `n` rows.

        Raises:
            ValueError: The batch has too few rows.

        Examples:
            >>> sorted(NestedBatch(name=["a", "b", "c"]).sample_rows(3, replacement=False)["name"])
            ['a', 'b', 'c']
        """
        return sampling.sample_rows(self, n, replacement, generator)

    def balance_rows(self, n: int, *, by: Key, equal_rows: bool = False) -> list[Tensor]:
        """Divide the rows into parts with nearly equal total lengths, such as numbers of tokens.

        To restore the order after the parts are joined, index by `torch.cat(parts).argsort()`.

        Args:
            n: The number of parts.
            by: The key of an entry with a sequence in each row.
            equal_rows: Whether the parts' numbers of rows must also differ by one at most.

        Returns:
            The row numbers of each part.

        Raises:
            ValueError: `n` is not positive.
            TypeError: The rows of `by` are not sequences, or are a dense array.

        Examples:
            >>> batch = NestedBatch(ids=Ragged([[1], [2, 2, 2], [3, 3]]))
            >>> batch.balance_rows(2, by="ids")
            [tensor([1]), tensor([0, 2])]
        """
        return sampling.balance_rows(self, n, as_path(by), equal_rows)

    def split_episodes(self, done_key: Key) -> list[Self]:
        """Cut the batch after each row that ends an episode.

        Args:
            done_key: The key of an entry that is true in an episode's last row.

        Returns:
            One view for each episode. Any rows after the last end form a final, unfinished episode.

        Raises:
            ValueError: The batch does not have exactly one batch dimension, or the entry has more
                than one flag in a row.

        Examples:
            >>> steps = NestedBatch(t=torch.arange(3), done=torch.tensor([False, True, False]))
            >>> [episode["t"] for episode in steps.split_episodes("done")]
            [tensor([0, 1]), tensor([2])]
        """
        return sampling.split_episodes(self, as_path(done_key))

    def take_windows(
        self, rows: Index, offsets: Offsets, *, ends: Ends = None, episode: Key | None = None
    ) -> NestedBatch:
        """Return some rows, with entries taken from earlier or later in their episode.

        The first dimension is time. An offset that would leave the episode takes its first or last
        row instead, and the mask is false there. Pass `ends` or `episode`: `ends=[]` says that all
        the data is one episode. The cost depends on the windows and not on the data, so the data
        can be a mapped file.

        Args:
            rows: The base rows. With several batch dimensions, a tuple with an index array for
                each.
            offsets: By key or path, the steps from the base row. An int takes the entry from that
                row. A sequence adds a dimension to the entry, and a boolean entry `<key>_mask`
                beside it. A key may name a nested batch. A sequence without keys applies to all
                entries, adds a batch dimension, and calls the mask "mask".
            ends: A key, or a list of keys. An episode ends after a row in which any of them is
                true.
            episode: The key of an entry whose value changes between episodes.

        Returns:
            A copy, as a plain `NestedBatch`. Entries that `offsets` does not name are the base
            rows'.

        Raises:
            KeyError: A named entry is missing.
            IndexError: A base row is out of range.
            ValueError: Neither `ends` nor `episode` is given, or the batch has a mask's key.

        Examples:
            >>> data = NestedBatch(obs=torch.arange(4), done=torch.arange(4) == 1)
            >>> stacks = data.take_windows([1, 2], {"obs": [-1, 0]}, ends="done")
            >>> stacks["obs"], stacks["obs_mask"]
            (tensor([[0, 1], [2, 2]]), tensor([[ True,  True], [False,  True]]))
            >>> pairs = data.take_windows([0, 1, 2], range(2), ends="done")
            >>> pairs[pairs["mask"].all(1)]["obs"]  # only the whole sequences
            tensor([[0, 1], [2, 3]])
        """
        return _as_nested_batch(take_windows(self, rows, offsets, ends, episode))

    # Shapes

    def reshape(self, *shape: BatchSize) -> Self:
        """Return the same rows with another batch size.

        Args:
            shape: The new batch size. One size may be -1.

        Returns:
            A batch of the same class. It is a view, unless an array's strides force a copy.

        Raises:
            ValueError: `shape` holds another number of rows.

        Examples:
            >>> NestedBatch(name=list("abcd")).reshape(2, -1)["name"]
            [['a', 'b'], ['c', 'd']]
        """
        return shapes.reshape(self, unpack_sizes(shape))

    def view(self, *shape: BatchSize) -> Self:
        """Return a view with another batch size, and never copy.

        Args:
            shape: The new batch size. One size may be -1.

        Returns:
            A view of the same class.

        Raises:
            ValueError: `shape` holds another number of rows, or an array's strides allow no view.

        Examples:
            >>> NestedBatch(x=torch.zeros(4, 3)).view(2, 2)["x"].shape
            torch.Size([2, 2, 3])
        """
        return shapes.reshape(self, unpack_sizes(shape), must_view=True)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge batch dimensions into one.

        A sample becomes one row, as a 0-d tensor does.

        Args:
            start_dim: The first dimension to merge.
            end_dim: The last dimension to merge.

        Returns:
            A batch of the same class, as from `reshape`.

        Raises:
            ValueError: `start_dim` comes after `end_dim`.

        Examples:
            >>> NestedBatch(x=torch.zeros(4, 3, 2), batch_size=(4, 3)).flatten()["x"].shape
            torch.Size([12, 2])
        """
        return shapes.flatten(self, start_dim, end_dim)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """Split one batch dimension into several.

        Args:
            dim: The dimension to split.
            sizes: The sizes of the new dimensions. One may be -1.

        Returns:
            A batch of the same class, as from `reshape`.

        Raises:
            ValueError: The product of `sizes` is not the size of `dim`.

        Examples:
            >>> NestedBatch(x=torch.zeros(6)).unflatten(0, (2, -1)).batch_size
            torch.Size([2, 3])
        """
        dim, shape = batch_dim(self, dim), self._shape
        parts = shapes.infer_sizes(unpack_sizes(sizes), [shape[dim]])
        return shapes.reshape(self, [*shape[:dim], *parts, *shape[dim + 1 :]])

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        """Drop batch dimensions of size 1.

        Args:
            dim: The dimension or dimensions to drop if their size is 1. The default is all.

        Returns:
            A view of the same class.

        Examples:
            >>> NestedBatch(name=["a"]).squeeze()["name"]
            'a'
        """
        shape = self._shape
        requested = range(len(shape)) if dim is None else unpack_sizes([dim])
        dims = [as_dim(d, len(shape) or 1) for d in requested]
        return shapes.reshape(self, [n for d, n in enumerate(shape) if n != 1 or d not in dims])

    def unsqueeze(self, dim: int) -> Self:
        """Add a batch dimension of size 1.

        Args:
            dim: Where the new dimension goes.

        Returns:
            A view of the same class. A sample's Python numbers become new tensors, and the result
            is then a copy that borrows.

        Examples:
            >>> NestedBatch(x=torch.zeros(3), name="a", batch_size=()).unsqueeze(0).to_dict()
            {'x': tensor([[0., 0., 0.]]), 'name': ['a']}
        """
        dim = as_dim(dim, len(self._shape) + 1)
        return shapes.reshape(self, [*self._shape[:dim], 1, *self._shape[dim:]])

    def permute(self, *dims: int | Sequence[int]) -> Self:
        """Reorder the batch dimensions.

        Args:
            dims: The old dimensions, in their new order.

        Returns:
            A view of the same class.

        Raises:
            ValueError: `dims` does not name each batch dimension once.

        Examples:
            >>> NestedBatch(x=torch.zeros(2, 3, 5), batch_size=(2, 3)).permute(1, 0)["x"].shape
            torch.Size([3, 2, 5])
        """
        return shapes.permute(self, unpack_sizes(dims))

    def transpose(self, dim0: int, dim1: int) -> Self:
        """Swap two batch dimensions.

        Args:
            dim0: One dimension.
            dim1: The other.

        Returns:
            A view of the same class.

        Examples:
            >>> NestedBatch(name=[["a", "b"]], batch_size=(1, 2)).transpose(0, 1)["name"]
            [['a'], ['b']]
        """
        return shapes.transpose(self, dim0, dim1)

    def expand(self, *sizes: BatchSize) -> Self:
        """Stretch batch dimensions of size 1, or add some in front, without copying.

        The stretched rows share memory, so `clone()` the result before you write to it.

        Args:
            sizes: The new batch size. -1 keeps a dimension's size.

        Returns:
            A view of the same class. A sample's Python numbers become new tensors, as in
            `unsqueeze`.

        Raises:
            ValueError: A dimension whose size is not 1 would change.

        Examples:
            >>> NestedBatch(x=torch.tensor([7]), name=["a"]).expand(2).to_dict()
            {'x': tensor([7, 7]), 'name': ['a', 'a']}
        """
        return shapes.expand(self, unpack_sizes(sizes))

    def repeat(self, *repeats: int | Sequence[int]) -> Self:
        """Tile the rows along each batch dimension.

        Args:
            repeats: The number of copies along each batch dimension.

        Returns:
            A copy of the same class.

        Raises:
            ValueError: A count is missing or negative.

        Examples:
            >>> NestedBatch(name=["a", "b"]).repeat(2)["name"]
            ['a', 'b', 'a', 'b']
        """
        return shapes.repeat(self, unpack_sizes(repeats))

    def repeat_interleave(
        self, repeats: int | Sequence[int] | Tensor, dim: int | None = None
    ) -> Self:
        """Repeat each row next to itself.

        Args:
            repeats: One count for all rows, or one for each.
            dim: The batch dimension to repeat along. Without it, the batch is flattened first, so a
                sample counts as one row.

        Returns:
            A copy of the same class.

        Raises:
            ValueError: A count is negative, or their number is not that of the rows.

        Examples:
            >>> NestedBatch(name=["a", "b"]).repeat_interleave(2)["name"]
            ['a', 'a', 'b', 'b']
        """
        return shapes.repeat_interleave(self, repeats, dim)

    def gather(self, dim: int, index: Tensor | Ndarray) -> Self:
        """Pick rows along one batch dimension, as `torch.gather` picks elements.

        Args:
            dim: The batch dimension that `index` counts along.
            index: Integers, with as many dimensions as the batch size.

        Returns:
            A copy whose batch size is the shape of `index`.

        Raises:
            ValueError: The shape of `index` does not suit the batch size.
            IndexError: A position is out of range.

        Examples:
            >>> groups = NestedBatch(name=[["a", "b"], ["c", "d"]], batch_size=(2, 2))
            >>> groups.gather(1, torch.tensor([[1], [0]]))["name"]
            [['b'], ['c']]
        """
        return shapes.gather(self, dim, index)

    # Arithmetic

    def __add__(self, other: NestedBatch | Operand) -> Self:
        """Add to every numeric array. `-`, `*`, `/` and their in-place forms work alike.

        A sample's numbers count too, and become arrays. The other entries, lists of numbers
        included, come from the left operand. `to(torch.float32)` casts only floats, so convert
        integers with `batch.apply(lambda x: x * 1.0)`.

        Args:
            other: A number, a batch of the same size, or an array with one value for each row. A
                batch of size `()` applies to every row, as in `batch - batch.reduce("mean")`.

        Returns:
            A copy of the same class.

        Raises:
            TypeError: An entry is boolean, or an integer entry would turn floating.
            ValueError: The operands' sizes, shapes or constants differ.

        Examples:
            >>> batch = NestedBatch(x=torch.ones(2, 2), name=["a", "b"])
            >>> (batch + torch.tensor([0.0, 10.0])).to_dict()
            {'x': tensor([[ 1.,  1.], [11., 11.]]), 'name': ['a', 'b']}
        """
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
        """Negate the numeric arrays.

        Returns:
            A copy of the same class.

        Raises:
            TypeError: An entry is boolean or unsigned.

        Examples:
            >>> (-NestedBatch(x=torch.ones(2)))["x"]
            tensor([-1., -1.])
        """
        return arithmetic.negate(self)

    def __abs__(self) -> Self:
        """Return the absolute values of the numeric arrays.

        Returns:
            A copy of the same class.

        Examples:
            >>> abs(NestedBatch(x=torch.tensor([-2, 3])))["x"]
            tensor([2, 3])
        """
        return arithmetic.absolute(self)

    def lerp_(
        self, other: Mapping[str, object], weight: float | Tensor | Ndarray | NestedBatch
    ) -> Self:
        """Set each array to `self + weight * (other - self)` in place, as `Tensor.lerp_` does.

        This is one fused torch call if `weight` is a number from 0 to 1, no gradient is recorded,
        and both sides hold only separate, contiguous floating tensors that match in dtype and
        device.

        The example moves a target network towards an online one. It copies the integer entries,
        such as batch norm's counter.

        Args:
            other: A batch or a mapping with the same keys.
            weight: A number, a batch, or an array with one value for each row.

        Returns:
            This batch.

        Raises:
            TypeError: An entry is integer or boolean.
            ValueError: The operands' sizes, shapes or constants differ.

        Examples:
            >>> net, target_net = torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1)
            >>> online, target = NestedBatch.from_module(net), NestedBatch.from_module(target_net)
            >>> floats = [key for key, tensor in target.items() if tensor.is_floating_point()]
            >>> with torch.no_grad():
            ...     _ = net.bias.fill_(1.0)
            ...     _ = target.select(*floats).lerp_(online.select(*floats), 0.25)
            ...     target.exclude(*floats)[...] = online.exclude(*floats)
            >>> target_net.bias.item()
            0.25
        """
        arithmetic.lerp_in_place(self, other, weight)
        return self

    def where(self, condition: Tensor | Ndarray, other: Mapping[str, object] | complex) -> Self:
        """Return this batch's rows where a condition is true, and those of `other` elsewhere.

        Args:
            condition: A boolean array with one flag for each row.
            other: A batch, a sample or a number.

        Returns:
            A copy of the same class.

        Raises:
            TypeError: `condition` is not boolean.
            ValueError: `condition` does not have one flag for each row.

        Examples:
            >>> batch = NestedBatch(x=torch.tensor([1, 2]), name=["a", "b"])
            >>> batch.where(torch.tensor([True, False]), {"x": 0, "name": "none"}).to_dict()
            {'x': tensor([1, 0]), 'name': ['a', 'none']}
        """
        return where(self, condition, other)

    def reduce(self, op: Reduction, dim: int | Sequence[int] | None = None) -> Self:
        """Reduce each entry over batch dimensions, and keep the constants.

        - Tensors and ndarrays give the same values, up to rounding. The mean and "std" of integers
          are `float64`, or `float32` on MPS, which lacks it.
        - Floats keep their dtype, except that a sum of `float16` is `float32`.
        - Long sums accumulate in `float64` on the host, so the error does not grow with the rows. A
          large offset, as in timestamps, does not disturb "std".
        - Large arrays are read in blocks, so a mapped file needs under 100 MB beyond the result. An
          array is reduced whole if it needs a gradient, is being traced, or is a subclass.

        For statistics per channel, make the pixels batch dimensions too, as in the example.

        Args:
            op: "sum", "mean", "std" (with Bessel's correction), "min", "max", "any" or "all".
            dim: The batch dimension or dimensions to reduce. The default is all.

        Returns:
            A batch of the same class, without those dimensions.

        Raises:
            TypeError: An entry is not numbers, or is ragged. `Ragged.reduce` gives a result per
                row.
            ValueError: "min" or "max" has no rows, or an integer sum does not fit 64 bits. Compiled
                code and CUDA fail an assertion instead.

        Examples:
            >>> NestedBatch(x=torch.tensor([1.0, 3.0])).reduce("mean")["x"]
            tensor(2.)
            >>> images = NestedBatch(image=torch.arange(3.0).view(3, 1, 1).expand(8, 3, 4, 4))
            >>> images.with_batch_size((8, 3, 4, 4)).reduce("mean", (0, 2, 3))["image"]
            tensor([0., 1., 2.])
        """
        return arithmetic.reduce(self, op, dim)

    # Files

    def save(self, path: FilePath) -> None:
        """Write the batch to one safetensors file.

        A file holds dense arrays of every dtype, ragged rows, constants and structures. A list
        column may hold None, numbers, strings, bytes, paths, enums, dates, times, decimals, UUIDs,
        arrays, lists, tuples, sets, dicts and batches. Tensors come back on the host, without
        gradients. Subclasses of list or dict, such as a `Counter`, come back as plain ones.

        An old file is replaced only once the new one is on disk. So a kill or a full disk leaves
        the old file whole, although a kill may leave a `.tdict-*.tmp` file. A batch that is mapped
        from the old file keeps its data. Its writes do not reach the new file, and its `flush`
        reports that.

        Args:
            path: The file's name. Its folder must exist.

        Raises:
            TypeError: An entry holds any other object. Nothing is written.
            PermissionError: The old file is read-only, or it is mapped on Windows.
            OSError: The file cannot be written.

        Examples:
            >>> batch = NestedBatch(x=torch.ones(2), name=["a", "b"])
            >>> batch.save("batch.safetensors")
            >>> NestedBatch.load("batch.safetensors") == batch
            True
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
        """Open a saved batch, or any safetensors file as a flat batch.

        Loading never unpickles, imports or calls anything that the file names. So a namedtuple or
        dataclass comes back as a stand-in class with the same name and members, unless a typed
        field declares the real one. An enum or a registered type must already be defined. Another
        program's `__metadata__` is not loaded. Read it with `safetensors.safe_open`.

        In a mapped file:

        - List columns are read whole, except that with True, cells that hold bytes or arrays are
          read as they are used. With "r+" a write to a list column is refused, so use a fixed-width
          string array. Setting a key changes only the batch, so `flush` then raises.
        - A ragged entry's offsets are checked as its rows are read, so damage there raises at that
          time.
        - DataLoader workers map the same file, and receive only the pages that you changed. Outside
          Linux, a batch opened with `mmap=True` is copied to spawned workers.
        - "r+" takes the disk space for the whole file at once, or raises `OSError`. Where the
          system cannot reserve space, as on macOS, it only checks for it, and a disk that fills
          later kills the process. So does a file that another program truncates.
        - Arrays that another program left unaligned are read into memory, with a warning. Many
          published models are like that. `load` and `save` such a file once, to get a copy that
          maps.
        - Files over 1 GiB are mapped without read-ahead, which suits random rows more than a first
          scan.

        Args:
            path: The file's name.
            mmap: False reads everything now. True reads arrays as they are used, and keeps writes
                private to the process. With "r+", writes reach the file and other processes.
            keys: The keys and paths of the only entries to read.
            device: Where to move the result, as `to` does.

        Returns:
            A batch of this class, checked if it is typed. With `keys`, a plain `NestedBatch`.

        Raises:
            ValueError: The file is damaged, is not safetensors, or is from a newer release.
            KeyError: The file lacks one of `keys`.
            OSError: The file cannot be opened.

        Examples:
            >>> NestedBatch(x=torch.arange(3), name=list("abc")).save("batch.safetensors")
            >>> NestedBatch.load("batch.safetensors", mmap=True, keys=["x"]).to_dict()
            {'x': tensor([0, 1, 2])}
        """
        loaded = loading.load(path, mmap, keys, device)
        batch = as_class(cls, loaded, "loaded") if keys is None else _as_nested_batch(loaded)
        batch = batch if device is None else batch.to(device)
        if mmap == "r+":
            loading.record_file_entries(batch)
        return batch

    @classmethod
    def allocate(cls, path: FilePath, like: Mapping[str, object], batch_size: BatchSize) -> Self:
        """Make a file of zeroed rows, and map it for writing.

        The file takes all its disk space at once, so that a later write cannot run out.

        Args:
            path: The name of a file that does not exist yet.
            like: One sample, which gives the keys, dtypes and shapes. For text, give it a
                fixed-width string array, such as `np.zeros((), "U16")`.
            batch_size: The batch size of the file.

        Returns:
            The batch that `load(path, mmap="r+")` gives.

        Raises:
            FileExistsError: There is a file at `path`.
            OSError: The disk has too little space. No file is left behind.
            TypeError: An entry would be a list column or ragged. For those, use
                `tdict.data.ShardWriter`.

        Examples:
            >>> frames = NestedBatch.allocate("frames.safetensors", {"frame": torch.zeros(2)}, 1000)
            >>> frames[5] = {"frame": torch.ones(2)}
            >>> NestedBatch.load("frames.safetensors")[5]["frame"]
            tensor([1., 1.])
        """
        sample = as_class(cls, with_batch_size(as_batch(like, NO_ROWS), NO_ROWS), "loaded")
        saving.save_zeros(sample, as_shape(batch_size), path)
        try:
            return cls.load(path, mmap="r+")
        except OSError:
            os.remove(path)
            raise

    def flush(self) -> None:
        """Wait until the writes to a batch that was opened with `mmap="r+"` are on disk.

        Raises:
            ValueError: The batch writes to no file, the file has since been replaced or deleted,
                or an entry has been added, replaced or deleted. `save` stores such a batch.

        Examples:
            >>> data = NestedBatch.allocate("data.safetensors", {"x": 0.0}, 10)
            >>> data[0] = {"x": 1.0}
            >>> data.flush()
        """
        loading.flush(self)

    @attributes.unless_key
    def state_dict(self) -> dict[str, Any]:
        """Return a detached copy as nested dicts, for `torch.distributed.checkpoint`.

        If the batch has a key called "state_dict", this attribute is that entry instead.

        Returns:
            The state that `load_state_dict` takes.

        Examples:
            >>> NestedBatch(score=torch.ones(2)).state_dict()["score"]
            tensor([1., 1.])
        """
        return checkpoints.state_dict(self)

    @attributes.unless_key
    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Take a copy of the values in a state.

        They are written in place if all sizes and dtypes match, and otherwise replace the entries.
        A key called "load_state_dict" hides this method.

        Args:
            state: The result of `state_dict` on a batch with the same keys.

        Raises:
            KeyError: The keys differ.
            ValueError: This batch is nested in another, and its size would change.

        Examples:
            >>> best = NestedBatch(score=torch.zeros(2), name=[None, None])
            >>> best.load_state_dict(NestedBatch(score=torch.ones(2), name=["a", "b"]).state_dict())
            >>> best.to_dict()
            {'score': tensor([1., 1.]), 'name': ['a', 'b']}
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
        cls, batch: Mapping[str, object] | None, src: int = 0, *, group: Group = None
    ) -> Self:
        """Return one rank's batch on every rank.

        These rules hold for all six calls between ranks. The examples run in a group of one rank.

        - A batch takes two transfers, however many entries it has. It arrives packed, without
          gradients.
        - Tensors from a GPU arrive on the receiver's current GPU, and the rest on the host. On the
          way they lie on the current GPU for NCCL, and otherwise where torch's object collectives
          put theirs.
        - If one rank cannot send its batch, all raise, and none is left waiting.
        - Keys, shapes and Python objects travel as a pickle. Use these calls among ranks that you
          trust.

        Args:
            batch: The batch to send. The other ranks may pass None.
            src: The global rank of the sender.
            group: A process group. The default has all ranks.

        Returns:
            The sender's batch, as this class.

        Raises:
            TypeError: An entry is a sharded `DTensor`. Send its `full_tensor()` or `to_local()`.
            ValueError: This rank is not in `group`.

        Examples:
            >>> is_first = torch.distributed.get_rank() == 0
            >>> NestedBatch.broadcast({"name": ["a", "b"]} if is_first else None)["name"]
            ['a', 'b']
        """
        return as_class(cls, collectives.broadcast(batch, src, group), "loaded")

    @classmethod
    def scatter(
        cls,
        batch: Mapping[str, object] | Sequence[Mapping[str, object]] | None,
        src: int = 0,
        *,
        group: Group = None,
    ) -> Self:
        """Divide one rank's rows among the ranks, by the rules of `broadcast`.

        Args:
            batch: A batch, which is cut into shares that differ by one row at most. Or a list with
                one batch for each rank. The other ranks may pass None.
            src: The global rank of the sender.
            group: A process group. The default has all ranks.

        Returns:
            This rank's share, which may have no rows.

        Raises:
            ValueError: The list does not have one batch for each rank.

        Examples:
            >>> is_first = torch.distributed.get_rank() == 0
            >>> NestedBatch.scatter({"name": ["a", "b"]} if is_first else None)["name"]
            ['a', 'b']
        """
        return as_class(cls, collectives.scatter(batch, src, group), "loaded")

    def send(self, dst: int, *, group: Group = None) -> None:
        """Send this batch to a rank that calls `recv`, by the rules of `broadcast`.

        Args:
            dst: The global rank of the receiver.
            group: A process group. The default has all ranks.

        Examples:
            >>> if torch.distributed.get_rank() == 1:
            ...     NestedBatch(name=["a", "b"]).send(0)
        """
        collectives.send(self, dst, group)

    @classmethod
    def recv(cls, src: int, *, group: Group = None) -> Self:
        """Wait for the batch that another rank sends with `send`.

        Args:
            src: The global rank of the sender.
            group: A process group. The default has all ranks.

        Returns:
            The sender's batch, as this class.

        Examples:
            >>> if torch.distributed.get_rank() == 0:
            ...     others = range(1, torch.distributed.get_world_size())
            ...     batches = [NestedBatch.recv(src) for src in others]
        """
        return as_class(cls, collectives.recv(src, group), "loaded")

    def all_gather(self, *, group: Group = None) -> Self:
        """Return the rows of all ranks, by the rules of `broadcast`.

        Ranks may hold different numbers of rows. A rank with no data may use `NestedBatch()`, or a
        batch of no rows with any keys and dtypes. It gets the same result as the others.

        Args:
            group: A process group. The default has all ranks.

        Returns:
            The ranks' batches, joined in rank order. Samples are stacked.

        Raises:
            ValueError: The ranks' keys, row shapes or constants differ. All ranks raise.

        Examples:
            >>> NestedBatch(name=[f"rank {torch.distributed.get_rank()}"]).all_gather()["name"]
            ['rank 0']
        """
        return as_class(type(self), collectives.all_gather(self, group), "rebuilt")

    def all_reduce(self, op: collectives.ReduceOp = "sum", *, group: Group = None) -> Self:
        """Combine the batches of all ranks element by element, by the rules of `broadcast`.

        It takes numeric arrays, a sample's numbers, and equal constants. It works in 32 or 64 bits,
        with one more transfer for each of at most four dtypes, and casts back. As in `reduce`, a
        mean of integers is `float64`, and a sum of `float16` is `float32`. A NaN on any rank gives
        NaN, also for "min" and "max".

        A rank with no data may use `NestedBatch()`, or a batch of no rows. It is left out, also
        from a mean's count, and gets the same result as the others. That takes two more transfers.

        Args:
            op: "sum", "mean", "min" or "max".
            group: A process group. The default has all ranks.

        Returns:
            A new batch of the same size and class.

        Raises:
            ValueError: The ranks' keys, dtypes, shapes or constants differ, or an integer sum does
                not fit its dtype. All ranks raise.
            TypeError: An entry is not numbers.

        Examples:
            >>> NestedBatch(loss=0.5, correct=3).all_reduce("sum").to_dict()
            {'loss': tensor(0.5000), 'correct': tensor(3)}
        """
        return as_class(type(self), collectives.all_reduce(self, op, group), "rebuilt")

    # torch and NumPy

    _tensors_for_sharding = property(construct.list_tensors)  # how DDP and FSDP find the tensors

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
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
