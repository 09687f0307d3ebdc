"""Checking a typed batch against its fields, on construction and on assignment."""

import builtins
import re
import sys
import types
import typing
from collections import ChainMap, abc
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, Field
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
from torch import Size, Tensor

from .._arrays.backend import is_array
from .._arrays.torch_private import run_while_compiling
from .._join.joiner import as_samples, listed
from .._kinds.column_storage import Column
from .._kinds.constant import Const
from .._kinds.ragged.array import Ragged
from .._ops.rows import GatheredRows
from .._tree.coerce import as_batch, as_size, coerce, infer_shape
from .._tree.errors import MAX_DEPTH, add_path, short_repr, show_some, suggest
from .._tree.kind import KINDS
from .._tree.node import Device, Entries, Node, Origin, Path, add_parent, as_view, build, build_like
from .._tree.sharing import share_with_table
from .._tree.values import (
    arrays_in,
    describe,
    entries_of,
    holds_rows,
    is_mapping,
    is_none,
    is_table_column,
    same,
    unwrap,
)
from .._tree.walk import shallow_copy, unbind_first
from .rules import (
    ArrayRule,
    BatchRule,
    Check,
    ConstRule,
    GenericBatchRule,
    JaxtypingRule,
    ListRule,
    LiteralRule,
    MappingRule,
    MismatchError,
    ObjectRule,
    RaggedRule,
    Rule,
    TupleRule,
    UnionRule,
)
from .spec import Spec

# Fields that are declared as the same for all rows, as in `Annotated[int, Const]`.
#
# Such a field takes a plain value. It is wrapped in `Const` before anything else looks at it, since
# a bare number would force the batch size `()`, and a join would turn it into one value per row.

T = TypeVar("T")


def with_constants(data: T, paths: Sequence[Path]) -> T:
    """Return a batch or a mapping like `data`, in which the values at `paths` are constants.

    `data` is not changed. If it has nothing to wrap, it is returned itself.
    """
    for path in paths:
        data = _with_constant(data, path)
    return data


def items_with_constants(
    cls: type[Node], items: Iterable[object], names: Sequence[str] | None = None
) -> Iterable[object]:
    """Return the `items` of a join that is to give a `cls`, with its constant fields wrapped."""
    paths = cls._schema.constant_paths() if cls._schema is not None else ()
    if not paths or type(items) is GatheredRows:
        return items
    items = listed(items)
    return items and [with_constants(item, paths) for item in as_samples(items, names)[0]]


def _with_constant(data: Any, path: Path) -> Any:
    key = path[0]
    if not is_mapping(data) or key not in entries_of(data):
        return data
    if KINDS[type(data)].is_foreign:
        data = as_batch(data)  # it knows its batch size, which a dict of its entries would not
    old = entries_of(data)[key]
    try:
        new = _with_constant(old, path[1:]) if path[1:] else _as_constant(old, data)
    except ValueError as error:
        raise add_path(error, key) from None
    if new is old:
        return data
    if not isinstance(data, Node):
        return {**entries_of(data), key: new}
    entries = {**shallow_copy(data)._data, key: new}
    return as_view(build_like(data, entries, data._shape, data._nested), data)


def _as_constant(value: object, holder: object) -> object:
    """Return `value`, an entry of `holder`, as a constant. If it has rows, they must be equal."""
    if type(value) is Const:
        return value
    if not (isinstance(holder, Node) and holder._shape and holds_rows(value)):
        return Const(unwrap(value))
    if is_array(value) and value.ndim == len(holder._shape):
        cells = value.reshape(-1).tolist()  # Python numbers, as the field was given them
    else:
        rows = [build_like(holder, {"cell": value}, holder._shape)]
        for _ in holder._shape:
            rows = [row for part in rows for row in unbind_first(part)]
        cells = [unwrap(row._data["cell"]) for row in rows]
    odd = next((i for i, cell in enumerate(cells) if not same(cells[0], cell)), None)
    if cells and odd is None:
        return Const(cells[0])
    found = (
        f"{describe(value)}, which has no rows to read it from"
        if odd is None
        else f"{short_repr(cells[0])} in row 0 and {short_repr(cells[odd])} in row {odd}"
    )
    raise ValueError(
        f"expected one value for all rows, since the field is declared as Const, got {found}. Set "
        "the entry to Const(value), or remove Const from the annotation"
    )


