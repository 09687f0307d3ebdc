"""The kind of a `torch.distributions.Distribution`.

A distribution is stored as a structure of its constructor's arguments, so that its parameters
follow the batch's rows. For that, its `batch_shape` must start with the batch size, and tdict must
be able to rebuild it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Final, TypeGuard, cast

import torch
from torch import Size
from torch.distributions import Distribution, MixtureSameFamily

from .._arrays.backend import is_array, is_tensor, to_tensor
from .._tree.errors import not_rows
from .._tree.kind import Memo, Visit, register
from .._tree.node import Entries
from .._tree.structs import REGISTERED_STRUCTS, coerce_struct, unflatten_struct
from .._tree.values import clone_value, map_inside, same
from .._tree.walk import MISSING
from .constant import Const
from .containers import ObjectKind

# Constructor arguments that a distribution keeps under another name.
_ATTRIBUTES: Final = {"base_distribution": "base_dist", "lims": "_lims"}
# Arguments that are not stored. The two matrices are other forms of `scale_tril`.
_SKIPPED: Final = ("self", "validate_args", "covariance_matrix", "precision_matrix")


def _arguments(cls: type[object]) -> list[str] | None:
    """Return the names of the constructor arguments from which `cls` can be rebuilt.

    Return None if the constructor is not torch's, or takes transforms or a batch shape.
    """
    if not cls.__init__.__module__.startswith("torch.distributions."):
        return None
    code = cls.__init__.__code__
    names = [name for name in code.co_varnames[: code.co_argcount] if name not in _SKIPPED]
    return names if {"transforms", "batch_shape"}.isdisjoint(names) else None


def _flatten(value: Distribution) -> Entries:
    """Return the arguments that would construct `value` again, by name."""
    names = _arguments(type(value)) or []
    if "logits" in names:  # keep the original of logits and probs: converting loses precision
        holder = getattr(value, "_categorical", None) or getattr(value, "base_dist", value)
        holder = getattr(holder, "_categorical", holder)
        is_logits = vars(holder).get("logits") is getattr(holder, "_param", MISSING)
        names = [name for name in names if name != ("probs" if is_logits else "logits")]
    return {name: getattr(value, _ATTRIBUTES.get(name, name)) for name in names}


def _unflatten(cls: type[Distribution], members: Entries) -> Distribution:
    """Build a distribution from its arguments, without validating them.

    Validation would wait for the device, and blank rows would fail it.
    """
    arguments: Entries = {name: to_tensor(m) if is_array(m) else m for name, m in members.items()}
    return cls(**arguments, validate_args=False)


def _try_register(cls: type) -> bool:
    """Register `cls` as a structure if it can be rebuilt. Return whether it is now registered."""
    if cls not in REGISTERED_STRUCTS and issubclass(cls, Distribution) and _arguments(cls):
        REGISTERED_STRUCTS[cls] = _flatten, partial(_unflatten, cls)
    return cls in REGISTERED_STRUCTS


def _can_rebuild_fully(value: object) -> TypeGuard[Distribution]:
    """Return whether `value` can be rebuilt, and so can each distribution that it wraps."""
    inner = (m for m in vars(value).values() if isinstance(m, Distribution))
    is_compound = any("distribution" in name for name in _arguments(type(value)) or ())
    return _try_register(type(value)) and (not is_compound or all(map(_can_rebuild_fully, inner)))


def _batch_shapes(value: Distribution) -> dict[str, Size]:
    """Return the batch shape of each argument that torch does not expand to `value.batch_shape`.

    These broadcast against the other parameters, so their dimensions are counted from the right.
    """
    if isinstance(value, MixtureSameFamily):
        return {
            "mixture_distribution": value.mixture_distribution.batch_shape,
            "component_distribution": value.component_distribution.batch_shape[:-1],
        }
    temperature = getattr(value, "temperature", None)
    if is_tensor(temperature) and temperature.numel() != 1:
        return {"temperature": temperature.shape[: temperature.ndim - len(value.event_shape)]}
    return {}


def _row_members(value: Distribution, rows: Size) -> Entries | None:
    """Return the arguments of `value`, each with the batch size `rows` or else as a constant.

    Return None if `value` does not have those rows, or cannot be rebuilt.
    """
    if not _can_rebuild_fully(value):
        return None
    by_name = _batch_shapes(value)  # the arguments broadcast to one joint shape
    joint = torch.broadcast_shapes(value.batch_shape, *by_name.values())
    # A temperature that is wider than the logits shares their noise, which no row could keep.
    if joint[: len(rows)] != rows or ("temperature" in by_name and joint != value.batch_shape):
        return None
    members = _flatten(value)
    for name, member in members.items():
        if name not in by_name:
            has_rows = isinstance(member, Distribution) or is_tensor(member)
            members[name] = member if has_rows and name != "temperature" else Const(member)
        elif len(by_name[name]) <= len(joint) - len(rows) and name != "component_distribution":
            # It lacks the rows' dimensions, so all rows share it. A mixture's components cannot be
            # shared, since a mixture takes its own batch shape from them.
            members[name] = Const(member)
        elif by_name[name] != joint:
            own = member.shape if is_tensor(member) else member.batch_shape
            members[name] = member.expand(joint + own[len(by_name[name]) :])
    return members


class DistributionKind(ObjectKind):
    """The kind of a distribution. In a sample or a list, it is stored like any other object."""

    def register_struct(self, cls: type) -> bool:
        return _try_register(cls)

    def coerce(self, value: Any, shape: Size, depth: int) -> object:
        if not shape:
            return super().coerce(value, shape, depth)
        if (members := _row_members(value, shape)) is not None:
            return coerce_struct(type(value), members, shape, depth)
        if not value.batch_shape and not any(_batch_shapes(value).values()):
            return Const(value)
        fix = (
            f"give it a batch_shape that starts with {tuple(shape)}. If it has one, store its "
            "parameters, or pass its class to NestedBatch.register_type"
        )
        raise not_rows(type(value), fix)

    def is_collection(self, value: object) -> bool:
        return True

    def map_inside(
        self, value: object, visit: Visit, others: Sequence[object], depth: int
    ) -> object:
        if others or not _can_rebuild_fully(value):
            return value
        members = _flatten(value)
        mapped = map_inside(members, visit, (), depth + 1)
        return value if mapped is members else unflatten_struct(type(value), mapped)

    def clone(self, value: object, memo: Memo | None, depth: int) -> object:
        if not _can_rebuild_fully(value):
            return super().clone(value, memo, depth)
        members = cast(Entries, clone_value(_flatten(value), memo, depth + 1))
        return unflatten_struct(type(value), members)

    def equal(self, value: object, other: object, depth: int) -> bool:
        if type(other) is not type(value) or not _can_rebuild_fully(value):
            return False
        return same(_flatten(value), _flatten(cast(Distribution, other)), depth + 1)


register(DistributionKind(), Distribution)
for _name in torch.distributions.__all__:  # registered now, so that a file can name these classes
    if isinstance(_cls := getattr(torch.distributions, _name), type):
        _try_register(_cls)
