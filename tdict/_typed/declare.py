"""Turning an annotated subclass into a dataclass whose fields live in the batch."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from inspect import Parameter
from types import FrameType
from typing import Any, Final, cast

from torch import Tensor

from .._ops.attributes import hides_key
from .._tree.node import Node
from .._tree.values import is_mapping, unwrap
from .schema import Schema, Scope

# Copied into each typed class, so that a user's extra @dataclass does not replace them.
_KEPT_FROM_DATACLASS: Final = ("__init__", "__repr__", "__eq__")


def _batch_size_field() -> dataclasses.Field[Any]:
    """Return a dataclass field that declares `batch_size` as an `InitVar`.

    `dataclasses.fields` skips an `InitVar`, while `dataclasses.replace` passes its value on.
    """
    namespace = {"__annotations__": {"batch_size": dataclasses.InitVar[Any]}, "batch_size": None}
    holder = type("Holder", (), namespace)
    return vars(_as_dataclass(holder))["__dataclass_fields__"]["batch_size"]  # type: ignore[no-any-return]


def _as_dataclass(cls: type) -> type:
    """Make `cls` a keyword-only dataclass, without generating any methods."""
    return dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=True, match_args=False)(
        cls
    )


def _getter(name: str) -> Callable[[Node], Any]:
    """Return the getter for the property that reads the field `name` from a batch."""

    def get(batch: Node) -> Any:
        try:
            value = batch._data[name]
        except KeyError:
            defaults = cast(Schema, batch._schema).defaults
            if name in defaults:  # it was removed
                return unwrap(defaults[name])
            raise AttributeError(name) from None  # Python then calls __getattr__, which explains
        return value if type(value) is Tensor else unwrap(value)

    return get


def _defining_frame() -> FrameType | None:
    """Return the frame that is running the `class` statement. Only `declare` may call this."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (
        frame.f_code.co_name == "__init_subclass__" or frame.f_globals.get("__name__") == "abc"
    ):
        frame = frame.f_back
    return frame


def _annotations_of(cls: type) -> dict[str, Any]:
    """Return the annotations of `cls` itself, without those of its bases."""
    if sys.version_info >= (3, 14):
        import annotationlib

        # Assigned, since reading `__annotations__` raises while a name is undefined.
        cls.__annotations__ = annotationlib.get_annotations(
            cls, format=annotationlib.Format.FORWARDREF
        )
    return dict(cls.__annotations__)


def _signature(fields: Iterable[dataclasses.Field[Any]]) -> inspect.Signature:
    """Return the constructor's signature for `help`. A default factory shows as `...`."""

    def keyword(name: str, default: object, hint: object = Parameter.empty) -> Parameter:
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint)

    def default_of(field: dataclasses.Field[Any]) -> object:
        if field.default_factory is not dataclasses.MISSING:
            return ...
        return Parameter.empty if field.default is dataclasses.MISSING else field.default

    parameters = [keyword(f.name, default_of(f), f.type) for f in fields if f.init]
    return inspect.Signature([*parameters, keyword("batch_size", None), keyword("device", None)])


@cache
def _keyword_init() -> Callable[..., None]:
    """Return the constructor of `NestedBatch`, with advice for fields given by position."""
    init: Callable[..., None] = Node._untyped.__init__

    @wraps(init)
    def keyword_init(self: Any, /, *args: object, **kwargs: object) -> None:
        try:
            init(self, *args, **kwargs)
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

    return keyword_init


def declare(cls: Any) -> None:
    """Make a new subclass of `NestedBatch` a typed batch, if it has or inherits fields.

    The class becomes a dataclass with a `_schema`. Each field becomes a property that reads the
    entry of the same name.
    """
    parents = [base._schema for base in cls.__mro__[1:] if vars(base).get("_schema")]
    annotations = _annotations_of(cls)
    if not annotations and not parents:
        return
    if "_schema" in vars(cls):
        raise TypeError(f"{cls.__name__} keeps its fields in the batch. Remove slots=True")
    scope = Scope(cls, _defining_frame())  # before properties replace the defaults
    original_doc = cls.__doc__
    cls.__doc__ = original_doc or cls.__name__  # or dataclass would compute a docstring
    for name in annotations:
        if name not in vars(cls) and isinstance(getattr(cls, name, None), property):
            # A redeclared field keeps its default. dataclass would use the parent's property.
            inherited = next((p.fields[name] for p in parents if name in p.fields), None)
            default = dataclasses.MISSING if inherited is None else inherited.default
            setattr(cls, name, dataclasses.field(default=default))
    _as_dataclass(cls)
    cls.__doc__ = original_doc
    all_fields = cls.__dataclass_fields__
    for parent in reversed(parents):  # a redundant @dataclass on a parent forgets its defaults
        for name, field in parent.fields.items():
            if name not in annotations and parent.scopes[name].cls is parent.cls:
                all_fields[name] = field
    fields = {field.name: field for field in dataclasses.fields(cls)}
    init_only = {
        name: field.default
        for name, field in all_fields.items()
        if name != "batch_size" and _is_init_var(field.type)
    }
    if not fields and not init_only:
        del cls.__dataclass_fields__, cls.__dataclass_params__
        return
    scopes = {name: parent.scopes[name] for parent in reversed(parents) for name in parent.fields}
    for name in fields:
        _check_name(cls, name)
        if name in annotations or name not in scopes:
            scopes[name] = scope
        setattr(cls, name, property(_getter(name)))
    arguments = [f for name, f in all_fields.items() if name in fields or name in init_only]
    has_own_init = cls.__init__ not in (Node._untyped.__init__, _keyword_init())
    cls.__signature__ = None if has_own_init else _signature(arguments)
    cls.__init__ = cls.__init__ if has_own_init else _keyword_init()
    all_fields["batch_size"] = _batch_size_field()
    for name in _KEPT_FROM_DATACLASS:
        setattr(cls, name, getattr(cls, name))
    cls._schema = Schema(cls, fields, scope, scopes, init_only)
    cls._schema.resolve(final=False)


def _is_init_var(hint: Any) -> bool:
    hint = getattr(hint, "__forward_arg__", hint)
    if isinstance(hint, str):
        return hint.split("[")[0].rsplit(".", 1)[-1] == "InitVar"
    return isinstance(hint, dataclasses.InitVar) or hint is dataclasses.InitVar


def _check_name(cls: type, name: str) -> None:
    """Raise TypeError if a field's name starts with an underscore or hides a batch's member."""
    if name.startswith("_"):
        raise TypeError(
            f"{cls.__name__}.{name}: a field cannot start with an underscore. Rename it"
        )
    if hides_key(Node._untyped, name):
        raise TypeError(
            f"{cls.__name__}.{name}: a field cannot have this name, since it would hide "
            f"NestedBatch.{name}. Rename it, for example to {name + '_'!r}"
        )
