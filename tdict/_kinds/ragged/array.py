"""The public `Ragged`, and the functions that build one. `storage.py` has its representation."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Final,
    Generic,
    Literal,
    NoReturn,
    Protocol,
    TypeAlias,
    TypedDict,
    cast,
    overload,
)

import numpy as np
import torch
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Self, TypeVar, Unpack

from ..._arrays.backend import (
    Array,
    Ndarray,
    check_unmasked,
    detach_array,
    device_of,
    is_array,
    is_numeric,
    is_tensor,
    to_device,
    to_library_of,
    to_ndarray,
    to_tensor,
)
from ..._arrays.devices import await_upload
from ..._arrays.dtypes import NUMPY_DTYPES, is_number, torch_dtype
from ..._arrays.reductions import (
    BLOCK_SIZE,
    REDUCTIONS,
    Reduction,
    allocate_result,
    can_split,
    reduce_segments,
    reduce_segments_in_blocks,
)
from ..._arrays.segments import element_index, offsets_of
from ..._arrays.torch_private import assert_later, new_jagged, outside_graphs
from ..._tree.coerce import coerce
from ..._tree.errors import check_choice, hints_by_name
from ..._tree.kind import Join
from ..._tree.node import NO_ROWS, untyped
from ..._tree.values import (
    as_ndarray,
    check_lists,
    describe,
    read_table_column,
    same,
    summary,
    types_of,
)
from ..column_storage import nest
from . import indexing, operations
from .operations import TORCH_FUNCTIONS, combine, equals_text
from .storage import TEXT, RaggedStorage, as_rows, decode_text
from .unpacked import UnpackedRagged, as_unpacked, row_join

# What to write instead of the methods and torch functions that a `Ragged` lacks.
#
# The tests run every hint, on tensors and on ndarrays.

_VALUES: Final = "torch.as_tensor(rows.values)"
# Each key is one or more names. In the code, NAME stands for the name that was asked for.
_TABLE: Final = {
    "shape size": "rows.lengths  # or len(rows), or rows.values.shape",
    "flatten ravel": "rows.values",
    "view reshape": "rows.to_padded(0).reshape(-1)  # or name this entry in the collator's pad=",
    "sum mean std min max any all": 'rows.reduce("NAME")  # of each row. Or rows.values.NAME()',
    "argmin argmax": "[row.NAME() for row in rows]",
    "cumsum": "Ragged([row.cumsum(0) for row in rows])",
    "float int double half bfloat16 long bool": "rows.to(torch.NAME)",
    "astype": "rows.to(dtype)",
    "cpu cuda": 'rows.to("NAME")',
    "numpy": 'NestedBatch(x=rows).numpy()["x"]',
    "clone copy": "rows.to(copy=True)",
    "abs exp log sqrt sigmoid tanh isnan isfinite": "torch.NAME(rows)",
    "clip": "rows.clamp(low, high)",
    "masked_fill masked_fill_": "rows = torch.where(mask, value, rows)",
    "eq ne lt le gt ge": "torch.NAME(rows, other)",
    "equal": "rows == other  # one bool, for which NaN equals NaN",
    "allclose": "NestedBatch(x=rows).allclose(NestedBatch(x=other))",
    "stack": 'NestedBatch.stack([NestedBatch(x=rows), NestedBatch(x=other)])["x"]',
}
HINTS: Final = hints_by_name(_TABLE)
_ANY_FUNCTION: Final = (
    f"For a function f of each element, write rows.with_values(f({_VALUES}))\n"
    "For a function of each row, write Ragged([f(torch.as_tensor(row)) for row in rows])"
)


class Missing:
    """A class attribute that raises AttributeError with its hint when it is read."""

    def __init__(self, name: str) -> None:
        self.message = f"a Ragged has no attribute {name!r}. Instead, write {HINTS[name]}"

    def __get__(self, rows: object, owner: object = None) -> NoReturn:
        raise AttributeError(self.message)


class HidesHints(type):
    """A metaclass that keeps the attributes that only give a hint out of `dir` of the class."""

    def __dir__(cls) -> list[str]:
        return [name for name in super().__dir__() if name not in HINTS]


class ClassOnly:
    """Wraps a static or class method, so that a call on an instance, which it would ignore, raises.

    In `message`, `{0}` stands for the name of the class.
    """

    def __init__(self, method: Any, message: str) -> None:
        self._method, self._message = method, message

    def __get__(self, instance: object, cls: type) -> object:
        return self._method.__get__(None, cls) if instance is None else partial(self._refuse, cls)

    def _refuse(self, cls: type, /, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(self._message.format(cls.__name__))


CAT_ON_CLASS: Final = (
    "cat joins only the items it is given. Instead of a.cat([b]), write {0}.cat([a, b])"
)

# The type of one row: a tensor, an ndarray or a string.
R = TypeVar("R", default=Tensor)
L = TypeVar("L", Tensor, Ndarray)
PerRow: TypeAlias = Tensor | Ndarray | Sequence[int]
Bound: TypeAlias = int | PerRow | None
Operand: TypeAlias = "complex | np.number[Any] | Array | Ragged[Any]"

# `reduce` reads the bounds of this many rows at a time. A row needs about ten int64 temporaries.
_ROWS_AT_ONCE: Final = 1 << 16


class _ArrayField:
    """A descriptor for type checkers: an array of the rows' library, or an ndarray for text."""

    if TYPE_CHECKING:

        @overload
        def __get__(self, ragged: Ragged[str], owner: object = None) -> Ndarray: ...
        @overload
        def __get__(self, ragged: Ragged[R], owner: object = None) -> R: ...
        def __get__(self, ragged: object, owner: object = None) -> object: ...


