"""Where a batch's arrays are stored: `to`, packing, pinning, streams and shared memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution

from .._arrays.backend import (
    Array,
    check_supported,
    clone_keeping_grad,
    copy_array,
    detach_array,
    device_of,
    is_array,
    is_bytewise,
    is_differentiated,
    is_tensor,
    to_tensor,
)
from .._arrays.devices import move_object, record_tensor
from .._arrays.dtypes import FLOAT, NUMPY_DTYPES, TORCH_DTYPES, family
from .._arrays.mapped import file_of
from .._arrays.memory import (
    ADDRESSED_DEVICES,
    AddressRanges,
    allocation_id,
    shared_storage,
)
from .._arrays.packing import (
    ALIGNMENT,
    Buffer,
    allocate_slots,
    bytes_of,
    copy_with_overlaps,
    form_of,
    group_by_size,
    is_movable,
    is_packable,
    lay_out,
    nbytes_of,
    packed_groups,
)
from .._arrays.torch_private import copy_each
from .._tree.errors import AtKey
from .._tree.kind import KINDS, Visit
from .._tree.node import Device, N, Node, is_from_module, set_groups
from .._tree.sharing import (
    convert,
    freeze_process_local,
    prepare_in_place,
    share_with_module,
    track_sharing,
    with_arrays,
)
from .._tree.stored_kind import STORED, backing_arrays
from .._tree.structs import is_registered
from .._tree.values import (
    append_to,
    arrays_in,
    describe,
    holds_rows,
    is_numeric_or_moves,
    map_inside,
)
from .._tree.walk import batch_arrays, leaves, nodes, rebuild, replace_leaves
from .growth import drop_growth_buffer

# An array, and its offset in a buffer.
Place = tuple[Array, int]


def move_buffers(node: N, move: Callable[[Tensor, list[Place]], list[Array] | None]) -> N:
    """Return `node` with each buffer that its leaves are packed in moved as one block of bytes.

    `move` gets a buffer's bytes, and the arrays in it with their offsets. It returns the new
    arrays, or None to leave that buffer alone. If no buffer moves, the result is `node` itself.
    """
    arrays = batch_arrays(node, is_bytewise)
    moved: dict[int, Array] = {}
    for data, offsets in packed_groups(arrays):
        new = move(data, [(arrays[i], offset) for i, offset in offsets.items()])
        moved.update(zip(offsets, new or (), strict=False))
    if not moved:
        return node
    replaced = [moved.get(i, array) for i, array in enumerate(arrays)]
    return track_sharing(with_arrays(node, replaced, is_bytewise), node)


def pin_memory(node: N) -> N:
    """Return `node` with its tensors in page-locked memory. A packed buffer is pinned whole."""

    def pin(data: Tensor, places: list[Place]) -> list[Array]:
        buffer = Buffer(data.pin_memory().untyped_storage())
        return [buffer.cut(form_of(array), offset) for array, offset in places]

    pinned = move_buffers(node, pin)
    return convert(pinned, lambda array: array.pin_memory() if is_tensor(array) else array)


def pack(node: N) -> N:
    """Return a copy of `node` in which arrays of one device and of similar size share a buffer.

    An array that cannot be packed, such as a sparse tensor, is copied separately.
    """
    arrays = batch_arrays(node, is_bytewise)
    by_device: dict[torch.device, list[int]] = {}
    for i, array in enumerate(arrays):
        if is_packable(array):
            by_device.setdefault(device_of(array), []).append(i)
        else:
            arrays[i] = copy_array(array)
    for device, indices in by_device.items():
        for_numpy = not all(is_tensor(arrays[i]) for i in indices)
        allocate = partial(Buffer.allocate, device=device, for_numpy=for_numpy)
        slots = allocate_slots([arrays[i].nbytes for i in indices], allocate)
        for i, (buffer, offset) in zip(indices, slots, strict=True):
            arrays[i] = buffer.put(arrays[i], offset)
    return with_arrays(node, arrays, is_bytewise, as_copy=True)


def detach(node: N) -> N:
    """Return `node` with its tensors detached from the autograd graph, sharing their memory."""
    if is_compiling():  # the compiler cannot see that the results share the inputs' memory
        return rebuild(node, partial(map_inside, visit=Visit(Tensor.detach, is_tensor)))
    return convert(node, detach_array)


# `record_stream`: finding every tensor that a batch holds, without reading or copying any.


def record_stream(node: Node, stream: object) -> None:
    """Tell the allocator that `stream` uses every tensor of `node` that `to` would move."""
    if not isinstance(stream, torch.Stream):
        raise TypeError(
            f"expected a stream, got {describe(stream)}. Pass the one that will use the batch, "
            "such as torch.cuda.current_stream()"
        )
    for path, leaf in leaves(node):
        with AtKey(*path):
            for tensor in _tensors_in(leaf, in_rows=holds_rows(leaf)):
                record_tensor(tensor, stream)


def _tensors_in(value: object, *, in_rows: bool) -> Iterator[Tensor]:
    """Yield the tensors inside `value`.

    Search an object of an unknown type only if it is a per-row value, and not a constant.
    """

    def is_holder(item: object) -> bool:
        is_moved = is_numeric_or_moves(item) if in_rows else is_tensor(item)
        return is_moved or _has_more_than_it_maps(item)

    for holder in arrays_in(value, is_holder):
        if is_tensor(holder):
            yield holder
        elif _has_more_than_it_maps(holder):
            yield from _tensors_in(vars(holder), in_rows=False)
        elif hasattr(holder, "to"):
            found: list[Tensor] = []
            move_object(holder, None, partial(append_to, found))  # moves nothing
            yield from found


def _has_more_than_it_maps(value: object) -> bool:
    """Return whether `value` must be searched by its attributes, since a map would miss tensors.

    A map gets a gathered copy of a ragged view, and never a jagged tensor's offsets. Of a
    distribution it gets the arguments, and not what the constructor computed from them.
    """
    return KINDS[type(value)].is_ragged or isinstance(value, Distribution)


# `share_memory_`. Tensors move in place, as in torch, if that is safe. Other arrays are copied.

# Each storage that moves in place takes a file descriptor. Above this, all go to a few buffers.
_MOST_IN_PLACE: Final = 256


def share_memory(node: Node) -> None:
    """Move the host arrays of `node` to shared memory, changing `node` in place.

    Entries that cannot be shared, such as list columns, become read-only.
    """
    prepare_in_place(node)
    private = {id(a): a for a in batch_arrays(node, is_bytewise) if _is_private(a)}
    # A move frees the old memory, so a storage that NumPy has ever viewed cannot move in place.
    tensors = filter(is_tensor, private.values())
    in_place = {id(t): t.untyped_storage() for t in tensors if allocation_id(t)}
    in_place = in_place if len(set(in_place.values())) <= _MOST_IN_PLACE else {}
    must_copy = any(key not in in_place and is_movable(a) for key, a in private.items())
    if must_copy or _has_gathered_rows(node):
        _copy_to_shared_memory(node)
    else:
        # A trial allocation, so that running out of memory or of descriptors changes nothing.
        [Buffer.shared(storage.nbytes()) for storage in set(in_place.values())]
        for array in private.values():
            to_tensor(array).share_memory_()
    drop_growth_buffer(node)
    freeze_process_local(node)


def _copy_to_shared_memory(node: Node) -> None:
    """Give `node` new lists and shared copies of its host arrays, and leave its views behind.

    Copying only some would leave the views half connected. Arrays in a file stay where they are.
    """
    arrays = batch_arrays(node, is_bytewise)
    shared = [a for a in arrays if shared_storage(a) is not None and 0 not in a.shape]
    moving = {id(array): array for array in (*filter(_is_private, arrays), *shared)}
    packed = [array for array in moving.values() if is_movable(array)]
    copies = dict(zip(map(id, packed), copy_with_overlaps(packed, Buffer.shared), strict=True))
    for key in moving.keys() - copies.keys():
        copies[key] = to_tensor(clone_keeping_grad(moving[key])).share_memory_()

    modules = [inner for _, inner in nodes(node) if is_from_module(inner)]
    of_modules = {id(value) for inner in modules for value in inner._data.values()}
    for key, array in moving.items():
        if is_tensor(array) and (key in of_modules or isinstance(array, torch.nn.Parameter)):
            array.data = to_tensor(copies.pop(key))  # so that it stays the module's own tensor

    def own_lists(leaf: object) -> object:
        is_moved = any(map(is_bytewise, backing_arrays(leaf)))
        return leaf if is_moved else STORED[type(leaf)].lazy_copy(leaf, None)

    moved = with_arrays(node, [copies.get(id(array), array) for array in arrays], is_bytewise)
    replace_leaves(node, [own_lists(leaf) for _, leaf in leaves(moved)])
    for _, inner in nodes(node):
        set_groups(inner, ())
    for inner in modules:
        share_with_module(inner)


def _is_private(array: Array) -> bool:
    """Return whether `array` has host memory that is neither shared nor mapped from a file."""
    if not (array.is_cpu if is_tensor(array) else is_packable(array)) or 0 in array.shape:
        return False
    return shared_storage(array) is None and file_of(array) is None


def _has_gathered_rows(node: Node) -> bool:
    """Return whether any leaf's values are a gathered copy of rows of its backing arrays.

    That is the case for a view of a `Ragged` that skips rows.
    """
    backing = AddressRanges([array for _, value in leaves(node) for array in backing_arrays(value)])
    wrappers = [value for _, value in leaves(node) if backing_arrays(value) and not is_array(value)]
    return any(
        len(a) and not backing.overlaps(a) for v in wrappers for a in arrays_in(v, is_bytewise)
    )


# `to`: moving a batch between devices and dtypes in few transfers.
#
# A move to a GPU waits for the device once at most.

# Leaves up to this many bytes go to the host together, since each such copy waits for the device.
_FETCHED_TOGETHER: Final = 1 << 16


def parse_to(
    args: Sequence[object],
    device: Device | None,
    dtype: torch.dtype | None,
    non_blocking: bool,
    copy: bool,
    memory_format: torch.memory_format | None,
) -> "_Move":
    """Merge the positional `args` of `NestedBatch.to` with its keywords.

    `args` holds a device, a dtype or a tensor, and then the flags `non_blocking` and `copy`.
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
    non_blocking, copy = (*flags, *(non_blocking, copy)[len(flags) :])
    target = None if device is None else torch.device(device)
    return _Move(target, dtype, non_blocking, copy, memory_format)


