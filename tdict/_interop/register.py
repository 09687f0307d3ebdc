"""Registering the batch classes with torch and with multiprocessing."""

from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .._arrays.mapped import MappedFile
from .._arrays.torch_private import COLLATES, MappingKey, register_pytree_node
from .._join.stacking import default_collate, stack
from .._kinds.constant import Const
from .._kinds.ragged.array import AnyRagged, Ragged
from .._kinds.ragged.jagged_array import Jagged
from .._kinds.ragged.pytree import (
    dump_ragged_context,
    flatten_ragged,
    load_ragged_context,
    unflatten_ragged,
)
from .._ops.fsdp import show_to_sharding
from .._storage.transport import reduce_batch, reduce_mapped_file
from .._tree.kind import KINDS, register
from .._tree.node import Node, Struct
from .._tree.structs import MutableStruct
from . import peers, pytree, table_columns  # noqa: F401  (importing registers their kinds)


def _register_pytree(cls: type[Node], name: str) -> None:
    def unflatten(values: Iterable[object], context: pytree.Context) -> Node:
        return pytree.unflatten(cls, values, context)

    register_pytree_node(
        cls,
        pytree.flatten,
        unflatten,
        serialized_type_name=name,
        to_dumpable_context=pytree.dump_context,
        from_dumpable_context=pytree.load_context,
        flatten_with_keys_fn=pytree.flatten_with_keys,
    )


def _ragged_with_keys(rows: AnyRagged) -> tuple[list[tuple[Any, object]], object]:
    (values,), context = flatten_ragged(rows)
    return [(MappingKey("values"), values)], context


def _full_name(cls: object) -> str:
    return f"{getattr(cls, '__module__', '')}.{getattr(cls, '__qualname__', '')}"


def _allow_in_weights_only(cls: type) -> None:
    """Let `torch.load(weights_only=True)` load instances of `cls`.

    torch finds a class by its name, so a class that is defined again replaces the old one.
    """
    allowed = torch.serialization.get_safe_globals()
    others = [known for known in allowed if _full_name(known) != _full_name(cls)]
    if len(others) < len(allowed):
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(others)
    torch.serialization.add_safe_globals([cls])


def register_class(cls: type[Node]) -> None:
    """Register a batch class with the kinds, pytrees, multiprocessing, `torch.load` and FSDP.

    These registries go by exact type, so every subclass is registered too.
    """
    register(KINDS[Node], cls)
    _register_pytree(cls, _full_name(cls))
    ForkingPickler.register(cls, reduce_batch)
    _allow_in_weights_only(cls)
    show_to_sharding(cls)


def register_library(untyped_class: type[Node]) -> None:
    """Register `NestedBatch`, passed as `untyped_class`, and tdict's other types, on import."""
    register_class(untyped_class)
    COLLATES[untyped_class] = default_collate
    _register_pytree(Struct, "tdict.tuple")
    _register_pytree(MutableStruct, "tdict.dataclass")
    ForkingPickler.register(MappedFile, reduce_mapped_file)
    _allow_in_weights_only(Const)
    _allow_in_weights_only(Ragged)
    for cls in (Ragged, Jagged):
        register_pytree_node(
            cls,
            flatten_ragged,
            unflatten_ragged,
            serialized_type_name=f"tdict.{cls.__name__}",
            to_dumpable_context=dump_ragged_context,
            from_dumpable_context=load_ragged_context,
            flatten_with_keys_fn=_ragged_with_keys,
        )
    COLLATES[Ragged] = lambda rows, **_: stack([{"rows": row} for row in rows])._data["rows"]
