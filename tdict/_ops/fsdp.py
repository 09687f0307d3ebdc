"""Showing a batch's tensors to DDP and FSDP, which look only inside builtins and dataclasses.

When DDP or FSDP asks, every batch appears to be a dataclass with one field, which lists its
tensors. Other callers do not see that field. If they did, `dataclasses.asdict`, `pprint` and
Lightning would stop treating a batch as a mapping.
"""

import dataclasses
import functools
import sys
from typing import Any, Final

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arrays.backend import Array, is_array, is_tensor
from .._arrays.torch_private import is_called_by_sharding
from .._tree.node import Node, replace_contents
from .._tree.sharing import track_sharing, with_arrays
from .._tree.walk import batch_arrays, leaves

TENSORS: Final = "_tensors_for_sharding"
_FIELDS: Final = vars(dataclasses.make_dataclass("Tensors", [TENSORS]))["__dataclass_fields__"]


class _Fields:
    """A descriptor for `__dataclass_fields__` that gives DDP and FSDP the one field `TENSORS`.

    Attributes:
        declared: The class's real fields, which other callers get. None if it is not a dataclass.
    """

    def __init__(self, declared: object) -> None:
        self.declared = declared

    def __get__(self, batch: object, owner: object = None) -> object:
        is_eager = not is_dynamo_compiling()
        if is_eager and is_called_by_sharding():
            return _FIELDS
        if self.declared is not None:
            return self.declared
        # `dir` lists this name on the class, so it must exist there. Only a metaclass could hide
        # it, and that would clash with the metaclass of a user's mixin.
        if is_eager and batch is None and sys._getframe(1).f_globals is not vars(dataclasses):
            return self
        raise AttributeError("__dataclass_fields__")


class _Source:
    """An opaque box that carries a batch through DDP's or FSDP's rebuilding of the field.

    Attributes:
        node: The batch whose tensors were listed.
    """

    def __init__(self, node: Node) -> None:
        self.node = node


def list_tensors(node: Node) -> tuple[_Source, list[Array], list[Tensor]]:
    """Return the value of the field that DDP and FSDP see.

    Returns:
        The boxed batch, its tensors, and the tensors requiring grad that ragged values are cut
        from. The last are listed because a backward pass may reach only them.
    """
    tensors = batch_arrays(node, is_tensor)
    wrappers = [leaf for _, leaf in leaves(node) if not is_array(leaf)]
    parts = [part for leaf in wrappers for part in getattr(leaf, "__dict__", {}).values()]
    return _Source(node), tensors, [p for p in parts if is_tensor(p) and p.requires_grad]


def fill_from_tensors(node: Node, listed: Any) -> None:
    """Initialise `node` from `listed`, a result of `list_tensors` whose tensors may be new.

    `node` becomes the boxed batch, with the listed tensors in place of the old ones.
    """
    source = listed[0].node
    replace_contents(node, track_sharing(with_arrays(source, listed[1], is_tensor), source))


def show_to_sharding(cls: Any) -> None:
    """Make the batch class `cls` look like a dataclass to DDP and FSDP.

    They rebuild a dataclass by calling its class, so a custom `__init__` is wrapped to accept the
    field `TENSORS`. Calling this function again on the same class is harmless.
    """
    fields = vars(cls).get("__dataclass_fields__")
    if not isinstance(fields, _Fields):
        if not fields and dataclasses.is_dataclass(cls):
            fields = cls.__dataclass_fields__
        setattr(cls, "__dataclass_fields__", _Fields(fields))  # noqa: B010
    original = cls.__init__
    if original is not Node._untyped.__init__ and not hasattr(original, "__wrapped__"):

        @functools.wraps(original)
        def __init__(self: Node, /, *args: object, **kwargs: object) -> None:
            if TENSORS in kwargs:
                return fill_from_tensors(self, kwargs[TENSORS])
            original(self, *args, **kwargs)

        cls.__init__ = __init__
