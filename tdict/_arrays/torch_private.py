"""Every use of a private torch API. Each has a test, so an upgrade that breaks one shows here."""

import math
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map

F = TypeVar("F", bound=Callable[..., Any])

register_pytree_node = _pytree.register_pytree_node
MappingKey = _pytree.MappingKey
# By type, the function that `default_collate` calls.
COLLATES: dict[Any, Callable[..., Any]] = default_collate_fn_map

# Whether `vmap` or `grad` has wrapped a tensor. Such a tensor has no memory or values to look at.
is_transformed: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor

# The size of the first dimension, or 0 if there is none. Faster than `shape[0]`.
first_size: Callable[[torch.Tensor], int] = torch._C.TensorBase.__len__  # type: ignore[attr-defined]

# Does `target.copy_(source)` for a list of targets and a list of sources, in one call.
copy_each: Callable[[list[torch.Tensor], list[torch.Tensor]], object] = torch._foreach_copy_

# Does `start.lerp_(end, weight)` for a list of starts and a list of ends. A GPU fuses the kernels.
lerp_each: Callable[[list[torch.Tensor], list[torch.Tensor], float], object] = torch._foreach_lerp_

# Raises the message unless a one-element tensor is true. A GPU checks it without a wait.
assert_later: Callable[[torch.Tensor, str], None] = torch._assert_async


def unwrap_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor inside the wrappers of `vmap` and `grad`, with all mapped rows."""
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_traced() -> bool:
    """Return whether a tracer, a transform or forward-mode autograd must see every tensor call."""
    return bool(_dispatch_modes() or _transforms() or _tracer() or forward_ad._current_level >= 0)


_dispatch_modes: Callable[[], object] = torch._C._len_torch_dispatch_stack
_transforms: Callable[[], object] = torch._C._are_functorch_transforms_active
_tracer: Callable[[], object] = getattr(torch._C, "_get_tracing_state", bool)  # will go with jit


def new_shared_storage(nbytes: int) -> torch.UntypedStorage:
    """Return a new storage in shared memory. `share_memory_()` would allocate twice and copy."""
    return torch.UntypedStorage._new_shared(nbytes)  # type: ignore[no-any-return]


def run_while_compiling(function: F) -> F:
    """Make the compiler call `function` while tracing, and treat the result as a constant.

    `torch.compiler.assume_constant_result` does the same, but takes a second to import the
    compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: F) -> F:
    """Return `torch.compiler.disable(function)`, or `function` if the compiler is not imported."""
    return cast(F, torch.compiler.disable(function)) if "torch._dynamo" in sys.modules else function


def outside_graphs(function: F) -> F:
    """Decorate `function` so that compiled code breaks its graph, and calls it eagerly."""

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        is_compiling = torch.compiler.is_dynamo_compiling()
        return (never_compiled(function) if is_compiling else function)(*args, **kwargs)

    return cast(F, call)


def is_jagged_type(cls: type) -> bool:
    """Return whether `cls` is torch's class for jagged tensors.

    This compares names, since importing the class would slow down `import tdict`.
    """
    module = "torch.nested._internal.nested_tensor"
    return cls.__module__ == module and cls.__name__ == "NestedTensor"


def is_jagged(value: object) -> bool:
    """Return whether `value` is a jagged tensor."""
    return isinstance(value, torch.Tensor) and is_jagged_type(type(value))


def ragged_dim(jagged: torch.Tensor) -> int:
    """Return the dimension in which the rows of a jagged tensor differ in length."""
    return cast(int, jagged._ragged_idx)  # type: ignore[attr-defined]


def new_jagged(values: torch.Tensor, offsets: torch.Tensor, dim: int) -> torch.Tensor:
    """Return a jagged tensor whose ragged dimension is `dim`.

    This is ten times as fast as `nested_tensor_from_jagged`, but keeps no autograd graph.
    """
    from torch.nested._internal.nested_tensor import NestedTensor

    # The constructor marks the tensor that it receives, so it gets a detached alias.
    return NestedTensor(values.detach(), offsets, _ragged_idx=dim)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors that hold the memory of a sparse, nested or wrapper tensor, else none."""
    if hasattr(tensor, "__tensor_flatten__"):  # such as a jagged tensor or a DTensor
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in inner if isinstance(part, torch.Tensor)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]  # the public ones need a coalesced tensor
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values()] if tensor.is_nested else []


def is_called_by_sharding() -> bool:
    """Return whether the caller was called by DDP or FSDP, directly or through `dataclasses`."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") == "dataclasses":
        frame = frame.f_back
    callers = (
        "torch.distributed.utils",
        "torch.distributed.fsdp.",
        "torch.nn.parallel.distributed",
    )
    return str(frame.f_globals.get("__name__")).startswith(callers)


