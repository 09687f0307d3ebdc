"""Operations on ragged rows: arithmetic, comparisons, `where`, `full_like` and `cat`."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor

from ..._arrays.backend import (
    Array,
    Ndarray,
    allocate_like,
    check_unmasked,
    is_numeric,
    is_tensor,
    to_library_of,
    to_ndarray,
    to_tensor,
)
from ..._arrays.dtypes import INTEGER, NUMPY_DTYPES, family, is_number, torch_dtype
from ..._arrays.segments import (
    concatenate,
    element_index,
    gather_segments,
    offsets_of,
    take_elements,
)
from ..._arrays.torch_private import outside_graphs
from ..._tree import casting
from ..._tree.casting import fill_value
from ..._tree.coerce import as_int
from ..._tree.kind import Join
from ..._tree.stored_kind import STORED
from ..._tree.values import describe, types_of
from ..arrays import common_dtype, join_arrays, to_common_library
from .storage import ONE_BOOL, TEXT, RaggedStorage, as_rows, check_batch_size, check_same_lengths
from .unpacked import with_dtype

_COMPARISONS: Final = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
# These keep the operators' checks on integers that would wrap round.
_OPERATORS: Final = {getattr(torch, n): getattr(operator, n) for n in ("add", "sub", "mul", "neg")}
# torch stores these dtypes, but has almost no operators for them.
_ONLY_STORED: Final = (torch.uint16, torch.uint32)


def combine(fn: Callable[..., Array], rows: RaggedStorage, *operands: object) -> Any:
    """Return `fn` of the `operands`, element by element, as rows with the lengths of `rows`.

    `rows` is one of the operands. The others may be numbers, arrays with one value per row, or
    ragged rows of the same lengths. For anything else, return NotImplemented.
    """
    if not all(is_number(x) or is_numeric(x) or as_rows(x) is not None for x in operands):
        return NotImplemented
    if bool in map(type, operands) and fn not in (operator.eq, operator.ne, _select):
        fix = "If you do mean one flag, pass torch.tensor(flag)"
        raise TypeError(f"expected a number, an array or a Ragged, {ONE_BOOL}. {fix}")
    rows = rows._as_plain()
    values = rows._numbers("used in arithmetic")
    parts = [values if each is rows else _elements(each, rows) for each in operands]
    result = rows._with_packed(fn(*_made_alike(fn, parts, values)), rows._packed_offsets())
    result._is_elementwise = True
    return result


def _elements(operand: object, rows: RaggedStorage) -> object:
    """Return `operand` as a number, or as an array with an item for each element of `rows`."""
    if (other := as_rows(operand)) is not None:
        check_same_lengths(rows, other, "the other operand")
        return other._numbers("used in arithmetic")
    check_unmasked(operand)
    if not is_numeric(operand) or not operand.ndim:
        return operand.item() if isinstance(operand, (np.generic, np.ndarray)) else operand
    size, trailing = rows._size, tuple(rows._values.shape[1:])
    each = tuple(operand.shape[len(size) :])
    if len(each) == len(trailing) + 1 and each[0] == 1:  # as in `rows * weight[:, None]`
        each = each[1:]
    if operand.shape[: len(size)] != size or (each and len(each) != len(trailing)):
        raise ValueError(
            f"expected one value per row, shape {tuple(size)}, got {describe(operand)}. For one "
            f"value per {'feature or per ' if trailing else ''}element, compute on the values, as "
            "in rows.with_values(rows.values * x)"
        )
    row_of_element = np.arange(prod(size)).repeat(rows._lengths().reshape(-1))
    per_row = operand.reshape((prod(size), *each))
    if is_tensor(rows._values):
        per_row = to_library_of(rows._values, per_row)
    return take_elements(per_row, row_of_element)


def _made_alike(fn: object, parts: Sequence[object], values: Array) -> list[object]:
    """Return `parts` with their arrays in one library, and of one number of dimensions.

    An array with no trailing shape, such as a mask, applies to whole elements.
    """
    shapes = {tuple(part.shape[1:]) for part in parts if is_numeric(part) and part.ndim > 1}
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(f"expected elements of one shape, got {sorted(shapes)}. Reshape them")
    new_dims = [None] * max(map(len, shapes), default=0)
    tensor = next(filter(is_tensor, (values, *parts)), None)
    alike = []
    for part in parts:
        if is_numeric(part):
            if tensor is not None and not is_tensor(part):
                part = to_library_of(tensor, part)
            if family(part.dtype) == INTEGER and _needs_int64(part, fn, parts):
                part = part.long() if is_tensor(part) else part.astype(np.int64)
            part = part[(..., *new_dims)] if part.ndim == 1 and new_dims else part
        alike.append(part)
    return alike


def _needs_int64(integers: Array, fn: object, operands: Sequence[object]) -> bool:
    """Return whether `integers`, one of the `operands`, could wrap round in their own dtype.

    Raise if int64 is no remedy, or if an int operand of arithmetic does not fit.
    """
    dtype, compares = torch_dtype(integers.dtype), fn in _COMPARISONS
    has_floats = any(is_numeric(x) and (family(x.dtype) or 0) > INTEGER for x in operands)
    stays_integral = not (has_floats or compares)
    may_go_negative = stays_integral and fn in (operator.sub, operator.neg) and not dtype.is_signed
    if may_go_negative and dtype == torch.uint64:
        raise TypeError(
            "uint64 holds no negative numbers, so the result could wrap round. Convert it first, "
            "as in rows.to(torch.int64)"
        )
    widens = may_go_negative or (dtype in _ONLY_STORED and (stays_integral or is_tensor(integers)))
    for number in [operand for operand in operands if type(operand) is int]:
        try:
            fill_value(number, torch.int64 if widens else integers.dtype, "operand")
        except ValueError:
            if widens or not compares or integers.itemsize == 8:
                raise
            return True
    return widens


def _select(flags: Array, if_true: Any, if_false: Any) -> Array:
    if any(map(is_tensor, (flags, if_true, if_false))):
        return torch.where(to_tensor(flags), if_true, if_false)
    return np.asarray(np.where(flags, if_true, if_false))


def _combine_any(fn: Callable[..., Array], *operands: object) -> RaggedStorage:
    """Do as `combine` does, with the lengths of the first operand that is ragged."""
    rows = next(rows for rows in map(as_rows, operands) if rows is not None)
    if (result := combine(fn, rows, *operands)) is NotImplemented:
        raise TypeError(f"expected numbers, arrays and Ragged, got {list(map(describe, operands))}")
    return cast(RaggedStorage, result)


def _compare(fn: Callable[..., Array], input: object, other: object) -> RaggedStorage:
    return _combine_any(fn, input, other)


def _full_like(input: RaggedStorage, fill_value: object, **options: Any) -> RaggedStorage:
    """Return rows of the same lengths and library, in which every element is `fill_value`."""
    rows = input._as_plain()
    values = rows._numbers("filled")
    empty = torch.empty_like(to_tensor(values), **options)
    full: Array = torch.full_like(empty, casting.fill_value(fill_value, empty.dtype), **options)
    if not is_tensor(values) and options.keys() <= {"dtype"} and empty.dtype in NUMPY_DTYPES:
        full = to_ndarray(full)
    return rows._with_packed(full, offsets_of(rows._lengths()))


def call_elementwise(fn: Callable[..., Tensor], /, *args: object, **options: object) -> Any:
    """Return `fn` of each element. Its arguments are ragged rows, one value per row, or options."""
    if options.get("inplace") or options.get("out") is not None:
        raise TypeError("a function of a Ragged returns new rows. Leave out inplace= and out=")
    if fn in _OPERATORS and not options:
        return _combine_any(_OPERATORS[fn], *args)
    given = dict[object, object](enumerate(args)) | options
    operands = {at: x for at, x in given.items() if is_numeric(x) or as_rows(x) is not None}

    def call(*arrays: Array) -> Array:
        filled = given | dict(zip(operands, map(to_tensor, arrays), strict=True))
        result = fn(*[filled[i] for i in range(len(args))], **{k: filled[k] for k in options})
        return result if any(map(is_tensor, arrays)) else to_ndarray(result)

    return _combine_any(call, *operands.values())


# The functions of these names in `torch`, `torch.special` and `torch.nn.functional`.
_ELEMENTWISE: Final = """
    abs absolute acos acosh addcdiv addcmul add angle arccos arcsin arctan arctan2 asin asinh atan
    atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil celu clamp clamp_max clamp_min clip clone copysign cos cosh deg2rad detach
    digamma div divide dropout elu entr erf erfc erfinv exp exp2 expit expm1 fix float_power floor
    floor_divide fmax fmin fmod frac gammaln gelu greater greater_equal hardshrink hardsigmoid
    hardswish hardtanh heaviside hypot isclose isfinite isinf isnan isneginf isposinf leaky_relu
    lerp less less_equal lgamma log log10 log1p log2 log_ndtr logaddexp logaddexp2 logical_and
    logical_not logical_or logical_xor logit logsigmoid masked_fill maximum minimum mish mul
    multiply nan_to_num ndtr neg negative not_equal pow rad2deg reciprocal relu relu6 remainder
    round rsqrt selu sgn sigmoid sign signbit silu sin sinc sinh softplus softshrink softsign sqrt
    square sub subtract tan tanh tanhshrink threshold true_divide trunc xlog1py xlogy
