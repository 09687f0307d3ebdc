"""Where an array lies in memory, whether it overlaps another, and whether it can be written to."""

import weakref
from bisect import bisect_right
from collections.abc import Sequence
from typing import Final, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from .backend import Array, is_plain_strided, owner
from .torch_private import is_transformed

# On other devices, such as MPS and XLA, data_ptr() is a handle or zero.
ADDRESSED_DEVICES: Final = ("cpu", "cuda", "xpu")
# A view of a freed storage has only its offset for an address. Few real addresses are this low.
_LOW_ADDRESS: Final = 1 << 40
FREED: Final = "the tensor's storage has been freed. Allocate it again, or replace the entry"

# By id, the storages that are borrowed.
_BORROWED: Final[dict[int, object]] = {}


def has_address(array: Array) -> bool:
    """Return whether the address of `array` says where its data lies.

    This is false for sparse, meta and wrapped tensors, for tensor subclasses other than
    `Parameter`, on devices outside `ADDRESSED_DEVICES`, and for all tensors while compiling.
    """
    return not isinstance(array, Tensor) or (
        not is_compiling()
        and is_plain_strided(array)
        and (array.is_cpu or array.device.type in ADDRESSED_DEVICES)
        and not is_transformed(array)
    )


def address(array: Array) -> int:
    """Return the address of the first element of `array`."""
    return array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data


def byte_strides(array: Array) -> tuple[int, ...]:
    """Return the strides of `array` in bytes."""
    if isinstance(array, Tensor):
        return tuple(step * array.itemsize for step in array.stride())
    return array.strides


def is_contiguous(array: Array) -> bool:
    """Return whether the elements of `array` lie back to back in C order."""
    return array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous


def to_contiguous(array: Array) -> Array:
    """Return `array` if it is in C order, and otherwise a copy that is."""
    if isinstance(array, Tensor):
        return array.contiguous()
    return array if array.flags.c_contiguous else array.copy()


def is_expanded(array: Array) -> bool:
    """Return whether a stride of 0 makes several elements of `array` share their memory."""
    sizes = zip(array.shape, () if is_contiguous(array) else byte_strides(array), strict=False)
    return any(size > 1 and not step for size, step in sizes)