def calling_frame(cls: str, *methods: str) -> dict[str, Any]:
    """Return the locals of the nearest running call of one of `methods` on a `cls`, or `{}`.

    The class is given by name, so that no framework has to be imported.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in methods:
            classes = type(frame.f_locals.get("self")).__mro__
            if any(each.__name__ == cls for each in classes):
                return frame.f_locals
    return {}


def watch_workers(on_batch: Callable[[int], None], on_end: Callable[[], None]) -> bool:
    """Follow the `DataLoader` iterator that is calling this to feed its workers, if there is one.

    For each batch that it hands out, `on_batch` gets the number that it has fetched ahead.
    `on_end` is called when it has run out. The result says whether there is such an iterator.
    """
    iterator = calling_frame("_BaseDataLoaderIter", "_try_put_index").get("self")
    if iterator is None:
        return False
    watched = weakref.proxy(iterator)  # a cycle would keep the workers alive after a `break`
    next_data = type(iterator)._next_data

    def next_data_and_report() -> object:
        try:
            batch = next_data(iter(watched))  # `iter` gives the object behind the proxy
        except StopIteration:
            on_end()
            raise
        on_batch(watched._send_idx - watched._rcvd_idx)
        return batch

    iterator._next_data = next_data_and_report
    return True


def is_loader_out_of_order() -> bool:
    """Return whether the calling `DataLoader` hands out batches as its workers finish them."""
    iterator = calling_frame("_BaseDataLoaderIter", "_try_put_index").get("self")
    return not getattr(iterator, "_in_order", True)


def torchdata_loading() -> tuple[int, bool | None]:
    """Describe the state that a calling `StatefulDataLoader` is loading, or return `(0, None)`.

    Returns:
        The steps since its last snapshot of the sampler, which it will skip, and whether the loop
        over it had ended.
    """
    state = calling_frame("_StatefulBaseDataLoaderIter", "__init__").get("next_iter_state") or {}
    return state.get("_steps_since_snapshot", 0), state.get("_iterator_finished")


def is_torchdata_saving() -> bool:
    """Return whether a `StatefulDataLoader` is calling, which allows for its own prefetching."""
    return bool(calling_frame("_StatefulBaseDataLoaderIter", "state_dict", "_get_main_state"))


def lightning_progress() -> tuple[int, int] | None:
    """Return the epoch and its finished steps, if Lightning is calling to start a training pass.

    Lightning starts a resumed run's workers before it calls `set_epoch`, and never says how many
    steps it will leave out. The result is None where its `set_epoch` says all there is to know.
    """
    setup = calling_frame("_FitLoop", "setup_data")
    caller = setup or calling_frame("_TrainingEpochLoop", "on_run_start")
    if not caller or (loop := caller["self"].trainer.fit_loop)._combined_loader is None:
        return None
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    # Saved within an epoch's last step, a run goes on with the next epoch. Saved after that step,
    # it first returns to the epoch, with no steps left.
    skips_ahead = batches.is_last_batch and batches.current.completed < batches.current.processed
    steps = batches.current.processed if loop.restarting and not skips_ahead else 0
    if loop.trainer.max_steps != -1:  # its count of epochs also goes up where this stopped a run
        steps_in_epoch = max(*loop._combined_loader.limits, 1)
        return math.ceil((batches.total.processed - steps) / steps_in_epoch), steps
    return (epochs.processed + skips_ahead, steps) if setup else None


def is_pinned(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is in pinned memory that this process can use.

    A process that was forked after CUDA started cannot use any, and asking CUDA there would raise.
    """
    return not torch.cuda._is_in_bad_fork() and tensor.is_pinned()


def untraced_attribute(getter: Callable[[Any], object]) -> Any:
    """Return a read-only property that the compiler and its guards evaluate without tracing.

    They treat the property like one written in C. `getter` receives the instance.
    """

    def get(descriptor: object, holder: object, cls: object = None) -> object:
        return descriptor if holder is None else getter(holder)

    # The compiler traces a `__get__` only if it is a plain function, so the cache hides `get`.
    return type("Untraced", (), {"__get__": lru_cache(0)(get), "__set__": None})()


def is_checkpoint_walking() -> bool:
    """Return whether the caller was called by the walk of `torch.distributed.checkpoint`."""
    caller = None if torch.compiler.is_dynamo_compiling() else sys._getframe(1).f_back
    module = caller and caller.f_globals.get("__name__")
    return module == "torch.distributed.checkpoint._traverse"
