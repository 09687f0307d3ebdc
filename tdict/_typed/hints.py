"""Evaluating the annotations of a typed batch, and choosing the rule for each."""

import builtins
import sys
import types
import typing
from collections import ChainMap, abc
from functools import cache, partial
from typing import (
    Annotated,
    Any,
    ForwardRef,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
)

import numpy as np
import torch
import typing_extensions
from torch import Tensor

from .._kinds.constant import Const
from .._kinds.ragged.array import Ragged
from .._tree.errors import MAX_DEPTH
from .._tree.kind import KINDS
from .._tree.node import Node
from .ragged_rule import RaggedRule
from .rules import (
    ArrayRule,
    BatchRule,
    ConstRule,
    GenericBatchRule,
    JaxtypingRule,
    ListRule,
    LiteralRule,
    MappingRule,
    ObjectRule,
    Rule,
    TupleRule,
    UnionRule,
)
from .spec import Spec


class _UnknownMeta(type):
    """Makes `_Unknown.name` and `_Unknown[item]` evaluate to `_Unknown`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> Any:
        return cls


class _Unknown(metaclass=_UnknownMeta):
    """Replaces a name that is undefined at run time, such as an import under `TYPE_CHECKING`."""


class Scope(dict[str, Any]):
    """The namespace in which a class's string annotations are evaluated.

    A name is looked up as the class's name, then among the types and constants in its body, then in
    the defining frame, the module and the builtins, and last among the class's other attributes. A
    name that is found nowhere gives `_Unknown`.

    Attributes:
        cls: The class whose body has the annotations.
        frame: The frame that defined the class. It is kept only while a name is missing, since a
            function may define that name further down.
        body: The attributes that the class was defined with, including its fields' defaults.
        is_complete: False once a name was missing, or an annotation could not be evaluated.
        is_final: Whether the class is in use, so that no more names are expected.
    """

    def __init__(self, cls: type, frame: types.FrameType | None) -> None:
        super().__init__()
        self.cls, self.frame, self.body = cls, frame, dict(vars(cls))
        self.is_complete, self.is_final = True, False

    def __missing__(self, name: str) -> Any:
        if name == self.cls.__name__:
            return self.cls
        # A field or a method may be named after a type, as `date` or `list` are.
        is_member = hasattr(type(vars(self.cls).get(name)), "__get__")
        parameters = {p.__name__: p for p in getattr(self.cls, "__type_params__", ())}
        module = getattr(sys.modules.get(self.cls.__module__), "__dict__", {})
        frames = (self.frame.f_locals, self.frame.f_globals) if self.frame else ()
        for names in ({} if is_member else self.body, parameters, *frames, module, vars(builtins)):
            if name in names:
                # Kept, since the name may be rebound, and the frame may be gone, by the next time.
                self[name] = names[name]
                return names[name]
        attribute = self.body.get(name, getattr(self.cls, name, None))
        if isinstance(attribute, (int, tuple, type, torch.dtype, Spec)):
            return attribute
        self.is_complete = False
        return _Unknown

    def resolve(self, hint: Any) -> Any:
        """Return `hint`, evaluated if it is a string or a forward reference.

        An annotation that only type checkers can read gives `Any`. Raise TypeError if that would
        drop a `Spec` for good.
        """
        for _ in range(MAX_DEPTH):
            # Python 3.14 keeps the parts of a forward reference that it could evaluate by name.
            names = ChainMap(getattr(hint, "__extra_names__", None) or {}, self)
            if isinstance(hint, ForwardRef):
                hint = hint.__forward_arg__
            if not isinstance(hint, str):
                break
            try:
                hint = eval(hint, self, names)  # the class's own source, as in get_type_hints
            except (TypeError, AttributeError) as error:
                if self.is_final and "Spec(" in hint:
                    raise TypeError(
                        f"cannot evaluate the annotation {hint!r} of {self.cls.__name__}. Define "
                        "each name that it uses, in the class or in its module"
                    ) from error
                self.is_complete = False
                return Any
        return hint


class TypeArgument(NamedTuple):
    """What a type variable stands for: an annotation, with all that is needed to evaluate it."""

    hint: Any
    scope: Scope
    arguments: "TypeArguments"


TypeArguments = dict[TypeVar, TypeArgument]


def _bind(hint: Any, scope: Scope, arguments: TypeArguments) -> TypeArguments:
    """Return the type variables that a `hint` such as `Step[Obs]` sets."""
    pairs = zip(getattr(get_origin(hint), "__parameters__", ()), get_args(hint), strict=False)
    return {variable: TypeArgument(arg, scope, arguments) for variable, arg in pairs}


def type_arguments(cls: Any, owner: type, arguments: TypeArguments) -> TypeArguments:
    """Return what the type variables of `owner` are in a subclass `cls` that has `arguments`."""
    if cls is owner:
        return arguments
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if owner in getattr(origin, "__mro__", ()):
            bound = _bind(base, cls._schema.scope, arguments)
            if found := type_arguments(origin, owner, bound):
                return found
    return {}


def rule_for(
    hint: Any, scope: Scope, arguments: TypeArguments, spec: Spec | None = None, depth: int = 0
) -> Rule:
    """Return the rule for the annotation `hint`. An annotation that cannot be checked accepts all.

    Args:
        hint: The annotation, which may be a string.
        scope: The namespace for evaluating strings.
        arguments: What the type variables stand for. Any other stands for its bound.
        spec: The `Spec` from an enclosing `Annotated`, if any.
        depth: The number of annotations around `hint`, which stops a recursive alias.
    """
    hint = scope.resolve(hint)
    origin, args = get_origin(hint), get_args(hint)
    if depth > 8:
        return Rule()

    def inner(part: Any, spec: Spec | None = spec) -> Rule:
        return rule_for(part, scope, arguments, spec, depth + 1)

    if isinstance(hint, TypeVar):
        if hint in arguments:
            return rule_for(*arguments[hint], spec, depth)
        options = list(map(inner, hint.__constraints__))
        return UnionRule(options, is_optional=False) if options else inner(hint.__bound__ or Any)
    if origin is Annotated:
        rule = inner(args[0], next((note for note in args[1:] if isinstance(note, Spec)), spec))
        return ConstRule(rule) if any(note is Const for note in args[1:]) else rule
    if origin is typing.Final:
        return inner(args[0])
    if origin is Union or origin is types.UnionType:
        options = [inner(arg) for arg in args if arg is not type(None)]
        return UnionRule(options, type(None) in args)
    if origin is Literal:
        return LiteralRule(args)
    if hint is None:
        return UnionRule([], is_optional=True)
    if isinstance(hint, typing.NewType):
        return inner(hint.__supertype__)
    cls = origin or hint
    if type(cls).__name__ == "TypeAliasType":
        return inner(cls.__value__[args] if args else cls.__value__)
    if cls is Any or cls is _Unknown or cls is object or not isinstance(cls, type):
        return Rule() if spec is None else ArrayRule((Tensor, np.ndarray), None, spec)
    if args and issubclass(cls, Node) and cls._schema is not None:
        bound = _bind(hint, scope, arguments)
        return GenericBatchRule(cls, cache(partial(cast(Any, cls._schema).make_rules, bound)))
    return _rule_for_class(cls, args, spec, inner)


def _rule_for_class(cls: type, args: tuple[Any, ...], spec: Spec | None, inner: Any) -> Rule:
    """Return the rule for `cls[args]`. `inner` returns the rule for one of the `args`."""
    if cls.__module__.startswith("jaxtyping") or type(cls).__module__.startswith("jaxtyping"):
        return JaxtypingRule(cls, spec)
    if issubclass(cls, Tensor) or type(cls).__name__ == "tensortype":  # torch.LongTensor
        return ArrayRule(cls if issubclass(cls, Tensor) else Tensor, None, spec)
    if issubclass(cls, np.ndarray):
        return ArrayRule(np.ndarray, _scalar_types(args), spec)
    if issubclass(cls, Ragged):
        row = (get_origin(args[0]) or args[0]) if args else None
        return RaggedRule(row if row in (Tensor, np.ndarray, str) else None, spec)
    if KINDS[cls].is_foreign:  # it is converted on entry, and may be stored as any of many kinds
        return Rule()
    if issubclass(cls, Node):
        return BatchRule(cls)
    if cls is tuple:
        variadic = not args or args[-1] is ...
        members = [inner(arg) for arg in args if arg is not ...]
        return TupleRule(members or [Rule()], variadic=variadic)
    if cls in (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection):
        return ListRule(inner(args[0]) if args else Rule(), cls not in (list, abc.MutableSequence))
    if typing_extensions.is_typeddict(cls) or issubclass(cls, abc.Mapping):
        return MappingRule(inner(args[1]) if len(args) == 2 else Rule())
    return Rule() if typing_extensions.is_protocol(cls) else ObjectRule(cls, spec)


def _scalar_types(args: tuple[Any, ...]) -> tuple[type, ...] | None:
    """Return the NumPy scalar types that `NDArray[X]` allows, or None if they are not known.

    `NDArray[X]` is `ndarray[shape, dtype[X]]`, and `args` is that pair. X may be a union.
    """
    inner = get_args(args[1]) if len(args) == 2 else ()
    if not inner:
        return None
    is_union = get_origin(inner[0]) in (Union, types.UnionType)
    options = [get_origin(x) or x for x in (get_args(inner[0]) if is_union else inner)]
    known = all(isinstance(x, type) and issubclass(x, np.generic) for x in options)
    return tuple(options) if known else None
