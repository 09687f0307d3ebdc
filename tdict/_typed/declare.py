"""Turning an annotated subclass into a dataclass whose fields live in the batch."""

import dataclasses
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING, Field
from functools import partial
from inspect import Parameter
from types import FrameType
from typing import Any

from torch import Tensor

from .._ops.attributes import hides_key
from .._tree.node import Node
from .._tree.values import is_mapping, unwrap
from .schema import Fields, Schema, Scope


@dataclasses.dataclass(kw_only=True)
class _BatchSize:
    """Has the field that gives each typed class `batch_size` as an `InitVar`.

    `dataclasses.fields` skips an `InitVar`, while `dataclasses.replace` passes its value on.
    """

    batch_size: dataclasses.InitVar[object] = None


def _getter(name: str) -> Callable[[Node], object]:
    """Return the getter of the field `name`. Once the field is removed, it gives the default."""

    def get(batch: Any) -> object:
        try:
            value = batch._data[name]
        except KeyError:
            if (value := batch._schema.fields[name].default) is MISSING:
                raise AttributeError(name) from None  # Python then calls __getattr__ to explain
        return value if type(value) is Tensor else unwrap(value)

    return get


def _defining_frame() -> FrameType | None:
    """Return the frame that is running the `class` statement. Only `declare` may call this."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_code.co_name != "__init_subclass__" and frame.f_globals.get("__name__") != "abc":
            return frame
    return None


def _annotations_of(cls: type) -> dict[str, object]:
    """Return the annotations of `cls` itself, without those of its bases."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        # Assigned, since reading `__annotations__` raises while a name is undefined.
        cls.__annotations__ = get_annotations(cls, format=Format.FORWARDREF)
    return dict(cls.__annotations__)


def _signature(fields: Iterable[Field[object]]) -> inspect.Signature:
    """Return the constructor's signature for `help`. A default factory shows as `...`."""
    keyword = partial(Parameter, kind=Parameter.KEYWORD_ONLY, default=None)
    parameters = []
    for field in fields:
        no_default = Parameter.empty if field.default_factory is MISSING else ...
        default = no_default if field.default is MISSING else field.default
        parameters.append(keyword(field.name, default=default, annotation=field.type))
    return inspect.Signature([*parameters, keyword("batch_size"), keyword("device")])


def _keyword_init(self: Any, /, *args: object, **kwargs: object) -> None:
    """Construct the batch from its fields, which are given by keyword."""
    try:
        Node._untyped.__init__(self, *args, **kwargs)
    except (TypeError, ValueError) as error:
        is_size = all(isinstance(arg, (int, tuple, type(None))) for arg in args[1:])
        if not args or (len(args) <= 2 and is_mapping(args[0]) and is_size):
            raise
        name = type(self).__name__
        keywords = ", ".join(f"{f.name}=..." for f in self._schema.fields.values() if f.init)
        raise TypeError(
            f"{name} takes its fields by keyword, as in {name}({keywords}). For other data, "
            f"use {name}.from_dict, {name}.stack or {name}.from_table"
        ) from error


def declare(cls: Any) -> None:
    """Make a new subclass of `NestedBatch` a typed batch, if it has or inherits fields.

    The class becomes a dataclass with a `_schema`. Each field becomes a property that reads the
    entry of the same name.
    """
    parents = [base._schema for base in reversed(cls.__mro__[1:]) if vars(base).get("_schema")]
    annotations = _annotations_of(cls)
    if not annotations and not parents:
        return
    if "_schema" in vars(cls):
        raise TypeError(f"{cls.__name__} keeps its fields in the batch. Remove slots=True")
    scope = Scope(cls, _defining_frame())  # before properties replace the defaults
    all_fields = _make_dataclass(cls, annotations, parents)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    all_fields.pop("batch_size", None)
    init_only = {name: f.default for name, f in all_fields.items() if _is_init_var(f.type)}
    if not fields and not init_only:
        del cls.__dataclass_fields__, cls.__dataclass_params__
        return
    scopes = {name: parent.scopes[name] for parent in parents for name in parent.fields}
    for name in fields:
        if name.startswith("_") or hides_key(Node._untyped, name):
            raise TypeError(
                f"{cls.__name__}.{name}: a field cannot start with an underscore, or hide a member "
                f"of NestedBatch. Rename it, for example to {name.lstrip('_') + '_'!r}"
            )
        if name in annotations or name not in scopes:
            scopes[name] = scope
        setattr(cls, name, property(_getter(name)))
    cls.__signature__ = None
    if cls.__init__ in (Node._untyped.__init__, _keyword_init):
        arguments = [f for name, f in all_fields.items() if name in fields or name in init_only]
        cls.__signature__ = _signature(field for field in arguments if field.init)
        cls.__init__ = _keyword_init
    all_fields.update(_BatchSize.__dataclass_fields__)
    for name in ("__init__", "__repr__", "__eq__"):
        setattr(cls, name, getattr(cls, name))  # or a user's extra @dataclass would replace it
    cls._schema = Schema(cls, fields, scope, scopes, init_only)
    cls._schema.resolve(final=False)


def _make_dataclass(cls: type, annotated: Collection[str], parents: list[Schema]) -> Fields:
    """Make `cls` a keyword-only dataclass with no generated methods, and return its fields.

    They include each `InitVar` and `ClassVar`. `annotated` has the names in the class's own body,
    and `parents` start with the most basic class.
    """
    # A redundant @dataclass on a parent forgets the defaults, so they come from the schemas.
    inherited = {
        name: field
        for parent in parents
        for name, field in parent.fields.items()
        if parent.scopes[name].cls is parent.cls
    }
    for name in annotated:
        if name not in vars(cls) and isinstance(getattr(cls, name, None), property):
            # A redeclared field keeps its default. dataclass would use the parent's property.
            default = inherited[name].default if name in inherited else MISSING
            setattr(cls, name, dataclasses.field(default=default))
    cls.__doc__ = cls.__doc__ or "A typed batch."  # dataclass would show the wrong signature
    dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=True, match_args=False)(cls)
    fields: Fields = vars(cls)["__dataclass_fields__"]
    fields.update({name: field for name, field in inherited.items() if name not in annotated})
    return fields


def _is_init_var(hint: object) -> bool:
    hint = getattr(hint, "__forward_arg__", hint)
    if isinstance(hint, str):
        return hint.split("[")[0].rsplit(".", 1)[-1] == "InitVar"
    return isinstance(hint, dataclasses.InitVar) or hint is dataclasses.InitVar