# Evaluating the annotations of a typed batch, and choosing the rule for each.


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


# Checking a typed batch against its fields, on construction and on assignment.


class Schema:
    """The fields of one typed class, and the rules that check them.

    Attributes:
        cls: The typed class.
        name: The name of the class, for errors.
        fields: The dataclass fields by name, including inherited ones.
        scope: The namespace of the class itself.
        scopes: For each field, the namespace of the class that annotated it.
        init_only: The default of each `InitVar`, or `MISSING` if it has none.
        defaults: The default of each field that has one.
        factories: The default factory of each field that has one.
        set_later: The fields with `init=False`, which the constructor does not require.
        rules: The rule for each field. These are provisional until `is_resolved`.
        is_resolved: Whether the annotations have been evaluated for the last time.
        _ragged_paths: The cached result of `ragged_paths`.
    """

    def __init__(
        self,
        cls: type[Node],
        fields: dict[str, Field[Any]],
        scope: Scope,
        scopes: dict[str, Scope],
        init_only: dict[str, Any],
    ) -> None:
        self.cls, self.name = cls, cls.__name__
        self.fields, self.scope, self.scopes = fields, scope, scopes
        self.init_only = init_only
        self.defaults = {n: f.default for n, f in fields.items() if f.default is not MISSING}
        self.factories: dict[str, Any] = {
            n: f.default_factory for n, f in fields.items() if f.default_factory is not MISSING
        }
        self.set_later = [name for name, field in fields.items() if not field.init]
        self.rules: dict[str, Rule] = {}
        self.is_resolved = False
        self._ragged_paths: list[Path] | None = None
        self._constant_paths: list[Path] | None = None

    def resolve(self, *, final: bool) -> None:
        """Evaluate the annotations, and make the rules.

        This runs when the class is defined. If a name is undefined then, it runs again at first use
        with `final` set. A name that is still undefined goes unchecked.
        """
        scopes = [self.scope, *self.scopes.values()]
        for scope in scopes:
            scope.is_final |= final
        self.rules = self.make_rules({})
        if final or all(scope.is_complete for scope in scopes):
            self.is_resolved = True
            self.scope.frame = None

    def make_rules(self, arguments: TypeArguments) -> dict[str, Rule]:
        """Return the rule for each field, if the class's type variables have these `arguments`."""
        rules = {}
        for name, field in self.fields.items():
            scope = self.scopes[name]
            rules[name] = rule_for(
                field.type, scope, type_arguments(self.cls, scope.cls, arguments)
            )
        return rules

    def _resolved_rules(self) -> dict[str, Rule]:
        if not self.is_resolved:
            _resolve_now(self.cls)
        return self.rules

    def exact_shape(self, entries: Entries) -> Size | None:
        """Return the batch size that the annotations imply for `entries`, or None."""
        nested = None
        for name, rule in self._resolved_rules().items():
            shape = rule.exact_shape(entries[name]) if name in entries else None
            if shape is not None and not is_mapping(entries[name]):
                return shape
            if shape is not None and (nested is None or len(shape) < len(nested)):
                nested = shape
        if nested is not None and len(nested) > 1:
            # A nested batch may have more dimensions than this one.
            for value in entries.values():
                while is_array(value) and len(nested) > 1 and value.shape[: len(nested)] != nested:
                    nested = nested[:-1]
        return nested

    def infer(self, entries: Entries) -> Size:
        """Return the batch size implied by the annotations, or else by the non-default values."""
        shape = self.exact_shape(entries)
        if shape is not None:
            return shape
        return infer_shape([v for k, v in entries.items() if not self._is_default(k, v)])

    def _is_default(self, name: str, value: object) -> bool:
        """Return whether `value` equals the field's default, or is for an `InitVar`."""
        if type(value) is list and not value:
            return self.factories.get(name) is list
        default = self.defaults.get(name, MISSING)
        if name in self.init_only or default is value:
            return True
        if default is MISSING:
            return False
        # An array is data even if it happens to equal the default.
        is_plain = isinstance(value, (int, float, complex, tuple, np.generic))
        return is_plain and not arrays_in(value) and same(default, value)

    def fill(self, node: Node, entries: Entries, shape: Size | None, origin: Origin) -> None:
        """Check `entries`, add the defaults, and store them as the contents of `node`.

        The batch size is `shape`, or is inferred if that is None. `__post_init__` runs if
        `origin` is "built", or if `entries` lack a field that only it can set.
        """
        if self.cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
            raise TypeError(
                f"{self.name} is a batch, whose rows can be written. Remove frozen=True"
            )
        runs_post_init = hasattr(self.cls, "__post_init__") and (
            origin == "built" or any(name not in entries for name in self.set_later)
        )
        entries = self.with_constants(entries)
        if shape is None:
            shape = self.infer(entries)
        rules = self._resolved_rules()
        extras: list[object] = []
        if entries.keys() != rules.keys() or self.init_only:
            entries, extras = self._complete(entries, origin == "built" or runs_post_init)
        check, data = Check(shape, origin), {}
        for name, rule in rules.items():
            if name in entries:
                value = entries[name]
                fits = rule.fits_at_once(value, shape)
                data[name] = value if fits else self._conform(node, name, value, check)
        state = node.__dict__
        state["_data"] = data
        state["_shape"] = shape
        if runs_post_init:
            node.__post_init__(*extras)  # type: ignore[attr-defined]

    def _complete(self, entries: Entries, needs_init_vars: bool) -> tuple[Entries, list[object]]:
        """Return `entries` with the defaults added, and the arguments for `__post_init__`.

        Raise TypeError for an unknown or a missing field.
        """
        for name in entries:
            if name not in self.fields and name not in self.init_only:
                raise TypeError(self.no_field(name))
        made = {name: make() for name, make in self.factories.items() if name not in entries}
        values = self.with_constants({**self.init_only, **self.defaults, **made, **entries})
        needed = [name for name in self.fields if name not in self.set_later]
        needed += self.init_only if needs_init_vars else []
        missing = [name for name in needed if values.get(name, MISSING) is MISSING]
        if missing:
            raise TypeError(
                f"{self.name} is missing the field {show_some(map(repr, missing))}. Pass a value, "
                "or give the field a default"
            )
        return values, [values[name] for name in self.init_only]

    def check_joined(self, name: str, values: Sequence[object], joined: object) -> None:
        """Raise if joining the items' `values` made a list column of a field that cannot be one."""
        if not isinstance(joined, Column):
            return
        if (name,) in self.constant_paths():
            raise ValueError(
                f"expected one value for all rows, since {self.name}.{name} is declared as Const, "
                "but the items differ. Join only items that agree, or remove Const from the "
                "annotation"
            )
        rule = self._resolved_rules().get(name)
        if isinstance(rule, UnionRule) and any(map(is_none, values)):
            rule.check_missing()

    def ragged_paths(self) -> list[Path]:
        """Return the paths of the fields, at any depth, that are declared as `Ragged`."""
        if self._ragged_paths is None:
            _find_ragged_paths(self.cls)
        return self._ragged_paths or []

    def constant_paths(self) -> list[Path]:
        """Return the paths of the fields, at any depth, that are declared as `Const`."""
        if self._constant_paths is None:
            _find_constant_paths(self.cls)
        return self._constant_paths or []

    def with_constants(self, data: T) -> T:
        """Return a batch or entries like `data`, with `Const` around the fields declared so."""
        paths = self.constant_paths()
        return with_constants(data, paths) if paths else data

    def check_removal(self, name: str) -> None:
        """Raise TypeError unless the field `name` has a default to read once it is removed."""
        if name in self.fields and name not in self.defaults:
            raise TypeError(
                f"cannot remove {self.name}.{name}, which has no default. Use exclude({name!r}), "
                "which gives a plain batch, or give the field the default None"
            )

    def no_field(self, name: str) -> str:
        """Return the error message for `name`, which is not a field."""
        return f"{self.name} has no field {name!r}. {suggest(name, self.fields, 'fields')}"

    def _conform(self, node: Node, name: str, value: object, check: Check) -> object:
        """Coerce and check `value` for the field `name` of `node`, and return the form to store."""
        check.field = name
        if type(value) is list and check.shape and check.shape[0] and self._is_default(name, value):
            value = Const(value)  # an empty default cannot be a column
        elif type(value) is tuple and check.shape and self._is_default(name, value):
            value = Const(value)
        try:
            try:
                stored = coerce(value, check.shape)
            except ValueError as error:
                raise MismatchError(ValueError, f"a value that does not fit: {error}") from None
            stored = self.rules[name].conform_stored(stored, check)
            add_parent(stored, node)
            if is_table_column(value):
                share_with_table(node, [stored])
            return stored
        except MismatchError as mismatch:
            raise mismatch.error(
                f"{self.name}.{name} is declared as {_show_hint(self.fields[name].type)}, but got "
                f"{mismatch.found}. {mismatch.fix}"
            ) from None
        except (TypeError, ValueError) as error:
            add_path(error, name)
            raise

    def coerce(self, node: Node, entries: Entries) -> Entries:
        """Check `entries`, which are about to be assigned to `node`, and return the forms to store.

        Named dimensions must agree with the fields that are not being assigned. Raise KeyError for
        a key that is not a field.
        """
        for name in entries:
            if name not in self.fields:
                raise KeyError(self.no_field(name))
        rules = self._resolved_rules()
        casting = node._casting or set()
        check = Check(node._shape, "rebuilt")
        for name, value in node._data.items():
            if name not in entries and is_array(value) and name in rules:
                check.field = name
                try:
                    rules[name].conform(value, check)  # only to learn its named sizes
                except MismatchError:
                    continue  # apply() may have changed its shape
        data = {}
        for name, value in self.with_constants(entries).items():
            # A cast may change a dtype. A value that it left unchanged needs no type check.
            is_kept = name in casting and entries[name] is unwrap(node._data.get(name))
            check.origin = "rebuilt" if is_kept else "cast" if name in casting else "assigned"
            data[name] = self._conform(node, name, value, check)
        if casting:
            casting.difference_update(entries)
        return data

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> Node:
        """Return a batch of size `shape` with blank fields, allocated from the annotations.

        `sizes` has the size of each named dimension. A field that defaults to None stays None. A
        field that cannot be allocated gets its default, and raises ValueError if it has none.
        """
        entries, sizes = {}, {name: as_size(size, name) for name, size in sizes.items()}
        for name, rule in self._resolved_rules().items():
            if name in self.defaults and self.defaults[name] is None:
                continue
            made = rule.zeros(shape, device, sizes)
            if made is not None:
                entries[name] = made
            elif name not in self.defaults and name not in self.factories:
                fix = (
                    "Give it a default"
                    if (name,) in self.constant_paths()
                    else "Give it a Spec with every size, and pass named sizes to zeros as keywords"
                )
                raise ValueError(
                    f"cannot allocate {self.name}.{name} from its annotation, "
                    f"{_show_hint(self.fields[name].type)}. {fix}"
                )
        node = build(self.cls, {}, shape)
        self.fill(node, {**self.defaults, **entries}, shape, "rebuilt")
        return node


