"""`to`: moving a batch between devices and dtypes in few transfers.

A move to a GPU waits for the device once at most.
"""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrays.backend import (
    Array,
    check_supported,
    copy_array,
    is_array,
    is_differentiated,
    is_tensor,
    to_tensor,
)
from .._arrays.dtypes import FLOAT, NUMPY_DTYPES, TORCH_DTYPES, family
from .._arrays.memory import ADDRESSED_DEVICES
from .._arrays.packing import (
    ALIGNMENT,
    Buffer,
    bytes_of,
    group_by_size,
    is_movable,
    lay_out,
    nbytes_of,
)
from .._arrays.to_method import move_object
from .._arrays.torch_private import copy_each
from .._tree.kind import Visit
from .._tree.node import N, Node
from .._tree.sharing import convert, track_sharing, with_arrays
from .._tree.structs import is_registered
from .._tree.values import describe, is_numeric_or_moves, map_inside
from .._tree.walk import batch_arrays
from .devices import Place, move_buffers

# Leaves up to this many bytes go to the host together, since each such copy waits for the device.
_FETCHED_TOGETHER: Final = 1 << 16


def _parse_to(args: Sequence[object], device: Any, dtype: Any) -> tuple[Any, Any, list[bool]]:
    """Merge the positional arguments of `to` with the keywords `device` and `dtype`.

    Return the device, the dtype, and the positional flags: `non_blocking`, and then `copy`.
    """
    flags = []
    for arg in args:
        if isinstance(arg, bool):
            flags.append(arg)
        elif is_tensor(arg) and device is None and dtype is None:
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, torch.dtype) and dtype is None:
            dtype = arg
        elif isinstance(arg, (str, int, torch.device)) and device is None:
            device = arg
        elif arg is not None:
            raise TypeError(
                f"to() takes one device and one dtype, or a tensor, got {describe(arg)}"
            )
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"to() casts floating entries to a floating dtype, got {dtype}. To cast every entry, "
            "use batch.to_torch().apply(lambda x: x.to(dtype))"
        )
    return None if device is None else torch.device(device), dtype, flags


def to(
    node: N,
    args: Sequence[object],
    device: Any = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: torch.memory_format | None = None,
) -> N:
    """Return `node` moved to a device, or with its floating arrays cast, as `Tensor.to` does.

    `args` holds the user's positional arguments: a device, a dtype or a tensor, and then the flags.
    The other arguments are the keywords of `NestedBatch.to`.
    """
    device, dtype, flags = _parse_to(args, device, dtype)
    non_blocking, copy = (*flags, *(non_blocking, copy)[len(flags) :])
    move = _Move(device, dtype, non_blocking, copy, memory_format)
    if device is None or is_compiling():
        return convert(node, move.leaf)
    if device.type == "cpu" and non_blocking:
        node = _fetch_rebuilt_objects(node, device, dtype)
    try:
        if device.type in ADDRESSED_DEVICES and (device.type != "cpu" or not _is_on_host(node)):
            node = move_buffers(node, move.buffer)
            if device.type == "cpu" and not non_blocking:
                node = _fetch_small_leaves(node)
        return convert(node, move.leaf, in_rows=is_numeric_or_moves)
    finally:
        if move.must_wait:
            torch.cuda.current_stream(device).synchronize()