def address_range(array: Array) -> tuple[int, int]:
    """Return the half-open range of addresses that the elements of `array` lie in."""
    start = address(array)
    if is_contiguous(array) or not array.nbytes:
        return start, start + array.nbytes
    reaches = [(n - 1) * step for n, step in zip(array.shape, byte_strides(array), strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return start + below, start + sum(reaches) - below + array.itemsize


def allocation_id(array: Array) -> int | None:
    """Return an id of the allocation that `array` lies in.

    Return None if another object may own the same memory, or if a tensor has no storage. So two
    arrays with different ids cannot overlap.
    """
    if isinstance(array, Tensor):
        try:
            storage = array.untyped_storage()
        except NotImplementedError:  # sparse, or wrapped by vmap
            return None
        return id(storage) if storage.resizable() else None  # False once shared with NumPy
    holder = array if array.base is None else owner(array)
    return id(holder) if isinstance(holder, np.ndarray) and holder.flags.owndata else None


def may_overlap(first: Array, second: Array) -> bool:
    """Return whether two arrays may share memory. Separate parts of one allocation may count.

    While compiling, this only tests whether the two are the same object.
    """
    if first is second or is_compiling():
        return first is second
    block, other_block = allocation_id(first), allocation_id(second)
    if block is not None and other_block is not None:
        return block == other_block
    if not (has_address(first) and has_address(second)):
        return False
    (start, stop), (other_start, other_stop) = address_range(first), address_range(second)
    return start < other_stop and other_start < stop


class AddressRanges:
    """The memory of some arrays, as sorted ranges of addresses. Overlapping ranges are merged.

    Attributes:
        starts: The first address of each range.
        stops: The address just past each range.
        has_overlaps: Whether the ranges of any two arrays were merged.
        unaddressed: The ids of the arrays that have no address, and so are in no range.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.starts: list[int] = []
        self.stops: list[int] = []
        self.has_overlaps = False
        self.unaddressed = {id(array) for array in arrays if not has_address(array)}
        addressed = [array for array in arrays if id(array) not in self.unaddressed]
        for start, stop in sorted(map(address_range, addressed)):
            if start < stop and self.stops and start < self.stops[-1]:
                self.stops[-1], self.has_overlaps = max(stop, self.stops[-1]), True
            elif start < stop:
                self.starts.append(start)
                self.stops.append(stop)

    def find(self, array: Array) -> int | None:
        """Return the index of the first range that `array` overlaps, or None."""
        start, stop = address_range(array) if has_address(array) else (0, 0)
        i = bisect_right(self.stops, start)
        return i if start < stop and i < len(self.starts) and self.starts[i] < stop else None

    def overlaps(self, array: Array) -> bool:
        """Return whether `array` overlaps a range, or is one of the arrays without an address."""
        return id(array) in self.unaddressed or self.find(array) is not None


def shared_storage(array: Array) -> torch.UntypedStorage | None:
    """Return the storage in shared memory that `array` lies in, or None."""
    holder = owner(array)
    if isinstance(holder, Tensor) and holder.is_cpu and has_address(holder) and holder.is_shared():
        return holder.untyped_storage()
    return None


def is_freed(array: object) -> bool:
    """Return whether `array` is a tensor whose storage was resized to nothing, as FSDP does."""
    if type(array) not in (Tensor, Parameter) or is_compiling():
        return False
    try:
        return not array.untyped_storage().nbytes() and array.numel() > 0  # type: ignore[attr-defined]
    except NotImplementedError:  # sparse, or wrapped by vmap
        return False


def mark_borrowed(tensor: Tensor) -> None:
    """Record that `tensor` lies in a buffer that must not change, as in Ray's object store."""
    key = id(storage := tensor.untyped_storage())
    _BORROWED[key] = weakref.ref(storage, lambda _: _BORROWED.pop(key, None))


def is_borrowed(array: Array) -> bool:
    """Return whether `array` views a tensor that `mark_borrowed` was called on."""
    if is_compiling() or not _BORROWED:
        return False
    holder = owner(array)
    is_plain = isinstance(holder, Tensor) and has_address(holder)
    return is_plain and id(cast(Tensor, holder).untyped_storage()) in _BORROWED


def can_write_directly(targets: Sequence[Array], sources: Sequence[Array] = ()) -> bool:
    """Return whether `targets` can be written one by one, while `sources` are read.

    No target may be borrowed or overlap another of the arrays, and no array may have been freed.
    Each array must fill `nbytes` bytes from its address on.
    """
    spans = [(address(array), array.nbytes, True) for array in targets]
    spans += [(address(array), array.nbytes, False) for array in sources]
    spans.sort()
    if spans and spans[0][0] < _LOW_ADDRESS and any(map(is_freed, [*targets, *sources])):
        return False
    end_of_targets = end_of_all = 0
    for start, size, is_target in spans:
        if start < (end_of_all if is_target else end_of_targets):
            return False
        if is_target:
            end_of_targets = start + size
        if start + size > end_of_all:
            end_of_all = start + size
    return not (_BORROWED and any(map(is_borrowed, targets)))


def check_writable(array: Array) -> None:
    """Raise ValueError if `array` cannot be written to in place.

    Checking every target first keeps a write from failing after it has changed other entries.
    """
    if reason := _why_not_writable(array):
        raise ValueError(f"cannot write in place: {reason}. clone() the batch first")
    if is_freed(array):
        raise ValueError(FREED)
    if isinstance(array, Tensor) and array.requires_grad and not is_compiling():
        try:
            # Autograd has several rules for in-place writes. An empty write makes it check them.
            if torch.is_grad_enabled():
                array.unsqueeze(0)[:0].zero_()
        except RuntimeError:
            raise ValueError(
                "cannot write in place: autograd forbids it for this tensor. Write under "
                "torch.no_grad(), since a write to a clone would not reach it"
            ) from None


def _why_not_writable(array: Array) -> str | None:
    """Return what keeps `array` from being written to, if a clone would not have that problem."""
    if isinstance(array, np.ndarray):
        if not array.flags.writeable:
            return "the ndarray is read-only"
    elif array.layout != torch.strided:
        return f"the tensor's layout is {array.layout}"
    elif not is_compiling() and array.is_inference() and not torch.is_inference_mode_enabled():
        return "the tensor was made in inference mode"
    if is_borrowed(array):
        return "the array lies in a buffer that ZeroCopy received"
    if is_expanded(array):
        return "the array is expanded, so several of its elements share their memory"
    return None