class PadKeywords(TypedDict, total=False):
    """The types of the keywords of `Ragged.to_padded`."""

    dim: int | Sequence[int]
    side: Literal["right", "left"]
    length: int | Sequence[int] | None
    multiple_of: int | Sequence[int] | None
    truncate: Literal["right", "left"] | None


class _Pad(Protocol):
    """Stands for `Pad` in annotations, since this layer cannot import it."""

    @property
    def value(self) -> object: ...
    @property
    def truncate(self) -> object: ...


def _operator(
    fn: Callable[..., Array], *, reflected: bool = False
) -> Callable[[Ragged[R], Operand], Ragged[R]]:
    """Return the method for the binary operator `fn`, or for its `reflected` form."""
    if reflected:
        return lambda rows, other: combine(fn, rows, other, rows)
    return lambda rows, other: combine(fn, rows, rows, other)


def _unary(fn: Callable[..., Array]) -> Callable[[Ragged[R]], Ragged[R]]:
    return lambda rows: combine(fn, rows, rows)


class Ragged(RaggedStorage, Generic[R], metaclass=HidesHints):
    """Rows of different lengths, held in one array.

    All rows share a dtype and a trailing shape. They differ only in their first dimension, which is
    their *length*. A row may be empty. The *values* are the elements of all rows, back to back, so
    row `i` is `values[offsets[i]:offsets[i + 1]]`.

    - The values are an ndarray if the rows are ndarrays, strings, or the lists of a table column.
      Otherwise the values are a tensor. `batch.to_torch()` converts numeric ndarrays.
    - Python floats become `float32`, or `float64` if that would round one of 2^24 or more.
    - Strings are held as UTF-8, so their lengths count bytes.
    - If all rows are empty lists, the dtype is `int64`. A join or an `append` then takes the dtype
      of the other rows, so a buffer can start from `NestedBatch(ids=Ragged([]))`.
    - Indexing, `cat`, `slice_rows` and the operators do no Python work per row, and carry
      gradients. They wait for a GPU only to read a mask or an index that is on the GPU.
    - A `Ragged` lacks most tensor methods, such as `sum` and `clone`. The error says what to write.

    In a batch, a `Ragged` may have any number of batch dimensions. Every operation but
    `batch.reduce` works on it:

    - `batch[i]` gives the row as a plain array or string. `stack` makes a `Ragged` of such samples.
    - `apply` calls its function once, on the values of all rows. The function must keep the number
      of elements. Text is left as it is.
    - In arithmetic, a weight for each row applies to every element of that row.
    - A row write must keep the row's length. `with_rows`, `append` and `extend` take any length.
    - The rows that `new_zeros`, `resize_` and `pad_stack` add are empty.
    - In `cat` and `stack`, dense rows and lists become ragged if another item is ragged. An item
      with None makes the entry a list column, unless you pass `fill={key: []}`.
    - In a pytree, the values are the leaf, and the lengths are part of the treespec.

    In a typed batch, annotate the field as `Ragged`, `Ragged[np.ndarray]` or `Ragged[str]`. The
    field's `Spec` describes the dimensions after the ragged one.

    Args:
        rows: An iterable of tensors, ndarrays, lists of numbers or strings, which are copied. It
            may also be one dense array, a jagged tensor, a table column or another `Ragged`, whose
            memory is shared where possible.

    Raises:
        TypeError: `rows` is one string or a mapping, a row is not a sequence of numbers or a
            string, or the rows mix integer and floating arrays.
        ValueError: The rows differ in their trailing shape, or mix text and numbers.

    Examples:
        >>> ids = Ragged([[5, 6, 7], [8]])
        >>> ids.values, ids.lengths, ids.offsets
        (tensor([5, 6, 7, 8]), tensor([3, 1]), tensor([0, 3, 4]))
        >>> NestedBatch(ids=ids, reward=torch.ones(2))[[1, 0]]["ids"].values
        tensor([8, 5, 6, 7])
    """

    _pad: ClassVar[Callable[..., object]]  # `to_padded`, which a higher layer supplies

    @overload
    def __init__(self: Ragged[Tensor], rows: Tensor | Iterable[Tensor]) -> None: ...
    @overload
    def __init__(self: Ragged[Ndarray], rows: Iterable[Ndarray]) -> None: ...
    @overload
    def __init__(self: Ragged[str], rows: Iterable[str]) -> None: ...
    @overload
    def __init__(self: Ragged[Tensor], rows: Iterable[Sequence[object]]) -> None: ...
    def __init__(self, rows: Iterable[object]) -> None:
        rows = read_table_column(rows)
        if isinstance(rows, (str, bytes, Mapping)) or not isinstance(rows, Iterable):
            raise TypeError(
                f"expected a list of rows, got {describe(rows)}. Put one row in a list, or pick "
                "one key of a mapping"
            )
        stored = coerce(rows, NO_ROWS) if isinstance(rows, (Tensor, Ragged)) else rows
        if is_numeric(stored) and stored.ndim > 1:
            stored = from_dense(stored, 1)
        source = stored._as_plain() if isinstance(stored, Ragged) else from_rows(list(rows))
        vars(self).update(vars(source))

    @overload
    @staticmethod
    def from_lengths(values: L, lengths: PerRow, *, text: Literal[False] = False) -> Ragged[L]: ...
    @overload
    @staticmethod
    def from_lengths(values: Array, lengths: PerRow, *, text: Literal[True]) -> Ragged[str]: ...
    @staticmethod
    def from_lengths(values: Array, lengths: PerRow, *, text: bool = False) -> Ragged[Any]:
        """Split `values` into rows of the given `lengths`, without a copy.

        `values` may be a mapped array, so the rows need not fit in memory.

        Args:
            values: A numeric tensor or ndarray, which is split along its first dimension.
            lengths: The length of each row. If `lengths` has several dimensions, they become the
                batch dimensions.
            text: Whether the rows are strings. `values` must then be their UTF-8 bytes, as a flat
                `uint8` array.

        Returns:
            A `Ragged` that shares the memory of `values`.

        Raises:
            TypeError: `values` is not such an array, or `lengths` are not integers.
            ValueError: A length is negative, or the lengths do not add up to `len(values)`.

        Examples:
            >>> Ragged.from_lengths(torch.arange(5), [2, 0, 3]).tolist()
            [[0, 1], [], [2, 3, 4]]
        """
        if not (is_numeric(values) and values.ndim):
            raise TypeError(f"expected an array of numbers for the values, got {describe(values)}")
        check_unmasked(values)
        if text and not _are_bytes(values):
            raise TypeError(f"expected text as a flat uint8 array, got {describe(values)}")
        values = to_ndarray(values).view(TEXT) if text else values
        sizes = to_ndarray(lengths) if is_array(lengths) else as_ndarray(lengths)
        if not sizes.ndim or (sizes.size and sizes.dtype.kind not in "iu"):
            raise TypeError(f"expected an integer length for each row, got {describe(lengths)}")
        return from_offsets(values, checked_offsets(sizes, len(values)), Size(sizes.shape))

    @overload
    @staticmethod
    def cat(items: Iterable[Ragged[str] | str], dim: int = 0) -> Ragged[str]: ...
    @overload
    @staticmethod
    def cat(items: Iterable[Ragged[Tensor] | Tensor | complex], dim: int = 0) -> Ragged[Tensor]: ...  # type: ignore[overload-overlap]
    @overload
    @staticmethod
    def cat(
        items: Iterable[Ragged[Ndarray] | Ndarray | complex], dim: int = 0
    ) -> Ragged[Ndarray]: ...
    @overload
    @staticmethod
    def cat(items: Iterable[object], dim: int = 0) -> Ragged[Any]: ...
    @staticmethod
    def cat(items: Iterable[object], dim: int = 0) -> Ragged[Any]:
        """Join `items` row by row, or into more rows.

        `torch.cat` does the same for `Ragged` and tensor items, but refuses numbers and strings.

        Args:
            items: Each item is a `Ragged`, a jagged tensor, a list of rows, or a dense array of
                shape `(rows, length, ...)`. In a join row by row, an item may also be a number,
                which becomes one element of each row. For text, it may be a string.
            dim: With 0, the result has the rows of all items. With 1, row `i` of the result is row
                `i` of each item in turn. `dim` counts the batch dimensions, then the ragged one,
                and then the trailing ones. So with two batch dimensions, `dim=2` joins row by row.

        Returns:
            A new `Ragged`.

        Raises:
            ValueError: No item has rows, the items' shapes do not match, or a number does not fit
                the dtype.
            TypeError: The items mix integer and floating arrays, or an item is a number and `dim`
                is not the ragged dimension. Also if you call `cat` on an instance.
            IndexError: `dim` is out of range.

        Examples:
            >>> prompt, response = Ragged([[5, 6], []]), Ragged([[7], [8, 9]])
            >>> Ragged.cat([prompt, response, 0], dim=1).tolist()
            [[5, 6, 7, 0], [8, 9, 0]]
            >>> Ragged.cat([prompt, response]).tolist()
            [[5, 6], [], [7], [8, 9]]
        """
        if isinstance(items, Ragged) or is_array(items):
            raise TypeError(f"expected a list of items, got {describe(items)}. Put it in a list")
        parts = [
            Ragged(item) if isinstance(item, list) and not (item and is_number(item[0])) else item
            for item in items
        ]
        if all(as_rows(part) is None for part in parts):
            parts = [from_dense(p, 1) if is_numeric(p) and p.ndim > 1 else p for p in parts]
        return cast(AnyRagged, operations.cat(parts, dim))

    if TYPE_CHECKING:
        values = _ArrayField()
        lengths = _ArrayField()
        offsets = _ArrayField()
    else:
        cat = ClassOnly(cat, CAT_ON_CLASS)

        def __setitem__(self, index: object, value: object) -> NoReturn:
            raise TypeError(
                "a Ragged takes no assignment to an index. For new elements where a mask is true, "
                "write rows = torch.where(mask, value, rows)\nTo replace whole rows, put the "
                "Ragged in a batch and call with_rows"
            )

        @property
        def values(self) -> Array:
            """The elements of all rows, back to back.

            For text, `values` is an ndarray of `uint8`.

            `values` is a view only if the rows lie back to back in memory. After you skip, reorder
            or cut rows, as in `rows[::2]`, `rows[:, :2]` or `slice_rows`, each read makes a copy.
            A write to that copy is lost. Write through the batch, or make new rows with
            `torch.where`.

            Examples:
                >>> Ragged([[5, 6, 7], [], [8]]).values
                tensor([5, 6, 7, 8])
            """
            values = self._packed()[0]
            return values.view(np.uint8) if self._is_text else values

        @property
        def lengths(self) -> Array:
            """The length of each row, as a new `int64` array in the shape of the batch size.

            The array has the library and the device of `values`. Text counts bytes.

            Examples:
                >>> Ragged([[5, 6, 7], [], [8]]).lengths
                tensor([3, 0, 1])
                >>> Ragged(["né"]).lengths
                array([3])
            """
            return to_library_of(self._values, self._lengths())

        @property
        def offsets(self) -> Array:
            """Where each row starts in `values`, followed by where the last row ends.

            This is a new, flat `int64` array with the library and the device of `values`.

            Examples:
                >>> Ragged([[5, 6, 7], [], [8]]).offsets
                tensor([0, 3, 3, 4])
            """
            return to_library_of(self._values, offsets_of(self._lengths()))

    @property
    def dtype(self) -> Any:
        """The dtype of `values`, which is NumPy's for ndarrays, and `uint8` for text.

        Examples:
            >>> Ragged([[0.5]]).dtype, Ragged(["a"]).dtype
            (torch.float32, dtype('uint8'))
        """
        return np.dtype(np.uint8) if self._is_text else self._values.dtype

    @property
    def device(self) -> torch.device:
        """The device of `values`, which is the CPU for ndarrays and text.

        Examples:
            >>> Ragged([[5, 6], [7]]).device
            device(type='cpu')
        """
        return device_of(self._values)

    @property
    def max_length(self) -> int:
        """The length of the longest row, or 0 if there are no rows.

        A copy of the lengths stays on the host, so reading `max_length` never waits for a GPU.

        Examples:
            >>> Ragged([[5, 6, 7], [], [8]]).max_length
            3
        """
        return int(self._lengths().max(initial=0))

    @overload
    def positions(self: Ragged[str]) -> Ndarray: ...
    @overload
    def positions(self) -> R: ...
    def positions(self) -> object:
        """Return the index of each element within its row.

        These are the position ids for a model that takes packed rows.

        Returns:
            A new `int64` array with the length, the library and the device of `values`.

        Examples:
            >>> Ragged([[5, 6, 7], [], [8, 9]]).positions()
            tensor([0, 1, 2, 0, 1])
        """
        offsets = offsets_of(self._lengths())
        return to_library_of(self._values, element_index(np.zeros_like(offsets[1:]), offsets))

    @overload
    def with_values(self: Ragged[str], values: Array) -> Ragged[Any]: ...
    @overload
    def with_values(self, values: L) -> Ragged[L]: ...
    def with_values(self, values: Array) -> Ragged[Any]:
        """Return rows of the same lengths that hold other `values`.

        Use `rows.with_values(f(rows.values))` to apply any function `f` to the elements.

        Args:
            values: An array that is as long as `rows.values`. It may have any numeric dtype and
                trailing shape. Text stays text if `values` is flat and `uint8`.

        Returns:
            A `Ragged` that shares the memory of `values`.

        Raises:
            ValueError: `values` is not a numeric array of that length. In compiled code, a wrong
                length is a RuntimeError.

        Examples:
            >>> ids = Ragged([[5, 6, 7], [8]])
            >>> ids.with_values(ids.values.clamp(max=6)).tolist()
            [[5, 6, 6], [6]]
            >>> ids.with_values(torch.nn.Embedding(10, 4)(ids.values))[0].shape
            torch.Size([3, 4])
        """
        offsets = self._packed_offsets()
        # Dynamo's NumPy finds every array unequal to a symbolic size, but a tensor compares well.
        total = torch.from_numpy(offsets)[-1] if is_dynamo_compiling() else offsets[-1]
        problem = "with_values expected one value for each element"
        if not (is_numeric(values) and values.ndim and _holds(total == len(values), problem)):
            raise ValueError(
                f"expected an array of {offsets[-1]} elements, one for each in the rows, got "
                f"{describe(values)}. For other lengths, use Ragged.from_lengths"
            )
        check_unmasked(values)
        if self._is_text and _are_bytes(values):
            values = to_ndarray(values).view(TEXT)
        return self._with_packed(values, offsets)._as_plain()

    def slice_rows(self, start: Bound = None, stop: Bound = None) -> Ragged[R]:
        """Return `row[start:stop]` of each row, where the bounds may differ between rows.

        As in Python, a negative bound counts from the row's end, and a bound beyond the row is
        clamped.

        Args:
            start: An int, one int for each row, or None for the start of the row.
            stop: An int, one int for each row, or None for the end of the row.

        Returns:
            A view of the rows.

        Raises:
            TypeError: A bound is not an integer. Also if the rows are text, since a slice could cut
                a character.
            ValueError: An array of bounds does not have one int for each row.

        Examples:
            >>> Ragged([[5, 6, 7], [8, 9]]).slice_rows(start=[1, 0], stop=-1).tolist()
            [[6], [8]]
        """
        sliced = indexing.slice_rows(self._as_plain(), start, stop)
        sliced._is_elementwise = self._is_elementwise
        return cast(Ragged[R], sliced)

    def to(self, *args: Any, **options: Any) -> Ragged[Any]:
        """Return the rows with their values moved to a device, or cast to a dtype.

        ndarrays become tensors, unless you pass only a dtype that NumPy has. Text stays on the
        host.

        Args:
            args: A device, a dtype or both, as for `Tensor.to`. The dtype may also be NumPy's.
            options: The keywords of `Tensor.to`, such as `non_blocking`. `copy=True` clones the
                rows.

        Returns:
            A `Ragged` of the same lengths. It is this one if the values are a tensor that needs no
            change.

        Raises:
            TypeError: The rows are text, and a dtype is given.

        Examples:
            >>> Ragged([[5, 6], [7]]).to(torch.float32).values
            tensor([5., 6., 7.])
            >>> Ragged([np.arange(2)]).to(np.uint16).values
            array([0, 1], dtype=uint16)
        """
        args = tuple(map(_with_torch_dtype, args))
        options = {name: _with_torch_dtype(option) for name, option in options.items()}
        given = [*args, *[options[name] for name in options.keys() - {"copy", "non_blocking"}]]
        dtypes = [arg for arg in given if isinstance(arg, torch.dtype)]
        if self._is_text and not dtypes:
            return self._with_packed(*self._gathered()) if options.get("copy") else self
        values = self._numbers("cast")
        if any(str(getattr(arg, "device", arg)).startswith("mps") for arg in given):
            # A queued copy could outlive `values`, which may be a temporary.
            flags = [arg for arg in args if isinstance(arg, bool)]
            args = tuple(arg for arg in args if not isinstance(arg, bool))
            options = {"copy": any(flags[1:]), **options, "non_blocking": False}
        moved: Array = to_tensor(values).to(*args, **options)
        if moved is values and not options.get("copy"):
            return self
        if not is_tensor(values) and len(dtypes) == len(given) and moved.dtype in NUMPY_DTYPES:
            moved = to_ndarray(moved)
        return self.with_values(moved)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Ragged[R]:
        """Return the rows with each element limited to a range, as `torch.clamp` does.

        Other functions of each element are called through torch, as in `torch.exp(rows)`.

        Args:
            min: The lower limit: a number, one value for each row, rows of these lengths, or None.
            max: The upper limit, likewise.

        Returns:
            New rows of the same lengths.

        Examples:
            >>> Ragged([[1, 5], [9]]).clamp(2, 6).tolist()
            [[2, 5], [6]]
        """
        # torch takes two numbers or two tensors, and not one of each, so the limits come in turn.
        clamp = partial(operations.call_elementwise, torch.clamp)
        above = self if min is None and max is not None else clamp(self, min)
        return cast(Ragged[R], above if max is None else clamp(above, max=max))

    def detach(self) -> Ragged[R]:
        """Return the same rows, cut off from the graph of gradients.

        Returns:
            Rows that share this memory.

        Examples:
            >>> Ragged([torch.ones(2, requires_grad=True)]).detach().values.requires_grad
            False
        """
        view = self._view(self._starts, self._stops, detach_array(self._values))
        view._offsets = self._offsets
        return view

    def to_padded(self, value: complex | _Pad = 0, **options: Unpack[PadKeywords]) -> R:
        """Return the rows as one dense array, padded to the same length.

        For a mask as well, put the rows in a batch and call the batch's `to_padded`.

        Args:
            value: The number that fills the padding, or a `Pad`.
            dim: The dimension of one row to pad, or several. The default is 0, the ragged one.
            side: Where the padding goes: "right", which is the default, or "left".
            length: The size to pad to. The default is the length of the longest row.
            multiple_of: Rounds that size up to a multiple of this number.
            truncate: The side to cut from a row that is longer than `length`: "right" or "left".

        Returns:
            A tensor, or an ndarray if the values are one.

        Raises:
            ValueError: The dtype cannot hold `value`, or a row is longer than `length` and
                `truncate` is not set.
            TypeError: The rows are text, or a mask is asked for.

        Examples:
            >>> Ragged([[5, 6], [7]]).to_padded(-100, side="left")
            tensor([[   5,    6],
                    [-100,    7]])
        """
        return cast(R, outside_graphs(Ragged._pad)(self, value, options))

    def reduce(self, op: Reduction) -> R:
        """Reduce each row over its length.

        - An empty row has the sum 0, and its mean is NaN. "std" uses Bessel's correction, so it is
          NaN for a row with fewer than two elements.
        - The dtypes are those of a batch's `reduce`. The mean and "std" of integers are `float64`,
          and a sum of `float16` is `float32`.
        - Mapped rows are read in blocks, so they need not fit in memory.

        Args:
            op: "sum", "mean", "std", "min", "max", "any" or "all".

        Returns:
            A dense array in the library of `values`. Its shape is the batch size, followed by the
            trailing shape.

        Raises:
            ValueError: `op` is unknown, a row is empty for "min" or "max", or an integer sum does
                not fit 64 bits.
            TypeError: The rows are text.

        Examples:
            >>> Ragged([[1.0, 2.0], [], [4.0]]).reduce("mean")
            tensor([1.5000,    nan, 4.0000])
        """
        check_choice("op", op, REDUCTIONS)
        if self._needs_blocks():
            return cast(R, self._reduce_in_blocks(op))
        values, lengths = self._numbers("reduced"), self._lengths().reshape(-1)
        _check_not_empty(lengths, op, 0)
        result = reduce_segments(to_tensor(values), lengths, op)
        return cast(R, to_library_of(values, result.reshape((*self._size, *values.shape[1:]))))

    def _needs_blocks(self) -> bool:
        """Return whether the rows are too large to reduce at once, and may be split.

        Rows on a device are not split, since each block would upload its own index.
        """
        storage, count = self._values, prod(self._size)
        if torch.compiler.is_compiling() or self._is_text or self.device.type != "cpu":
            return False
        is_large = count > _ROWS_AT_ONCE or (
            max(self._lengths().sum(), count) * prod(storage.shape[1:]) > BLOCK_SIZE
        )
        return bool(is_large) and can_split(storage)

    def _reduce_in_blocks(self, op: Reduction) -> Array:
        """Do as `reduce` does, without an array as large as the values or the bounds."""
        out = allocate_result(self._values, (self._starts.size, *self._values.shape[1:]), op)
        for first in range(0, len(out), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            starts, stops = self._view(self._starts.flat[rows], self._stops.flat[rows])._bounds()
            _check_not_empty(stops - starts, op, first)
            reduce_segments_in_blocks(self._values, starts, stops, op, out[rows])
        return cast(Array, out.reshape((*self._size, *out.shape[1:])))

    def to_jagged(self) -> Tensor:
        """Return the rows as a torch jagged tensor.

        `Ragged(tensor)` converts back without a copy. A batch also holds jagged tensors as they
        are, with the same operations as for a `Ragged`:

        - The tensor may have `lengths`, and its ragged dimension need not be the first of a row.
        - `apply` passes the whole jagged tensor to its function.
        - Two entries of a batch can be added if their rows have the same lengths, even after a
          gather, a join or pickling. To add entries of different batches, add the batches.
        - A jagged tensor has one batch dimension, and cannot hold ndarrays. So after `reshape` or
          `numpy()`, the entry reads as a `Ragged` until a jagged tensor can hold it again.
        - Reading the entry from a view that skips or cuts rows gives a copy.
        - On a GPU, the first row operation waits once, to read the offsets.

        Returns:
            A nested tensor with the layout `torch.jagged`, which shares the memory of `values`.

        Raises:
            ValueError: The rows do not have exactly one batch dimension.
            TypeError: The rows are text.

        Examples:
            >>> jagged = Ragged([[5, 6, 7], [8]]).to_jagged()
            >>> jagged.values(), jagged.offsets()
            (tensor([5, 6, 7, 8]), tensor([0, 3, 4]))
        """
        if len(self._size) != 1:
            raise ValueError(
                f"a jagged tensor has one batch dimension, and this has {tuple(self._size)}. "
                "flatten() the batch first"
            )
        return wrap_jagged(to_tensor(self._numbers("a jagged tensor")), self._lengths())

    def tolist(self) -> list[Any]:
        """Return the rows as Python lists, or as strings.

        Returns:
            A list with one item for each row. With several batch dimensions, the lists are nested.

        Examples:
            >>> Ragged([[5, 6], []]).tolist(), Ragged(["a cat", "né"]).tolist()
            ([[5, 6], []], ['a cat', 'né'])
        """
        values = self._packed()[0]
        items = to_ndarray(values).tobytes() if self._is_text else values.tolist()
        rows = [items[a:b] for a, b in pairwise(offsets_of(self._lengths()).tolist())]
        cells = [decode_text(row) if isinstance(row, bytes) else row for row in rows]
        return cast(list[object], nest(cells, self._size))

    def __len__(self) -> int:
        """Return the number of rows.

        Returns:
            The size of the first batch dimension.

        Examples:
            >>> len(Ragged([[5, 6, 7], [8]]))
            2
        """
        return self._size[0]

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the rows.

        Yields:
            Each row, as an array or a string. With several batch dimensions, each is a `Ragged`.

        Examples:
            >>> list(Ragged([[5, 6], [7]]))
            [tensor([5, 6]), tensor([7])]
        """
        return (self[i] for i in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> R: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: tuple[slice, int]) -> R: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: object) -> Ragged[R]: ...
    def __getitem__(self, index: object) -> object:
        """Select rows, or elements inside the rows.

        One index beyond the batch dimensions reaches into the rows. With one batch dimension:

        - `rows[:, 1:]` takes the same slice of every row. It is a view, or with a step a copy.
        - `rows[:, -1]` takes one element of each row.
        - `rows[torch.arange(len(rows)), positions]` takes a different position from each row.
        - `rows[mask]` keeps the elements where a boolean `Ragged` of the same lengths is true.

        With two batch dimensions, write `rows[:, :, 1:]`. As for a tensor, `...` stands for all the
        leading dimensions, so `rows[..., -1]` is the last element of each row of numbers.

        A `Ragged` takes no assignment. For `rows[mask] = x`, write `torch.where(mask, x, rows)`.

        Args:
            index: Any row index that a batch takes, which one int, slice or integer array may
                follow. Or a boolean `Ragged`.

        Returns:
            An array or a string for a single row, and a dense array for positions in the rows.
            Otherwise a `Ragged`.

        Raises:
            IndexError: A row does not exist, or is too short for a position.
            ValueError: The mask has other lengths. The error names the first row that differs.
            TypeError: The mask is not boolean, or the index is one `bool`. Also if the index
                reaches into text, since it could cut a character.

        Examples:
            >>> ids = Ragged([[5, 0, 7], [8]])
            >>> ids[0], ids[:, -1]
            (tensor([5, 0, 7]), tensor([7, 8]))
            >>> ids[:, 1:].tolist(), ids[ids != 0].tolist()
            ([[0, 7], []], [[5, 7], [8]])
        """
        result = indexing.get_item(self, index)
        if self._is_elementwise and isinstance(result, Ragged):
            result._is_elementwise = True
        return result

    def __bool__(self) -> bool:
        """Return whether there are any rows.

        Returns:
            True if there is a row, even an empty one.

        Raises:
            ValueError: The rows are the result of an operator, as in `if rows > 0`. Write
                `(rows > 0).values.all()`.

        Examples:
            >>> bool(Ragged([])), bool(Ragged([[]]))
            (False, True)
        """
        if self._is_elementwise:
            raise ValueError(
                "the truth value of an elementwise result is ambiguous. Use result.values.any() or "
                '.all(), or result.reduce("any") for one flag per row'
            )
        return len(self) > 0

    @overload
    def __eq__(self: Ragged[str], other: str) -> Ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def __eq__(self, other: complex | Array) -> Ragged[R]: ...  # type: ignore[overload-overlap]
    @overload
    def __eq__(self, other: object) -> bool: ...
    def __eq__(self, other: object) -> object:
        """Compare each element with a number, or compare two `Ragged` as wholes.

        `!=` gives the opposite. To compare the elements of two `Ragged`, write `torch.eq(a, b)` or
        `torch.ne(a, b)`. `torch.lt`, `le`, `gt` and `ge` work too.

        Args:
            other: A number, an array with one value for each row, or a `Ragged`. Text can be
                compared with a string.

        Returns:
            For a number or an array, a boolean `Ragged`. For a string, an ndarray with one boolean
            for each row. For a `Ragged`, one `bool`: whether the lengths, dtypes and values all
            match. In that case NaN equals NaN, and a tensor never equals an ndarray.

        Raises:
            ValueError: An array does not have one value for each row.

        Examples:
            >>> ids = Ragged([[5, 0], [0]])
            >>> (ids == 0).tolist(), ids == Ragged([[5, 0], [0]])
            ([[False, True], [True]], True)
            >>> Ragged(["a cat", ""]) != ""
            array([ True, False])
        """
        if isinstance(other, Ragged):
            is_alike = np.array_equal(self._lengths(), other._lengths())
            return is_alike and same(self._packed()[0], other._packed()[0])
        if self._is_text:
            return equals_text(self, other) if isinstance(other, str) else NotImplemented
        return combine(operator.eq, self, self, other)

    @overload
    def __ne__(self: Ragged[str], other: str) -> Ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def __ne__(self, other: complex | Array) -> Ragged[R]: ...  # type: ignore[overload-overlap]
    @overload
    def __ne__(self, other: object) -> bool: ...
    def __ne__(self, other: object) -> object:
        equal: Any = self.__eq__(other)
        if equal is NotImplemented:
            return equal
        return not equal if type(equal) is bool else ~equal

    def __add__(self, other: Operand) -> Ragged[R]:
        """Add `other` to each element.

        These work alike: `- * / // % **`, `& | ^`, `< <= > >=`, `-rows`, `~rows`, `abs(rows)` and
        `torch.where(mask, rows, other)`.

        `torch.full_like(rows, x)`, `zeros_like` and `ones_like` give rows of the same lengths that
        hold one number. The number must fit the dtype, which `dtype=` can change.

        Integer arithmetic and `torch.where` turn `uint16` and `uint32` into `int64`, for tensors
        and ndarrays alike. Subtraction and negation also widen `uint8`, and refuse `uint64`, so a
        negative result never wraps round.

        Args:
            other: A number, an array with one value for each row, or a `Ragged` of the same
                lengths.

        Returns:
            A new `Ragged` of the same lengths.

        Raises:
            ValueError: `other` has the wrong shape, or is an int that the dtype cannot hold. If the
                lengths do not match, the error names the first row that differs.
            TypeError: The rows are text. Also if `other` is one `bool`, which is what `a == b`
                gives for two `Ragged`.

        Examples:
            >>> ids = Ragged([[5, 0], [7]])
            >>> (ids + torch.tensor([10, 100])).tolist()
            [[15, 10], [107]]
            >>> torch.where(ids > 0, ids, -100).tolist()
            [[5, -100], [7]]
        """
        return cast(Ragged[R], combine(operator.add, self, self, other))

    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, reflected=True)
    __floordiv__ = _operator(operator.floordiv)
    __rfloordiv__ = _operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __radd__ = _operator(operator.add, reflected=True)
    __mul__ = __rmul__ = _operator(operator.mul)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __xor__ = __rxor__ = _operator(operator.xor)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)

    __neg__, __abs__ = _unary(operator.neg), _unary(operator.abs)
    __invert__ = _unary(operator.invert)

    @classmethod
    def __torch_function__(
        cls, fn: object, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if fn in (torch.cat, torch.concat, torch.concatenate):
            renamed = {"tensors": "items", "axis": "dim"}
            return Ragged.cat(*args, **{renamed.get(k, k): v for k, v in kwargs.items()})
        if fn in (torch.min, torch.max) and len(args) == 2 and not isinstance(args[1], int):
            fn = torch.minimum if fn is torch.min else torch.maximum
        if fn in TORCH_FUNCTIONS and (fn is not torch.where or len(args) == 3):
            return TORCH_FUNCTIONS[fn](*args, **kwargs)
        # In `tensor * rows`, torch turns this TypeError into a call of `rows.__rmul__`.
        name = getattr(fn, "__name__", str(fn))
        advice = f"Instead, write {HINTS[name]}" if name in HINTS else _ANY_FUNCTION
        raise TypeError(f"torch's {name} does not take a Ragged. {advice}")

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in HINTS]

    def __repr__(self) -> str:
        return summary(self)

    def __getstate__(self) -> object:
        return untyped({"rows": self}, NO_ROWS).__getstate__()

    def __setstate__(self, state: object) -> None:
        batch: Any = untyped({}, NO_ROWS)
        batch.__setstate__(state)
        rows = batch._data["rows"]
        self.__class__, self.__dict__ = type(rows), dict(vars(rows))  # it may be a `Jagged`

    def _new_like(self) -> Self:
        return cast(Self, object.__new__(Ragged))

    __array_ufunc__ = None

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Ragged is not one array. Use its values, or batch.to_padded()")


AnyRagged = Ragged[Any]

# A `__getattr__` could give the hints too, but Python would then read every attribute more slowly.
for _name in HINTS:
    setattr(Ragged, _name, Missing(_name))


def _with_torch_dtype(arg: Any) -> Any:
    """Return a NumPy dtype or scalar type as torch's dtype, and anything else as it is."""
    is_numpy = isinstance(arg, np.dtype) or (isinstance(arg, type) and issubclass(arg, np.generic))
    return torch_dtype(np.dtype(arg)) if is_numpy else arg


def _holds(condition: object, message: str) -> bool:
    """Return a `condition` on the rows' bounds.

    Compiled code cannot branch on it. There, return True, and assert it when the graph runs.
    """
    if is_dynamo_compiling():
        assert_later(torch.as_tensor(condition), message)
        return True
    return bool(condition)


def _check_not_empty(lengths: Ndarray, op: str, first_row: int) -> None:
    """Raise if `op` has no value for one of these rows, which are numbered from `first_row`."""
    if op in ("min", "max") and not _holds(lengths.all(), f"an empty row has no {op}"):
        row = first_row + lengths.argmin()
        raise ValueError(f"row {row} is empty, and has no {op}. Leave such rows out")


def _are_bytes(values: Array) -> bool:
    return values.ndim == 1 and values.dtype in (torch.uint8, np.uint8)


def checked_offsets(lengths: Ndarray, total: int) -> Ndarray:
    """Return the offsets for `lengths`. Raise ValueError unless they split `total` elements."""
    if (odd := lengths[(lengths < 0) | (lengths > total)]).size:
        raise ValueError(f"expected lengths from 0 to the {total} values, got {odd.min()}")
    offsets = offsets_of(lengths.astype(np.int64, copy=False))
    if offsets[-1] != total or offsets.min() < 0:  # a sum that overflows turns negative first
        raise ValueError(f"expected lengths that add up to the {total} values, got {offsets[-1]}")
    return offsets


def from_offsets(values: Array, offsets: Ndarray, shape: Size) -> AnyRagged:
    """Return packed rows over `values`, with no check and no copy.

    Args:
        values: The storage.
        offsets: A flat int64 array from 0 to `len(values)`, with one more item than there are rows.
        shape: The batch size.
    """
    return object.__new__(Ragged)._set_packed(values, offsets, shape)


def from_dense(array: Array, ndim: int) -> AnyRagged:
    """Return the rows of a dense array, which has `ndim` batch dimensions, as a `Ragged`.

    The result shares the array's memory if `reshape` can.
    """
    check_unmasked(array)
    shape, length = Size(array.shape[:ndim]), array.shape[ndim]
    values = array.reshape((prod(shape) * length, *array.shape[ndim + 1 :]))
    return from_offsets(values, np.arange(prod(shape) + 1) * length, shape)


def from_rows(
    rows: Sequence[object], shape: Size | None = None, join: Join | None = None
) -> AnyRagged:
    """Copy `rows`, which are all strings or all numeric sequences, into a `Ragged`.

    Args:
        rows: A flat sequence, in C order.
        shape: The batch size. The default is `(len(rows),)`.
        join: Supplies the wording of errors, and the dtype for Python floats.
    """
    types, join = types_of(rows), join or row_join(len(rows))
    shape = Size([len(rows)]) if shape is None else shape
    if rows and all(issubclass(cls, str) for cls in types):
        encoded = [cast(str, row).encode(errors="surrogatepass") for row in rows]
        lengths = np.fromiter(map(len, encoded), np.int64, len(rows))
        text = np.frombuffer(bytearray().join(encoded), TEXT)
        return from_offsets(text, offsets_of(lengths), shape)
    unpacked = as_unpacked(rows, types, join)
    if unpacked is None or not unpacked.ragged_dims <= {0}:
        raise _not_ragged_error(rows, join)
    return from_unpacked(unpacked, shape)


def from_unpacked(rows: UnpackedRagged, shape: Size) -> AnyRagged:
    """Pack `rows`, which may differ only in length, into a `Ragged` of batch size `shape`."""
    values = rows.packed()
    if rows.dtype is None and len(rows.longest) == 1:
        values = to_tensor(values).long()  # token ids are the best guess, and a join ignores it
    return from_offsets(values, offsets_of(rows.lengths), shape)


def _not_ragged_error(rows: Sequence[object], join: Join) -> Exception:
    """Return an error that names the row that keeps `rows` from being a `Ragged`."""
    check_lists(rows)
    rule = "ragged rows are all strings, or all sequences of numbers that differ only in length"
    forms: dict[object, int] = {}  # the first row of each form
    for i, row in enumerate(rows):
        alone = as_unpacked([row], {type(row)}, join)
        if not isinstance(row, str) and (alone is None or alone.ragged_dims):
            inside = ", whose items are not numbers of one shape" if type(row) is list else ""
            found = f"{join.noun} {i} has {describe(row)}{inside}"
            return TypeError(f"{rule}, but {found}. Fix it, or keep a list")
        if alone is None or alone.longest != (0,):  # an empty list fits any trailing shape
            forms.setdefault(alone and alone.longest[1:], i)
    # With only one form, the odd row is an empty list beside text.
    first_list = [isinstance(row, str) for row in rows].index(False)
    usual, odd, *_ = *forms.values(), first_list
    fix = "Put the dimension that differs first, pad them, or keep a list"
    return ValueError(f"{rule}. Here {join.mismatch(rows, odd, usual)}. {fix}")


# torch treats jagged tensors as different shapes unless they share one offsets tensor. So rows of
# equal lengths get the same tensor for as long as it lives, and two entries can still be added.
_JAGGED_OFFSETS: Final[weakref.WeakValueDictionary[object, Tensor]] = weakref.WeakValueDictionary()


def wrap_jagged(
    values: Tensor, lengths: Ndarray, dim: int = 0, offsets: Tensor | None = None
) -> Tensor:
    """Return a torch jagged tensor over packed `values`.

    Args:
        values: The rows back to back, with the ragged dimension first.
        lengths: The length of each row.
        dim: Which dimension of a row is to be the ragged one.
        offsets: The offsets tensor to use. By default, rows of equal lengths share a cached one.
    """
    if offsets is None:
        key = values.device, lengths.tobytes()
        offsets = _JAGGED_OFFSETS.get(key)
        if offsets is None:
            with torch.inference_mode(mode=False):  # a later backward pass may save the offsets
                on_host = torch.from_numpy(offsets_of(lengths))
                offsets = _JAGGED_OFFSETS[key] = await_upload(to_device(on_host, values.device))
        await_upload(offsets)  # another stream may have cached them
    values = values.movedim(0, dim) if dim else values
    if values.is_cpu and not values.requires_grad:
        return new_jagged(values, offsets, dim + 1)
    longest = int(lengths.max(initial=0))  # saves attention from waiting for the GPU to find it
    shortest = int(lengths.min(initial=longest))
    return torch.nested.nested_tensor_from_jagged(values, offsets, None, dim + 1, shortest, longest)