def to(node: N, move: "_Move") -> N:
    """Return `node` moved to a device, or with its floating arrays cast, as `Tensor.to` does."""
    target, non_blocking = move.device, move.non_blocking
    if target is None or is_compiling():
        return convert(node, move.leaf)
    if target.type == "cpu" and non_blocking:
        node = _fetch_rebuilt_objects(node, target, move.dtype)
    try:
        if target.type in ADDRESSED_DEVICES and (target.type != "cpu" or not _is_on_host(node)):
            node = move_buffers(node, move.buffer)
            if target.type == "cpu" and not non_blocking:
                node = _fetch_small_leaves(node)
        return convert(node, move.leaf, in_rows=is_numeric_or_moves)
    finally:
        if move.must_wait:
            torch.cuda.current_stream(target).synchronize()


@dataclass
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

    device: torch.device | None
    dtype: torch.dtype | None
    non_blocking: bool = False
    copy: bool = False
    memory_format: torch.memory_format | None = None
    must_wait = False

    def __post_init__(self) -> None:
        self.target = None if self.device is None else self.device.type
        # MPS does not keep the source of a queued copy alive, and many sources are temporaries.
        self.non_blocking = self.non_blocking and self.target != "mps"
        self.only_moves = self.dtype is None and self.memory_format is None and not self.copy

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
        dtype = _torch_dtype_of(array)
        return self.dtype if dtype and self.dtype and family(dtype) == FLOAT else dtype

    def _is_cast(self, array: Array) -> bool:
        """Return whether the dtype of `array` changes."""
        return self._dtype_for(array) != _torch_dtype_of(array)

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
        if self.device in (data.device, torch.device(data.device.type)):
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
            if (dtype := _torch_dtype_of(array)) is None:
                return array
            part = buffer.cut((dtype, array.shape), offset)
            return part if keeps_buffer or self._is_cast(array) or self.copy else copy_array(part)

        return [cut(*place) for place in places]


def _torch_dtype_of(array: Array) -> torch.dtype | None:
    return array.dtype if is_tensor(array) else TORCH_DTYPES.get(array.dtype)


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
    visit = Visit(_Move(device, dtype).leaf, is_numeric_or_moves)
    return convert(node, lambda v: v if is_array(v) else map_inside(v, visit), _is_rebuilt)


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