@run_while_compiling
def _resolve_now(cls: Any) -> None:
    """Make the final rules of `cls`. torch.compile runs this function instead of tracing it."""
    cls._schema.resolve(final=True)


@run_while_compiling
def _find_ragged_paths(cls: Any) -> None:
    """Cache the ragged paths of `cls`. torch.compile runs this function instead of tracing it."""
    schema = cls._schema
    schema._ragged_paths = []  # ends the recursion if the class contains itself
    rules = schema._resolved_rules().items()
    schema._ragged_paths = [(name, *path) for name, rule in rules for path in rule.ragged_paths()]


@run_while_compiling
def _find_constant_paths(cls: Any) -> None:
    """Cache the constant paths of `cls`, as `_find_ragged_paths` does the ragged ones."""
    schema = cls._schema
    schema._constant_paths = []
    rules = schema._resolved_rules().items()
    schema._constant_paths = [(name, *p) for name, rule in rules for p in rule.constant_paths()]


def _show_hint(hint: Any) -> str:
    hint = getattr(hint, "__forward_arg__", hint)
    if isinstance(hint, type) and not hasattr(hint, "__origin__"):
        return hint.__name__
    text = (hint if isinstance(hint, str) else repr(hint)).replace("typing.", "")
    return re.sub(r"<class '(?:[^']*\.)?(\w+)'>", r"\1", text)
