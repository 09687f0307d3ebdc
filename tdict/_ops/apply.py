"""`apply` and `apply_`: calling a function on the arrays of a batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

import numpy as np
import torch
from numpy import ndarray
from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Array, copy_array, is_array, is_bytewise, is_numeric, is_tensor
from .._arrays.dtypes import is_number
from .._arrays.memory import check_writable, may_overlap
from .._arrays.torch_private import first_size
from .._tree.casting import cast_like
from .._tree.coerce import as_batch, coerce
from .._tree.commit import commit
from .._tree.errors import add_path
from .._tree.kind import KINDS, Visit
from .._tree.node import NO_ROWS, N, Node, Path, add_parent, build_like, groups_of
from .._tree.rowmaps import Selection
from .._tree.sharing import copy_if_unchanged, prepare_in_place, track_sharing
from .._tree.stored_kind import (
    COPY,
    PARTIAL_VIEW,
    STORED,
    UNCHANGED,
    VIEW,
    Sharing,
    Write,
    backing_arrays,
)
from .._tree.values import clone_value, describe, holds_rows, map_inside, unwrap
from .._tree.walk import rebuild, rebuild_with

Only = type | tuple[type, ...] | None
Function = Callable[..., object]

# If `_map_quickly` finds one of these sets, its result is already a proper view or copy.
_VIEW_OR_COPY: Final = ({VIEW}, {COPY}, {VIEW, UNCHANGED})
# All the rows of any array, whatever its shape.
_EVERYTHING: Final = Selection(NO_ROWS, (), (), ())


def apply(
    node: N,
    fn: Function,
    others: Sequence[object] = (),
    shape: Size | None = None,
    with_path: bool = False,
    only: Only = None,
) -> N:
    """Return the batch that results from calling `fn` on each numeric array of `node`.

    The result is a view, a copy or a lazy copy, depending on the memory that `fn`'s results share
    with its inputs.

    Args:
        node: The batch to map.
        fn: Gets a value, and then its counterpart in each of `others`.
        others: Batches or mappings with the keys of `node`.
        shape: The batch size of the result, or None to keep that of `node`.
        with_path: Whether `fn` gets the value's path as an extra first argument.
        only: The types of the values to map, in place of the numeric arrays.
    """
    if others or with_path or only is not None or shape is not None or is_dynamo_compiling():
        return track_sharing(_map(node, fn, others, shape, with_path, only), node)
    shares: set[Sharing] = set()
    result = _map_quickly(node, fn, shares)
    result.__dict__["_nested"] = False
    if shares in _VIEW_OR_COPY:
        return result
    return track_sharing(result, node, Visit(fn, is_numeric))


def map_to_copy(node: N, fn: Function, others: Sequence[Node] = ()) -> N:
    """Return a copy of `node` with each numeric array replaced by `fn`'s result.

    `fn` gets the array and its counterparts in `others`, and must return a new array of the same
    shape. Unlike `apply`, this relies on that and does not work out what the result shares.
    """
    visit = Visit(fn, is_numeric)

    def on_leaf(value: object, paired: Sequence[object] = ()) -> object:
        if is_numeric(value):
            return map_inside(value, visit, list(map(unwrap, paired)))
        if _wraps_arrays(value):
            return copy_if_unchanged(map_inside(value, visit, paired), value)
        return copy_if_unchanged(_map_leaf(value, visit, paired, node._shape), value)

    if others:
        return rebuild_with(node, others, lambda _, __, value, paired: on_leaf(value, paired))
    return rebuild(node, on_leaf, fn)


def _wraps_arrays(value: object) -> bool:
    """Return whether a leaf keeps its rows in arrays without being an array, as `Ragged` does."""
    kind = STORED[type(value)]
    return kind.has_rows and not (kind.is_list or kind.is_boxed or is_array(value))


def _visit(fn: Function, only: Only) -> Visit:
    """Return a visit that applies `fn` to instances of `only`, or by default to numeric arrays."""
    if only is None:
        return Visit(fn, is_numeric)
    return Visit(fn, lambda value: isinstance(value, only), wants_only_arrays=False)


def _map(
    node: N, fn: Function, others: Sequence[object], shape: Size | None, with_path: bool, only: Only
) -> N:
    """Map `node` on the general path of `apply`. The caller records what the result shares."""
    visit = _visit(fn, only)

    def on_leaf(path: Path, parent: Node, value: object, paired: list[object]) -> object:
        visit.fn = partial(fn, path) if with_path else fn
        mapped = _map_leaf(value, visit, paired, parent._shape)
        add_parent(mapped, parent)
        return mapped if shape is None else coerce(mapped, shape)

    return rebuild_with(node, list(map(as_batch, others)), on_leaf, shape)


def _map_leaf(value: object, visit: Visit, others: Sequence[object], shape: Size) -> object:
    """Apply `visit` to a leaf or to the values inside it, and return the form to store."""
    kind = STORED[type(value)]
    others = list(map(unwrap, others))
    if not kind.has_rows:  # a constant is mapped only if `only` picks it as a whole
        is_picked = not visit.wants_only_arrays and visit.wanted(kind.unwrap(value))
        return kind.map_inside(value, visit, others, 0) if is_picked else value
    is_list_of_rows = kind.is_list and visit.wants_only_arrays and shape  # never an array
    if not is_list_of_rows and visit.wanted(unwrapped := kind.unwrap(value)):
        return _checked(visit.fn(unwrapped, *others), unwrapped, shape)
    mapped = kind.map_inside(value, visit, others, 0)
    return value if mapped is value else coerce(mapped, shape)


def _map_quickly(node: N, fn: Function, shares: set[Sharing]) -> N:
    """Map `node` on the fast path of `apply`, which takes no options and no other batches.

    The `Sharing` of each leaf that has rows is added to `shares`. `PARTIAL_VIEW` there also stands
    for "unknown", and makes the caller run `track_sharing`.
    """
    shape, data = node._shape, node._data.copy()
    for key, value in data.items():
        try:
            if type(value) is Tensor or (type(value) is ndarray and value.dtype.kind in "biufc"):
                data[key] = result = fn(value)
                sharing = _sharing_if_it_fits(value, result, shape)
                if sharing is PARTIAL_VIEW:
                    data[key] = _checked(result, value, shape)
                shares.add(sharing)
            elif isinstance(value, Node):
                data[key] = _map_quickly(value, fn, shares)
            else:
                data[key] = _map_leaf(value, Visit(fn, is_numeric), (), shape)
                if holds_rows(value):
                    is_unchanged = data[key] is value and not is_numeric(value)
                    shares.add(UNCHANGED if is_unchanged else PARTIAL_VIEW)
        except Exception as error:
            add_path(error, key)
            raise
    groups = () if COPY in shares else groups_of(node)
    mapped = build_like(node, data, shape, nested=True, groups=groups)
    for value in data.values() if PARTIAL_VIEW in shares else ():
        add_parent(value, mapped)
    return mapped


def _sharing_if_it_fits(value: Array, result: object, shape: Size) -> Sharing:
    """Return `VIEW` or `COPY` if `result` can be stored as it is, and otherwise `PARTIAL_VIEW`."""
    if type(result) is Tensor and type(value) is Tensor:
        has_rows = len(shape) == 1 and first_size(result) == shape[0] != 0
        if has_rows or result.shape[: len(shape)] == shape:
            try:
                return VIEW if result.untyped_storage() is value.untyped_storage() else COPY
            except NotImplementedError:  # sparse, or wrapped by vmap
                pass
    elif type(result) is ndarray and type(value) is ndarray and result.shape[: len(shape)] == shape:
        is_view = result is value or result.base is value or may_overlap(value, result)
        return VIEW if is_view else COPY
    return PARTIAL_VIEW


def _checked(result: object, source: object, shape: Size) -> object:
    """Check that `result`, the function's value for `source`, fits `shape`, and coerce it."""
    if isinstance(result, np.generic) and is_array(source) and not is_tensor(source):
        result = np.asarray(result)
    if is_array(result) and result.shape[: len(shape)] != shape:
        raise ValueError(
            f"expected the function to return a shape that starts with {tuple(shape)}, got "
            f"{describe(result)}. Pass the new batch_size= to apply"
        )
    stored = coerce(result, shape)
    if shape and stored is not result and not KINDS[type(stored)].has_rows:
        raise (ValueError if is_number(result) else TypeError)(
            f"expected the function to return rows for batch size {tuple(shape)}, got "
            f"{describe(result)}. Return an array, or pass batch_size=()"
        )
    return stored