class _Move:
    """The options of one call of `to`, and the methods that apply them to a leaf or a buffer.

    Attributes:
        device: The destination, or None to stay on the same device.
        dtype: The dtype for floating arrays, or None to keep theirs.
        non_blocking: Whether the user allows `to` to return before the data has arrived.
        copy: Whether arrays that need no change are copied too.
        memory_format: The format for the tensors that it suits, or None.
        target: The type of `device`, such as "cuda", or None.
        only_moves: Whether the device is the only thing that is asked for.
        must_wait: Whether `to` has to synchronise, since a blocking copy was made asynchronously.
    """

    must_wait = False

    def __init__(
        self,
        device: Any,
        dtype: torch.dtype | None,
        non_blocking: bool,
        copy: bool,
        memory_format: torch.memory_format | None,
    ) -> None:
        self.device, self.dtype, self.copy, self.memory_format = device, dtype, copy, memory_format
        self.target = None if device is None else device.type
        # MPS does not keep the source of a queued copy alive, and many sources are temporaries.
        self.non_blocking = non_blocking and self.target != "mps"
        self.only_moves = dtype is None and memory_format is None and not copy

    def _choose_async(self, source: Tensor) -> bool:
        """Return the `non_blocking` to copy `source` with, and set `must_wait` if needed.

        Copies from the host to CUDA are queued, so that one wait covers them all. Copies back are
        queued only if the user asks, since torch would pin the result.
        """
        if self.non_blocking or self.target != "cuda" or not source.is_cpu or is_compiling():
            return self.non_blocking
        self.must_wait = True
        return True

    def leaf(self, array: Any) -> Any:
        """Return one array, or one object that has a `to` method, moved and cast."""
        if self.target == "cpu" and self.only_moves and is_tensor(array) and array.is_cpu:
            return array
        if not is_array(array):
            return move_object(array, self.device, self.leaf)
        dtype = self.dtype if self.dtype is not None and family(array.dtype) == FLOAT else None
        if not is_tensor(array):
            if self.device is None and (dtype is None or dtype in NUMPY_DTYPES):
                return array.astype(NUMPY_DTYPES[dtype] if dtype else array.dtype, copy=self.copy)
            array = to_tensor(array)
        check_supported(self.device, dtype or array.dtype)
        if self.memory_format is not None:
            array = _in_format(array, self.memory_format)
        is_async = self._choose_async(array)
        if is_async and not self.non_blocking and dtype is not None:
            array = array.to(dtype)  # as a blocking copy does. A queued one would cast on the GPU.
        return array.to(self.device, dtype, is_async, self.copy)

    def _dtype_for(self, array: Array) -> torch.dtype | None:
        """Return the dtype that `array` gets, or None if torch cannot view its bytes."""
        dtype = TORCH_DTYPES.get(array.dtype, array.dtype)
        if not isinstance(dtype, torch.dtype):
            return None
        return self.dtype if self.dtype is not None and family(dtype) == FLOAT else dtype

    def _is_cast(self, array: Array) -> bool:
        """Return whether the dtype of `array` changes."""
        return self._dtype_for(array) not in (None, TORCH_DTYPES.get(array.dtype, array.dtype))

    def _cast_and_move(self, arrays: list[Array]) -> list[Array]:
        """Cast host arrays into a new packed buffer, and move that in one transfer."""
        forms = {i: (t, a.shape) for i, a in enumerate(arrays) if (t := self._dtype_for(a))}
        offsets, size = lay_out(map(nbytes_of, forms.values()))
        host, places = Buffer.allocate(size, torch.device("cpu")), []
        for (i, form), offset in zip(forms.items(), offsets, strict=True):
            places.append((to_tensor(host.cut(form, offset)).copy_(to_tensor(arrays[i])), offset))
        moved = self._move_buffer(bytes_of(host.storage), places, may_keep=True)
        by_index = dict(zip(forms, moved or (), strict=True))
        return [by_index.get(i, array) for i, array in enumerate(arrays)]

    def buffer(self, data: Tensor, places: list[Place]) -> list[Array] | None:
        """Move a packed buffer in one transfer, and return its arrays on the new device.

        Return None if the buffer is there already, or if its arrays must move one by one.
        """
        if data.device.type == self.target and self.device.index in (None, data.device.index):
            return None
        casts_on_host = self.dtype is not None and data.is_cpu and not self.non_blocking
        if casts_on_host and any(self._is_cast(array) for array, _ in places):
            return self._cast_and_move([array for array, _ in places])
        return self._move_buffer(data, places, may_keep=self.only_moves)

    def _move_buffer(
        self, data: Tensor, places: Sequence[Place], *, may_keep: bool
    ) -> list[Array] | None:
        """Do the transfer for `buffer`. With `may_keep`, the results may view the moved bytes."""
        # Leaves are copied out if they would be unaligned, or keep a much larger buffer alive.
        keeps_buffer = (
            may_keep
            and not any(offset % ALIGNMENT for _, offset in places)
            and len(group_by_size([array.nbytes for array, _ in places])) == 1
        )
        if self.target == "cpu" and self.non_blocking and not keeps_buffer:
            return None  # a copy that is still under way cannot be taken apart
        moved = data.to(self.device, non_blocking=self._choose_async(data))
        buffer = Buffer(moved.untyped_storage())

        def cut(array: Array, offset: int) -> Array:
            dtype = TORCH_DTYPES.get(array.dtype, array.dtype)
            if not isinstance(dtype, torch.dtype):
                return array
            part = buffer.cut((dtype, array.shape), offset)
            return part if keeps_buffer or self._is_cast(array) or self.copy else copy_array(part)

        return [cut(*place) for place in places]


