"""`share_memory_`. Tensors move in place, as in torch, if that is safe. Other arrays are copied."""

from typing import Final

from torch import UntypedStorage

from .._arrays.backend import Array, clone_keeping_grad, is_array, is_bytewise, is_tensor, to_tensor
from .._arrays.mapped import file_of
from .._arrays.memory import AddressRanges, allocation_id, shared_storage
from .._arrays.packing import Buffer, copy_with_overlaps, is_movable, is_packable
from .._tree.node import Node, set_groups
from .._tree.sharing import (
    freeze_process_local,
    has_views,
    prepare_in_place,
    track_sharing,
    with_arrays,
)
from .._tree.stored_kind import backing_arrays
from .._tree.values import arrays_in
from .._tree.walk import batch_arrays, find, leaves, nodes, replace_leaves
from .growth import drop_growth_buffer

# Each storage that moves in place takes a file descriptor. Above this, all go to a few buffers.
_MOST_IN_PLACE: Final = 256


def share_memory(node: Node) -> None:
    """Move the host arrays of `node` to shared memory, changing `node` in place.

    Arrays that are already shared or in a file stay where they are. Entries that cannot be shared,
    such as list columns, become read-only. If `node` has views and any array has to be copied, then
    all are copied, and the views keep the old arrays.
    """
    prepare_in_place(node, is_bytewise)
    arrays = batch_arrays(node, is_bytewise)
    private = {id(array): array for array in arrays if _is_private(array)}
    in_place = _movable_in_place(list(private.values()))
    to_copy = [a for key, a in private.items() if key not in in_place and is_movable(a)]
    # Copying only some arrays would leave existing views half connected, so then all are copied.
    detaches_views = bool(to_copy or _has_gathered_rows(node)) and has_views(node)
    if detaches_views:
        in_place, to_copy = {}, list(filter(is_movable, private.values()))
    copies = dict(zip(map(id, to_copy), copy_with_overlaps(to_copy, Buffer.shared), strict=True))
    # A trial allocation, so that running out of shared memory or of descriptors changes nothing.
    [Buffer.shared(storage.nbytes()) for storage in set(in_place.values())]

    drop_growth_buffer(node)
    for key, array in private.items():
        if key not in copies:
            copies[key] = to_tensor(
                clone_keeping_grad(array) if detaches_views else array
            ).share_memory_()
        elif is_tensor(array) and not detaches_views:
            array.data = to_tensor(copies.pop(key))  # other references see the move too
    moved = with_arrays(node, [copies.get(id(array), array) for array in arrays], is_bytewise)
    if detaches_views:
        moved = track_sharing(moved, node, may_be_view=False)
        for path, inner in nodes(moved):
            set_groups(find(node, path), inner._groups)
    replace_leaves(node, [value for _, value in leaves(moved)])
    freeze_process_local(node)


def _is_private(array: Array) -> bool:
    """Return whether `array` has host memory that is neither shared nor mapped from a file."""
    if not (array.is_cpu if is_tensor(array) else is_packable(array)) or 0 in array.shape:
        return False
    return shared_storage(array) is None and file_of(array) is None


def _movable_in_place(arrays: list[Array]) -> dict[int, UntypedStorage]:
    """Return, by tensor id, the storages that can move in place, or `{}` if there are too many.

    A move frees the old memory, so a storage that NumPy has ever viewed is left out.
    """
    storages = {id(a): a.untyped_storage() for a in arrays if is_tensor(a) and allocation_id(a)}
    return storages if len(set(storages.values())) <= _MOST_IN_PLACE else {}


def _has_gathered_rows(node: Node) -> bool:
    """Return whether any leaf's values are a gathered copy of rows of its backing arrays.

    That is the case for a view of a `Ragged` that skips rows.
    """
    backing = AddressRanges([array for _, value in leaves(node) for array in backing_arrays(value)])
    wrappers = [value for _, value in leaves(node) if backing_arrays(value) and not is_array(value)]
    return any(
        len(a) and not backing.overlaps(a) for v in wrappers for a in arrays_in(v, is_bytewise)
    )
