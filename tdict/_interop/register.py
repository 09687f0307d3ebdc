"""Telling torch and multiprocessing about the batch classes."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .._core.admit import MutableStruct
from .._core.kinds import learn_kinds
from .._core.mapped import MappedFile
from .._core.node import Const, Node
from .._core.structs import Struct
from .._core.torch_private import register_collate, register_pytree_node
from .._join.workers import default_collate
from .._storage.transport import reduce_batch, reduce_mapped_file
from . import pytree


def _register_pytree(cls: type[Node], name: str) -> None:
    def unflatten(values: Any, context: pytree.Context) -> Node:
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


def _full_name(cls: Any) -> str:
    return f"{getattr(cls, '__module__', '')}.{getattr(cls, '__qualname__', '')}"


def _allow_in_weights_only(cls: type) -> None:
    # torch finds a class by its name, so one that is defined again must replace the old one.
    allowed = torch.serialization.get_safe_globals()
    others = [known for known in allowed if _full_name(known) != _full_name(cls)]
    if len(others) < len(allowed):
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(others)
    torch.serialization.add_safe_globals([cls])


def register_class(cls: type[Node]) -> None:
    """These registries go by exact type, so every subclass comes here too."""
    learn_kinds(cls)
    _register_pytree(cls, _full_name(cls))
    ForkingPickler.register(cls, reduce_batch)
    _allow_in_weights_only(cls)


def register_library(plain: type[Node]) -> None:
    register_class(plain)
    register_collate(plain, default_collate)
    _register_pytree(Struct, "tdict.tuple")
    _register_pytree(MutableStruct, "tdict.dataclass")
    ForkingPickler.register(MappedFile, reduce_mapped_file)
    _allow_in_weights_only(Const)