def _is_on_host(node: Node) -> bool:
    """Return whether all dense entries are on the CPU.

    Arrays inside other leaves are not looked at, so that a move with nothing to do stays quick.
    """
    return all(
        _is_on_host(value) if isinstance(value, Node) else getattr(value, "is_cpu", True)
        for value in node._data.values()
    )


def _is_rebuilt(value: object) -> bool:
    """Return whether moving `value` runs code of its class, which may read the moved tensors."""
    is_candidate = not (is_array(value) or isinstance(value, Node))
    return is_candidate and (is_registered(type(value)) or is_numeric_or_moves(value))


def _fetch_rebuilt_objects(node: N, device: torch.device, dtype: torch.dtype | None) -> N:
    """Return `node` after a blocking copy to the host of the objects that `_is_rebuilt` picks.

    A `Categorical`, for one, normalizes its argument. It must not be given an unfinished copy.
    """
    if not batch_arrays(node, _is_rebuilt):
        return node
    move = _Move(device, dtype, non_blocking=False, copy=False, memory_format=None)

    def fetch(value: Any) -> Any:
        return value if is_array(value) else map_inside(value, visit)

    visit = Visit(move.leaf, is_numeric_or_moves)
    return convert(node, fetch, _is_rebuilt)


def _fetch_small_leaves(node: N) -> N:
    """Return `node` with its small device tensors copied to the host in one transfer."""

    def is_small(tensor: Tensor) -> bool:
        is_plain = not tensor.is_cpu and is_movable(tensor) and not is_differentiated(tensor)
        return is_plain and tensor.is_contiguous() and 0 < tensor.nbytes <= _FETCHED_TOGETHER

    def as_bytes(tensor: Tensor) -> Tensor:
        return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

    everything = list(map(to_tensor, batch_arrays(node, is_tensor)))
    tensors = list(filter(is_small, everything))
    if len(tensors) < 2 or len({tensor.device for tensor in tensors}) > 1:
        return node
    parts = torch.cat(list(map(as_bytes, tensors))).cpu().split([t.nbytes for t in tensors])
    fetched = [torch.empty(t.shape, dtype=t.dtype, device="cpu") for t in tensors]
    copy_each(list(map(as_bytes, fetched)), list(parts))
    new = iter(fetched)
    moved = [next(new) if is_small(tensor) else tensor for tensor in everything]
    return track_sharing(with_arrays(node, moved, is_tensor), node)


def _in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Return `tensor` in `memory_format`, if the format suits its number of dimensions.

    As in `Module.to`, a format for images or volumes leaves other tensors alone.
    """
    ndim = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format, tensor.ndim)
    if ndim != tensor.ndim or memory_format == torch.preserve_format:
        return tensor
    return tensor.contiguous(memory_format=memory_format)
