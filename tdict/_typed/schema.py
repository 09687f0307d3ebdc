"""Checking a typed batch against its fields, on construction and on assignment."""

import re
from collections.abc import Sequence
from dataclasses import MISSING, Field
from typing import Any, TypeVar

import numpy as np
from torch import Size

from .._arrays.backend import is_array
from .._arrays.torch_private import run_while_compiling
from .._kinds.column.storage import Column
from .._kinds.constant import Const
from .._tree.coerce import as_size, coerce, infer_shape
from .._tree.errors import add_path, show_some, suggest
from .._tree.node import Device, Entries, Node, Origin, Path, add_parent, build
from .._tree.sharing import share_with_table
from .._tree.values import arrays_in, is_mapping, is_none, is_table_column, same, unwrap
from .constants import with_constants
from .hints import Scope, TypeArguments, rule_for, type_arguments
from .rules import Check, MismatchError, Rule, UnionRule

T = TypeVar("T")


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