"""
_MODULES: Final = (torch, torch.special, torch.nn.functional)
_FUNCTIONS: Final = [vars(module).get(name) for module in _MODULES for name in _ELEMENTWISE.split()]
# What runs when one of these torch functions is given a `Ragged`.
TORCH_FUNCTIONS: Final[dict[object, Callable[..., RaggedStorage]]] = {
    **{fn: partial(call_elementwise, fn) for fn in _FUNCTIONS if fn is not None},
    **{getattr(torch, fn.__name__): partial(_compare, fn) for fn in _COMPARISONS},
    torch.where: partial(_combine_any, _select),
    torch.full_like: _full_like,
    torch.zeros_like: partial(_full_like, fill_value=0),
    torch.ones_like: partial(_full_like, fill_value=1),
}


def equals_text(rows: RaggedStorage, text: str) -> Ndarray:
    """Return, for each row of text, whether it is `text`."""
    wanted = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    matches = np.asarray(rows._lengths() == len(wanted))
    starts = rows._bounds()[0][matches]
    index = element_index(starts, np.arange(len(starts) + 1) * len(wanted))
    found = np.asarray(rows._values).view(np.uint8)[index].reshape(len(starts), len(wanted))
    matches[matches.copy()] = (found == wanted).all(1)
    return matches


# `Ragged.cat`: joining more rows, joining rows end to end, or joining their elements.


@outside_graphs
def cat(items: Sequence[Any], dim: int) -> RaggedStorage:
    """Join `items` along `dim`, as `Ragged.cat` describes."""
    items = [item if (rows := as_rows(item)) is None else rows for item in items]
    ragged = [item for item in items if isinstance(item, RaggedStorage)]
    if not ragged:
        raise ValueError("expected at least one item that has rows. Pass a Ragged among them")
    # Rows with no elements may have a guessed dtype and trailing shape.
    model = max(ragged, key=lambda rows: (len(rows._values) > 0, rows._values.ndim))
    ndim, dim = len(model._size), as_int(dim)
    rank = ndim + model._values.ndim
    if not -rank <= dim < rank:
        raise IndexError(
            f"dim {dim} is out of range. Use 0 to join more rows, or {ndim} to join row by row"
        )
    dim %= rank
    if dim == ndim:
        return _cat_row_by_row(items, model)
    for i, item in enumerate(items):
        if as_rows(item) is None and not (dim < ndim and is_numeric(item) and item.ndim > ndim):
            raise TypeError(
                f"expected rows in item {i}, got {describe(item)}. To add it to every row, pass "
                f"dim={ndim}"
            )
    if dim < ndim:
        sizes = [Size(item.shape[:ndim]) if is_numeric(item) else item._size for item in items]
        join = _join(items, dim, sizes)
        return cast(RaggedStorage, STORED[type(model)].join(items, types_of(items), join))
    for i, item in enumerate(items):
        check_same_lengths(model, item, f"item {i}")
    arrays = [item._packed()[0] for item in items]
    values = join_arrays(arrays, types_of(arrays), _join(items, dim - ndim))
    return model._with_packed(values, offsets_of(model._lengths()))


def _join(items: Sequence[object], dim: int, sizes: Sequence[Size] = ()) -> Join:
    return Join(dim, False, "item", sizes, Size(), True, items)  # noqa: FBT003


def _cat_row_by_row(items: Sequence[object], model: RaggedStorage) -> RaggedStorage:
    """Return rows in which row `i` is row `i` of each item in turn."""
    count, trailing = prod(model._size), model._values.shape[1:]
    parts = [_item_parts(item, i, model) for i, item in enumerate(items)]
    arrays = [model._values[:0] if is_number(values) else values for values, _ in parts]
    arrays = list(to_common_library(arrays, types_of(arrays), "item"))
    dtype = common_dtype(arrays, _join(items, 0), ignore_empty=True)
    lengths = np.empty((count, len(items)), np.int64)
    for i, (values, part_lengths) in enumerate(parts):
        arrays[i], lengths[:, i] = with_dtype(arrays[i], dtype), part_lengths
        if is_number(values):
            number = fill_value(values, dtype, "number")
            arrays[i] = allocate_like(arrays[i], (count, *trailing), number)
    # The arrays lie item by item, and are gathered row by row.
    starts = offsets_of(lengths.T)[:-1].reshape(lengths.T.shape).T
    joined, offsets = gather_segments(concatenate(arrays), starts, starts + lengths)
    return model._with_packed(joined, np.ascontiguousarray(offsets[:: len(items)]))


def _item_parts(item: object, position: int, model: RaggedStorage) -> tuple[Any, Ndarray | int]:
    """Return one item's elements back to back, or the number that it is, and its rows' lengths."""
    size, trailing, noun = model._size, model._values.shape[1:], f"item {position}"
    rows, count = as_rows(item), prod(model._size)
    if model._is_text and isinstance(item, str):
        text = item.encode(errors="surrogatepass")
        return np.frombuffer(text * count, TEXT), len(text)
    if rows is not None:
        check_batch_size(size, rows._size, noun)
        values, lengths = rows._packed()[0], rows._lengths().reshape(-1)
        if not len(values):
            return model._values[:0], lengths
        if values.shape[1:] == trailing and rows._is_text == model._is_text:
            return values, lengths
    elif not model._is_text:
        if is_number(item):
            return item, 1
        if is_numeric(item) and not item.ndim:
            item = take_elements(item[None], np.zeros(count * prod(trailing), np.int64))
            return item.reshape((count, *trailing)), 1
        if is_numeric(item) and item.ndim > len(size) and item.shape[len(size) + 1 :] == trailing:
            check_batch_size(size, tuple(item.shape[: len(size)]), noun)
            width = item.shape[len(size)]
            return item.reshape((count * width, *trailing)), width
    error = TypeError if rows is None and not is_numeric(item) else ValueError
    problem = f"or rows like {describe(model)} in {noun}, got {describe(item)}"
    if model._is_text:
        raise error(f"expected a string {problem}. Join text only with text")
    raise error(
        f"expected a number {problem}. To add several numbers to every row, pass them one by one, "
        "as in [rows, *suffix]. A dense array needs a dimension for the length: for one element "
        "per row, write x[:, None]"
    )
