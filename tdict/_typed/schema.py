"""The `Schema` of a typed class: its annotations, evaluated into rules and applied to its fields.

A field that is declared as `Annotated[int, Const]` takes a plain value. It is wrapped in `Const`
before anything else looks at it, since a bare number would force the batch size `()`, and a join
would turn it into one value per row.
"""

import builtins
import dataclasses
import re
import sys
import types
import typing
from collections import ChainMap, abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, Field, dataclass
from functools import cache, partial
from typing import (
    Annotated,
    Any,
    Final,
    ForwardRef,
    Literal,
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

from .._arrays.backend import is_array, is_tensor
from .._arrays.torch_private import run_while_compiling
from .._join.joiner import as_samples, listed
from .._kinds.column_storage import Column
from .._kinds.constant import Const
from .._kinds.ragged.array import Ragged
from .._ops.rows import GatheredRows
from .._tree.coerce import as_batch, as_size, coerce, infer_shape
from .._tree.errors import MAX_DEPTH, AtKey, add_path, short_repr, show_some, suggest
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
from .._tree.walk import shallow_copy
from .rules import (
    ArrayRule,
    BatchRule,
    Check,
    ConstRule,
    DeclaredPaths,
    JaxtypingRule,
    ListRule,
    LiteralRule,
    MappingRule,
    MismatchError,
    ObjectRule,
    RaggedRule,
    Rule,
    Rules,
    TupleRule,
    UnionRule,
)
from .spec import Spec

T = TypeVar("T")
Fields = dict[str, Field[object]]
# For each type variable, a function that makes the rule for what it stands for.
TypeArguments = dict[object, Callable[[Spec | None, int], Rule]]

_MAX_HINT_DEPTH: Final = 8  # stops a recursive alias


def items_with_constants(
    cls: type[Node], items: Iterable[object], names: Sequence[str] | None = None
) -> Iterable[object]:
    """Return the `items` of a join that is to give a `cls`, with its constant fields wrapped."""
    schema = cls._schema
    has_constants = schema is not None and any(kind is Const for _, kind in schema.declared_paths())
    if schema is None or not has_constants or type(items) is GatheredRows:
        return items
    items = listed(items)
    return items and list(map(schema.with_constants, as_samples(items, names)[0]))


def _with_constant(data: object, path: Path) -> object:
    """Return `data`, or a batch or mapping like it in which the value at `path` is a constant."""
    key = path[0]
    if not is_mapping(data) or key not in entries_of(data):
        return data
    if KINDS[type(data)].is_foreign:
        data = as_batch(data)  # it knows its batch size, which a dict of its entries would not
    old = entries_of(data)[key]
    with AtKey(key):
        new = _with_constant(old, path[1:]) if path[1:] else _as_constant(old, data)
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
        cells = Column(KINDS[type(value)].to_rows(value, holder._shape), holder._shape).cells()
    odd = next((i for i, cell in enumerate(cells) if not same(cells[0], cell)), None)
    if cells and odd is None:
        return Const(cells[0])
    found = f"{describe(value)}, which has no rows to read it from"
    if odd is not None:
        found = f"{short_repr(cells[0])} in row 0 and {short_repr(cells[odd])} in row {odd}"
    raise ValueError(
        f"expected one value for all rows, since the field is declared as Const, got {found}. Set "
        "the entry to Const(value), or remove Const from the annotation"
    )


class _UnknownMeta(type):
    """Makes `_Unknown.name` and `_Unknown[item]` evaluate to `_Unknown`."""

    def __getattr__(cls, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: object) -> object:
        return cls


class _Unknown(metaclass=_UnknownMeta):
    """Replaces a name that is undefined at run time, such as an import under `TYPE_CHECKING`."""


class Scope(dict[str, object]):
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
        self.cls, self.frame, self.body = cls, frame, dict(vars(cls))
        self.is_complete, self.is_final = True, False

    def __missing__(self, name: str) -> object:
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
                return self.setdefault(name, names[name])
        attribute = self.body.get(name, getattr(self.cls, name, None))
        if isinstance(attribute, (int, tuple, type, torch.dtype, Spec)):
            return attribute
        self.is_complete = False
        return _Unknown

    def resolve(self, hint: object) -> object:
        """Return `hint`, evaluated if it is a string or a forward reference.

        An annotation that only type checkers can read gives `object`. Raise TypeError if that would
        drop a `Spec` for good.
        """
        for _ in range(MAX_DEPTH):
            # Python 3.14 keeps the parts of a forward reference that it could evaluate by name.
            names = ChainMap(getattr(hint, "__extra_names__", None) or {}, self)
            hint = hint.__forward_arg__ if isinstance(hint, ForwardRef) else hint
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
                return object
        return hint


def _bind(hint: object, scope: Scope, arguments: TypeArguments) -> TypeArguments:
    """Return the type variables that a `hint` such as `Step[Obs]` sets."""
    pairs = zip(getattr(get_origin(hint), "__parameters__", ()), get_args(hint), strict=False)
    return {variable: partial(rule_for, arg, scope, arguments) for variable, arg in pairs}


def _type_arguments(cls: Any, owner: type, arguments: TypeArguments) -> TypeArguments:
    """Return what the type variables of `owner` are in a subclass `cls` that has `arguments`."""
    if cls is owner:
        return arguments
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if owner in getattr(origin, "__mro__", ()):
            bound = _bind(base, cls._schema.scope, arguments)
            if found := _type_arguments(origin, owner, bound):
                return found
    return {}


def rule_for(
    hint: object, scope: Scope, arguments: TypeArguments, spec: Spec | None = None, depth: int = 0
) -> Rule:
    """Return the rule for the annotation `hint`. An annotation that cannot be checked accepts all.

    Args:
        hint: The annotation, which may be a string.
        scope: The namespace for evaluating strings.
        arguments: What the type variables stand for. Any other stands for its bound.
        spec: The `Spec` from an enclosing `Annotated`, if any.
        depth: The number of annotations around `hint`.
    """
    if depth > _MAX_HINT_DEPTH:
        return Rule()
    hint = scope.resolve(hint)
    cls: Any = get_origin(hint) or (types.NoneType if hint is None else hint)
    args = get_args(hint)
    inner = partial(rule_for, scope=scope, arguments=arguments, spec=spec, depth=depth + 1)
    if isinstance(hint, TypeVar):
        if hint in arguments:
            return arguments[hint](spec, depth)
        options = list(map(inner, hint.__constraints__))
        return UnionRule(options, is_optional=False) if options else inner(hint.__bound__ or object)
    if args and cls in (Annotated, Final):
        rule = inner(args[0], spec=next((arg for arg in args if isinstance(arg, Spec)), spec))
        return ConstRule(rule) if any(note is Const for note in args[1:]) else rule
    if cls in (Union, types.UnionType):
        options = [inner(arg) for arg in args if arg is not types.NoneType]
        return UnionRule(options, is_optional=types.NoneType in args)
    if cls is Literal:
        return LiteralRule(args)
    if isinstance(hint, typing.NewType):
        return inner(hint.__supertype__)
    if type(cls).__name__ == "TypeAliasType":
        return inner(cls.__value__[args] if args else cls.__value__)
    if not isinstance(cls, type) or cls in (Any, _Unknown, object):
        return Rule() if spec is None else ArrayRule((Tensor, np.ndarray), spec)
    if args and isinstance(schema := getattr(cls, "_schema", None), Schema):
        bound = _bind(hint, scope, arguments)
        return BatchRule(cls, cache(partial(schema.make_rules, bound)))
    return _rule_for_class(cls, args, spec, inner)


def _rule_for_class(
    cls: type, args: tuple[object, ...], spec: Spec | None, inner: Callable[[object], Rule]
) -> Rule:
    """Return the rule for `cls[args]`. `inner` returns the rule for one of the `args`."""
    if cls.__module__.startswith("jaxtyping") or type(cls).__module__.startswith("jaxtyping"):
        return JaxtypingRule(cls, spec)
    if issubclass(cls, Tensor) or type(cls).__name__ == "tensortype":  # torch.LongTensor
        return ArrayRule(cls if issubclass(cls, Tensor) else Tensor, spec)
    if issubclass(cls, np.ndarray):
        return ArrayRule(np.ndarray, spec, _scalar_types(args[1]) if len(args) == 2 else ())
    if issubclass(cls, Ragged):
        row = (get_origin(args[0]) or args[0]) if args else None
        return RaggedRule(next((t for t in (Tensor, np.ndarray, str) if t is row), None), spec)
    if KINDS[cls].is_foreign and KINDS[cls].has_keys:  # another library's batch is converted
        return Rule()
    if issubclass(cls, Node):
        return BatchRule(cls)
    if cls is tuple:
        members = [inner(arg) for arg in args if arg is not ...]
        return TupleRule(members or [Rule()], variadic=not args or args[-1] is ...)
    if cls in (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection):
        return ListRule(inner(args[0]) if args else Rule(), cls not in (list, abc.MutableSequence))
    if typing_extensions.is_typeddict(cls) or issubclass(cls, abc.Mapping):
        return MappingRule(inner(args[1]) if len(args) == 2 else Rule())
    return Rule() if typing_extensions.is_protocol(cls) else ObjectRule(cls, spec)


def _scalar_types(hint: object) -> tuple[type, ...]:
    """Return the NumPy scalar types in the hint `dtype[X]`, or () if any is unknown."""
    options = get_args(hint)
    if options and get_origin(options[0]) in (Union, types.UnionType):
        options = get_args(options[0])
    classes = tuple(get_origin(option) or option for option in options)
    are_known = all(isinstance(cls, type) and issubclass(cls, np.generic) for cls in classes)
    return classes if are_known else ()


@dataclass(eq=False, repr=False)
class Schema:
    """The fields of one typed class, and the rules that check them.

    Attributes:
        cls: The typed class.
        fields: The dataclass fields by name, including inherited ones.
        scope: The namespace of the class itself.
        scopes: For each field, the namespace of the class that annotated it.
        init_only: The default of each `InitVar`, or `MISSING` if it has none.
        rules: The rule for each field. These are provisional until `is_resolved`.
        is_resolved: Whether the annotations have been evaluated for the last time.
        _declared_paths: The result of `declared_paths`. It is None until the class is first used.
    """

    cls: type[Node]
    fields: Fields
    scope: Scope
    scopes: dict[str, Scope]
    init_only: dict[str, object]
    rules: Rules = dataclasses.field(default_factory=dict)
    is_resolved: bool = False
    _declared_paths: DeclaredPaths | None = None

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

    def make_rules(self, arguments: TypeArguments) -> Rules:
        """Return the rule for each field, if the class's type variables have these `arguments`."""
        rules = {}
        for name, field in self.fields.items():
            scope = self.scopes[name]
            rule = rule_for(field.type, scope, _type_arguments(self.cls, scope.cls, arguments))
            options = rule.options if isinstance(rule, UnionRule) else [rule]
            if any(isinstance(each, ObjectRule) and KINDS[each.cls].is_foreign for each in options):
                raise TypeError(
                    f"{self._declaration(name)}, but a table column reads back as an array or a "
                    "list. Declare it as np.ndarray, or as list[str] for text"
                )
            rules[name] = rule
        return rules

    def _declaration(self, name: str) -> str:
        """Return the start of an error message, such as "Step.obs is declared as Tensor"."""
        return f"{self.cls.__name__}.{name} is declared as {_show_hint(self.fields[name].type)}"

    def _resolved_rules(self) -> Rules:
        if self._declared_paths is None:
            _prepare(self.cls)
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
        # A nested batch may have more dimensions than this one.
        for array in filter(is_array, entries.values()) if nested else ():
            while nested is not None and len(nested) > 1 and array.shape[: len(nested)] != nested:
                nested = nested[:-1]
        return nested

    def _is_default(self, name: str, value: object) -> bool:
        """Return whether `value` equals the field's default, or is for an `InitVar`."""
        if (field := self.fields.get(name)) is None:
            return name in self.init_only
        if field.default is MISSING:
            return type(value) is list and not value and field.default_factory is list
        # An array is data even if it happens to equal the default.
        is_plain = isinstance(value, (int, float, complex, tuple, np.generic))
        is_equal = is_plain and not arrays_in(value) and same(field.default, value)
        return is_equal or value is field.default

    def fill(self, node: Node, entries: Entries, shape: Size | None, origin: Origin) -> None:
        """Check `entries`, add the defaults, and store them as the contents of `node`.

        The batch size is `shape`, or is inferred if that is None. `__post_init__` runs if
        `origin` is "built", or if `entries` lack a field that only it can set.
        """
        cls: Any = self.cls
        if cls.__dataclass_params__.frozen:
            raise TypeError(f"the rows of {cls.__name__} can be written. Remove frozen=True")
        runs_post_init = hasattr(cls, "__post_init__") and (
            origin == "built" or not all(f.init or f.name in entries for f in self.fields.values())
        )
        rules = self._resolved_rules()
        entries = self.with_constants(entries) if self._declared_paths else entries
        if shape is None:
            shape = self.exact_shape(entries)
        if shape is None:
            shape = infer_shape([v for k, v in entries.items() if not self._is_default(k, v)])
        if entries.keys() != rules.keys() or self.init_only:
            entries = self._complete(entries, origin == "built" or runs_post_init)
        check, data = Check(shape, origin), {}
        for name, rule in rules.items():
            if name in entries:
                value = entries[name]
                fits = rule.fits_at_once(value, shape)
                data[name] = value if fits else self._conform(node, name, value, check)
        node.__dict__["_data"], node.__dict__["_shape"] = data, shape
        if runs_post_init:
            cls.__post_init__(node, *[entries[name] for name in self.init_only])

    def _complete(self, entries: Entries, needs_init_vars: bool) -> Entries:
        """Return `entries` with the defaults added. Raise TypeError for a wrong or missing name."""
        for name, value in entries.items():
            if name not in self.fields and name not in self.init_only:
                is_mask = is_tensor(value) and value.dtype is torch.bool
                fix = f". To keep a mask, declare `{name}: Tensor`, or call NestedBatch's method"
                raise TypeError(self.no_field(name) + (fix if is_mask else ""))
        values = {**self.init_only, **entries}
        for name, field in self.fields.items():
            if name not in values and (default := _default_of(field)) is not MISSING:
                values[name] = default
        needed = [name for name, field in self.fields.items() if field.init]
        needed += self.init_only if needs_init_vars else []
        if missing := [name for name in needed if values.get(name, MISSING) is MISSING]:
            raise TypeError(
                f"{self.cls.__name__} is missing the field {show_some(map(repr, missing))}. Pass a "
                "value, or give the field a default"
            )
        return self.with_constants(values)

    def check_joined(self, name: str, values: Sequence[object], joined: object) -> None:
        """Raise if joining the items' `values` made a list column of a field that cannot be one."""
        if not isinstance(joined, Column):
            return
        if ((name,), Const) in self.declared_paths():
            raise ValueError(
                f"{self.cls.__name__}.{name} is declared as Const, but the items differ. Join only "
                "items that agree, or remove Const from the annotation"
            )
        rule = self._resolved_rules().get(name)
        if isinstance(rule, UnionRule) and any(map(is_none, values)):
            rule.check_missing()

    def declared_paths(self) -> DeclaredPaths:
        """Return the fields, at any depth, that are declared as `Ragged` or as `Const`."""
        self._resolved_rules()
        return self._declared_paths or []

    def ragged_paths(self) -> list[Path]:
        """Return the paths at which a join must make a `Ragged`."""
        return [path for path, cls in self.declared_paths() if cls is Ragged]

    def with_constants(self, data: T) -> T:
        """Return a batch or entries like `data`, with `Const` around the fields declared so."""
        for path, cls in self.declared_paths():
            if cls is Const:
                data = cast(T, _with_constant(data, path))
        return data

    def check_removal(self, name: str) -> None:
        """Raise TypeError unless the field `name` has a default to read once it is removed."""
        if name in self.fields and self.fields[name].default is MISSING:
            raise TypeError(
                f"cannot remove {self.cls.__name__}.{name}, which has no default. Use "
                f"exclude({name!r}), which gives a plain batch, or give the field the default None"
            )

    def no_field(self, name: str) -> str:
        """Return the error message for `name`, which is not a field."""
        return f"{self.cls.__name__} has no field {name!r}. {suggest(name, self.fields, 'fields')}"

    def _conform(self, node: Node, name: str, value: object, check: Check) -> object:
        """Coerce and check `value` for the field `name` of `node`, and return the form to store."""
        check.field = name
        is_sequence = type(value) is tuple or (type(value) is list and check.shape[:1] != (0,))
        if is_sequence and check.shape and self._is_default(name, value):
            value = Const(value)  # a default is the same for all rows
        try:
            try:
                stored = coerce(value, check.shape)
            except ValueError as error:
                raise MismatchError(ValueError, f"a value that does not fit: {error}") from None
            stored = self.rules[name].conform_stored(stored, check)
        except MismatchError as mismatch:
            message = f"{self._declaration(name)}, but got {mismatch.found}. {mismatch.fix}"
            raise mismatch.error(message) from None
        except (TypeError, ValueError) as error:
            add_path(error, name)
            raise
        add_parent(stored, node)
        if is_table_column(value):
            share_with_table(node, [stored])
        return stored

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
            field = self.fields[name]
            made = None if field.default is None else rule.zeros(shape, device, sizes)
            entries[name] = _default_of(field) if made is None else made
            if entries[name] is MISSING:
                fix = "Give it a Spec with every size, and pass named sizes to zeros as keywords"
                fix = "Give it a default" if ((name,), Const) in self.declared_paths() else fix
                raise ValueError(f"{self._declaration(name)}, which zeros cannot allocate. {fix}")
        node = build(self.cls, {}, shape)
        self.fill(node, entries, shape, "rebuilt")
        return node


@run_while_compiling
def _prepare(cls: Any) -> None:
    """Make the final rules and paths of `cls`. torch.compile runs this instead of tracing it."""
    schema = cls._schema
    if not schema.is_resolved:
        schema.resolve(final=True)
    schema._declared_paths = []  # ends the recursion if the class contains itself
    inside = [(name, rule.declared_paths()) for name, rule in schema.rules.items()]
    schema._declared_paths = [((name, *p), kind) for name, paths in inside for p, kind in paths]


def _default_of(field: Field[object]) -> object:
    """Return the default of `field`, made anew if it has a factory, or `MISSING` if it has none."""
    return field.default if field.default_factory is MISSING else field.default_factory()


def _show_hint(hint: object) -> str:
    """Return an annotation much as it was written, without the modules of its classes."""
    hint = getattr(hint, "__forward_arg__", hint)
    text = (hint if isinstance(hint, str) else repr(hint)).replace("typing.", "")
    return re.sub(r"<class '(?:[^']*\.)?(\w+)'>", r"\1", text)