def apply_in_place(
    node: Node,
    fn: Function,
    others: Sequence[object] = (),
    with_path: bool = False,
    only: Only = None,
    is_arithmetic: bool = False,
) -> None:
    """Call `fn` as `apply` does, and write the results into the existing arrays of `node`.

    No result is written until all of them have been computed, checked and cast. The other arguments
    are as in `apply`. `is_arithmetic` says that `fn` takes only arrays, so a leaf such as a
    `Ragged` skips the checks that `apply` makes of a user's function.
    """
    write = Write(_EVERYTHING)

    def plan_array(*arguments: object, in_cell: bool = False) -> object:
        path, (target, *paired) = (arguments[:1], arguments[1:]) if with_path else ((), arguments)
        if not is_array(target):
            raise TypeError(f"only arrays can be written into, not {describe(target)}. Use apply()")
        if in_cell and is_tensor(target) and target.requires_grad and target.is_leaf:
            raise ValueError(
                "an operation in place replaces the tensors in a list, so it would not update this "
                "parameter. Use NestedBatch.from_module, or store the parameters as a tuple"
            )
        target = copy_array(target) if in_cell else target  # other lists may hold a cell's array
        check_writable(target)
        # The graph may save fn's input, which the write would then spoil.
        needs_grad = any(getattr(argument, "requires_grad", False) for argument in arguments)
        has_graph = needs_grad and torch.is_grad_enabled() and is_tensor(target)
        result = fn(*path, copy_array(target) if has_graph else target, *paired)
        if result is not target:
            source = cast_like(result, target)
            if source.shape != target.shape:
                raise ValueError(
                    f"expected the function to return shape {tuple(target.shape)}, got "
                    f"{tuple(source.shape)}. Use apply() to change shapes"
                )
            if in_cell:
                return copy_array(source)
            write.targets.append(target)
            write.sources.append(source)
        return target

    def on_leaf(path: Path, parent: Node, value: object, paired: list[object]) -> None:
        wraps_arrays, in_cell = _wraps_arrays(value), holds_rows(value) and not is_bytewise(value)
        call = fn if wraps_arrays else partial(plan_array, in_cell=in_cell)
        visit = _visit(partial(call, path) if with_path else call, only)
        if not wraps_arrays:
            new = _map_leaf(value, visit, paired, parent._shape)
            if in_cell and new is not value:
                STORED[type(value)].plan_write(value, new, write)
        elif any(map(visit.wanted, backing_arrays(value))) or visit.wanted(unwrap(value)):
            # The rows may have to be gathered, so `fn` always gets a copy, which is written back.
            copy = clone_value(value)
            if is_arithmetic:
                new = map_inside(copy, visit, paired)
            else:
                new = _map_leaf(copy, visit, paired, parent._shape)
            STORED[type(value)].plan_write(value, new, write)

    prepare_in_place(node)
    rebuild_with(node, list(map(as_batch, others)), on_leaf)
    commit(write)
