"""The rules of typed batches. A rule checks, and may convert, the values of one annotation.

How strict a rule is depends on the `Origin` of the value. "cast" allows an array field any dtype.
"rebuilt" allows any type as well, so that only shapes are checked. "joined" converts arrays to the
declared library.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import (
    ARRAY_TYPES,
    Array,
    device_of,
    is_array,
    is_numeric,
    is_tensor,
    to_ndarray,
    to_tensor,
)
from .._arrays.dtypes import (
    NUMPY_DTYPES,
    DType,
    default_dtype,
    dtype_name,
    family,
    is_number,
    is_number_type,
    number_family,
)
from .._arrays.torch_private import is_jagged
from .._kinds.column_storage import LIST_TYPES, Column, filled
from .._kinds.constant import NONE, Const
from .._kinds.ragged import access
from .._kinds.ragged.array import AnyRagged, Ragged, from_offsets
from .._kinds.ragged.kind import as_ragged
from .._kinds.ragged.storage import TEXT
from .._tree.casting import settle_guess
from .._tree.coerce import coerce
from .._tree.errors import add_path
from .._tree.kind import KINDS, Visit
from .._tree.node import Device, N, Node, Origin, Path, Struct, T, as_view, build, build_like
from .._tree.structs import build_struct, same_struct_type
from .._tree.values import (
    describe,
    entries_of,
    holds_rows,
    is_mapping,
    is_none,
    map_inside,
    types_of,
    unbox,
    unwrap,
)
from .spec import Spec, accepts_dtype, dtype_to_allocate

_ONE_PER_ROW: Final = Spec()
_ANY_DTYPE: Final = ("rebuilt", "cast")

# The path of each field that is declared as `Ragged` or as `Const`, with that class.
DeclaredPaths = list[tuple[Path, type]]
Rules = dict[str, "Rule"]  # by field


class Check:
    """The state of checking the fields of one node.

    Attributes:
        shape: The node's batch size.
        origin: How the values were obtained, which decides how strictly they are checked.
        field: The name of the field that is being checked.
        named_sizes: For each dimension name in a `Spec`, its size and the first field that had it.
    """

    def __init__(self, shape: Size, origin: Origin) -> None:
        self.shape, self.origin, self.field = shape, origin, ""
        self.named_sizes: dict[str, tuple[int, str]] = {}


@dataclass(eq=False)
class MismatchError(Exception):
    """A value does not fit its rule. `Schema` adds the class, the field and the annotation.

    Attributes:
        error: The type of exception that the user gets.
        found: A phrase that describes the value, to follow "but got".
        fix: The sentence that says what to do.
    """

    error: type[Exception]
    found: str
    fix: str = "Change the value or the annotation"


class Rule:
    """What one annotation accepts. This base class accepts anything.

    Attributes:
        spec: The dtype and the dimensions of one row, if the annotation gives them.
    """

    spec: Spec | None = None

    def conform(self, value: object, check: Check) -> object:
        """Return the coerced, unboxed `value`, converted to the declared class if necessary.

        Raise `MismatchError` if the value does not fit.
        """
        return value

    def fits_at_once(self, value: object, shape: Size) -> bool:
        """Return True only if `value` can be stored as it is in a node of batch size `shape`.

        This is a fast path. False means only that the full check is needed.
        """
        return False

    def holds(self, cell: object) -> bool:
        """Return whether one row's Python object is of the declared type."""
        return True

    def exact_shape(self, value: object) -> Size | None:
        """Return the batch size that the annotation implies for a user's `value`, or None."""
        if self.spec is None or not is_array(value):
            return None
        return Size(value.shape[: max(value.ndim - len(self.spec._dims), 0)])

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        """Return a blank value for batch size `shape`, or None if the annotation is too vague.

        `sizes` has the size of each named dimension.
        """
        return None

    def declared_paths(self) -> DeclaredPaths:
        """Return where the annotation has a `Ragged` or a `Const`, relative to the field."""
        return []

    def refuse(self, value: object, check: Check) -> object:
        """Raise `MismatchError` for a value of the wrong type, or return it if it is "rebuilt"."""
        if check.origin == "rebuilt":
            return value
        found = describe(unwrap(value) if isinstance(value, Const) else value)
        if isinstance(value, LIST_TYPES):
            found += " in batch size (), which is also inferred when the fields' rows disagree"
        raise MismatchError(TypeError, found)

    def conform_objects(self, value: object, check: Check) -> object:
        """Return `value` if `holds` accepts all its cells. A value without cells counts as one."""
        if check.origin == "rebuilt":
            return value
        if (cells := _cells_of(value)) is None:
            return value if self.holds(unwrap(value)) else self.refuse(value, check)
        for row, cell in enumerate(cells):
            if not self.holds(cell):
                raise MismatchError(TypeError, f"a list with {describe(cell)} in row {row}")
        return value

    def conform_stored(self, stored: object, check: Check) -> object:
        """Apply `conform` to a value that may be boxed, and return the form to store."""
        item = stored if isinstance(stored, Node) else unbox(stored)
        result = self.conform(item, check)
        return stored if result is item else coerce(result, check.shape)


def _cells_of(value: object) -> Iterable[object] | None:
    """Return the cells of a list column or an ndarray of objects, and None for other values."""
    if isinstance(value, Column):
        return value.cells()
    return value.flat if isinstance(value, np.ndarray) and value.dtype.kind == "O" else None


class ArrayRule(Rule):
    """The rule for a tensor or an ndarray.

    Attributes:
        cls: The array class, or a tuple of classes.
        spec: The dtype and the dimensions after the batch dimensions, or None.
        scalars: The NumPy scalar types that the X of `NDArray[X]` allows. Empty allows all.
        _fast_type: The exact type that `fits_at_once` accepts, or None.
    """

    def __init__(
        self, cls: type | tuple[type, ...], spec: Spec | None, scalars: tuple[type, ...] = ()
    ) -> None:
        self.cls, self.spec, self.scalars = cls, spec, scalars
        has_free_dims = spec is not None and not types_of(spec._dims) <= {int}
        self._fast_type: object = None if scalars or has_free_dims else cls

    def fits_at_once(self, value: Any, shape: Size) -> bool:
        if type(value) is not self._fast_type:
            return False
        spec, size = self.spec, tuple(value.shape)
        if spec is None:
            return size[: len(shape)] == shape
        fits_dtype = value.dtype is spec._exact or accepts_dtype(spec, value.dtype)
        return fits_dtype and size == (*shape, *spec._dims)

    def holds(self, cell: object) -> bool:
        return isinstance(cell, self.cls)

    def conform(self, value: object, check: Check) -> object:
        value = settle_guess(value, self.accepts_dtype)
        if check.origin == "joined" and is_numeric(value):
            value = to_ndarray(value) if self.cls is np.ndarray else to_tensor(value)
        array = value._value if isinstance(value, Const) else value
        is_stored_jagged = isinstance(array, Ragged) and access.jagged_dim(array) is not None
        if is_stored_jagged and is_tensor(access.storage_of(cast(AnyRagged, array))):
            return value  # a jagged tensor whose batch size torch cannot represent
        if check.origin == "joined" and isinstance(value, (Column, Ragged)):
            rows = value.cells() if isinstance(value, Column) else value
            if all(is_array(row) or isinstance(row, LIST_TYPES) for row in rows):
                fix = "Use collate with pad={key: 0}, or declare the field as Ragged"
                raise MismatchError(TypeError, f"{describe(value)}, whose rows make no array", fix)
        if isinstance(array, np.generic) and self.cls is np.ndarray and not check.shape:
            array = np.asarray(array)  # a row of a 1-d array
        if not self.holds(array):
            self.refuse(value, check)
        if is_array(array):
            if check.origin not in _ANY_DTYPE and not self.accepts_dtype(array.dtype):
                raise MismatchError(TypeError, describe(array))
            self.check_shape(array, 0 if isinstance(value, Const) else len(check.shape), check)
        return value

    def accepts_dtype(self, dtype: DType) -> bool:
        """Return whether the annotation allows `dtype`."""
        if self.scalars and not issubclass(getattr(dtype, "type", object), self.scalars):
            return False
        return self.spec is None or accepts_dtype(self.spec, dtype)

    def check_shape(self, array: Array, batch_dims: int, check: Check) -> None:
        """Raise `MismatchError` unless the dimensions after the first `batch_dims` fit."""
        if self.spec is not None:
            check_spec(self.spec, array, batch_dims, check)

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        if self.spec is None:
            return None
        dims = [sizes.get(dim) if isinstance(dim, str) else dim for dim in self.spec.dims]
        if None in dims:
            return None
        size = (*shape, *cast(list[int], dims))
        dtype: Any = dtype_to_allocate(self.spec)
        if self.cls is not np.ndarray:
            return torch.zeros(size, dtype=dtype, device=device)
        if self.scalars and self.spec._exact is None and self.scalars[0] in np.sctypeDict.values():
            dtype = self.scalars[0]
        return np.zeros(size, NUMPY_DTYPES.get(dtype, dtype) or np.float32)


def check_spec(spec: Spec, array: Array, batch_dims: int, check: Check) -> None:
    """Raise `MismatchError` unless `spec` fits the dimensions of `array` after `batch_dims`.

    The size of a named dimension is recorded in `check`, and must agree with earlier fields. The
    dtype is not checked.
    """
    dims, sizes = spec._dims, array.shape[batch_dims:]
    pairs = list(zip(dims, sizes, strict=False))
    if len(sizes) != len(dims) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
        found = f"{describe(array)} for batch size {tuple(check.shape)}"
        if len(dims) > 1 and sizes == (0,):
            empty = ", ".join(str(dim if isinstance(dim, int) else 0) for dim in dims)
            found += f". An empty list has one dimension, so give torch.zeros({empty}) in its place"
        raise MismatchError(ValueError, found)
    for dim, size in pairs:
        if isinstance(dim, str):
            known, field = check.named_sizes.setdefault(dim, (size, check.field))
            if size != known:
                found = f"{describe(array)}, while {field!r} makes {dim!r} {known}"
                raise MismatchError(ValueError, found)


class JaxtypingRule(ArrayRule):
    """The rule for a jaxtyping annotation, whose dimensions may be the array's or one row's.

    Attributes:
        hint: The annotation.
        dtypes: The names of the dtypes that it allows. None if it allows any, or has patterns.
    """

    def __init__(self, hint: Any, spec: Spec | None) -> None:
        super().__init__(hint.array_type if hint.array_type in ARRAY_TYPES else ARRAY_TYPES, spec)
        self.hint, self._fast_type = hint, None
        has_names = isinstance(hint.dtypes, tuple) and types_of(hint.dtypes) == {str}
        self.dtypes = hint.dtypes if has_names else None

    def accepts_dtype(self, dtype: DType) -> bool:
        is_named = self.dtypes is None or dtype_name(dtype) in self.dtypes
        return is_named and super().accepts_dtype(dtype)

    def check_shape(self, array: Array, batch_dims: int, check: Check) -> None:
        super().check_shape(array, batch_dims, check)
        # jaxtyping cannot check a shape without the dtype, which a framework may have changed.
        # A sample lacks the batch dimension that the annotation may include.
        if check.origin in _ANY_DTYPE or not check.shape or torch.compiler.is_compiling():
            return
        make_empty: Any = partial(torch.empty, device="meta") if is_tensor(array) else np.empty
        row = make_empty(array.shape[batch_dims:], dtype=array.dtype)
        if not (isinstance(array, self.hint) or isinstance(row, self.hint)):
            raise MismatchError(ValueError, describe(array))


class ObjectRule(Rule):
    """The rule for one row's type, such as `str` or `float`. It accepts the batched forms too.

    Attributes:
        cls: The declared type.
        spec: The `Spec` for a batched array. None means one element for each row.
        is_numeric: Whether `cls` is `bool`, `int`, `float` or `complex`. Such a field also accepts
            the lower families, as `float` accepts an int.
    """

    def __init__(self, cls: type, spec: Spec | None = None) -> None:
        self.cls, self.is_numeric = cls, cls in (bool, int, float, complex)
        self.spec = spec or (_ONE_PER_ROW if self.is_numeric else None)

    def holds(self, cell: object) -> bool:
        if self.is_numeric and is_number(cell):
            return number_family(type(cell)) <= number_family(self.cls)
        return isinstance(cell, self.cls)

    def holds_dtype(self, dtype: DType) -> bool:
        """Return whether an array of `dtype` is a batched form of the declared type."""
        kind = family(dtype)
        if self.is_numeric:
            return kind is not None and kind <= number_family(self.cls)
        if isinstance(dtype, torch.dtype):
            # Such as an IntEnum or np.float32, which stack as numbers.
            return is_number_type(self.cls) and kind == number_family(self.cls)
        return issubclass(dtype.type, self.cls)

    def conform(self, value: object, check: Check) -> object:
        if isinstance(value, Struct) and same_struct_type(value._type, self.cls):
            is_exact = value._type is self.cls
            return value if is_exact else build_struct(self.cls, value._data, value._shape)
        if not is_array(value) or _cells_of(value) is not None:
            return self.conform_objects(value, check)
        if not self.holds_dtype(value.dtype):
            return self.refuse(value, check)
        check_spec(self.spec or _ONE_PER_ROW, value, len(check.shape), check)
        return value

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        if self.spec is None or not self.is_numeric:
            return Column(filled(None, shape), shape)
        dtype = dtype_to_allocate(self.spec) or default_dtype(number_family(self.cls))
        return ArrayRule(Tensor, Spec(*self.spec.dims, dtype=dtype)).zeros(shape, device, sizes)


class LiteralRule(ObjectRule):
    """The rule for `Literal[...]`. An array is checked only against the first choice's type.

    Attributes:
        choices: The values that a Python object may have.
    """

    def __init__(self, choices: Sequence[object]) -> None:
        super().__init__(type(choices[0]))
        self.choices = choices

    def holds(self, cell: object) -> bool:
        return not is_array(cell) and cell in self.choices


class ListRule(Rule):
    """The rule for `list[X]` and the abstract sequence types.

    `list[X]` may mean a list column of X. It may also mean one row's list, so a column of lists
    fits too.

    Attributes:
        item: The rule for X.
        innermost: The rule for the X of `list[list[X]]`, at any depth.
        takes_tuples: Whether other sequences fit too, as for `Sequence[X]`.
    """

    def __init__(self, item: Rule, takes_tuples: bool) -> None:
        self.item, self.takes_tuples = item, takes_tuples
        self.innermost: Rule = item.innermost if isinstance(item, ListRule) else item

    def holds(self, cell: object) -> bool:
        is_list = isinstance(cell, LIST_TYPES) or (self.takes_tuples and isinstance(cell, Sequence))
        return is_list and all(map(self.item.holds, cast(Iterable[object], cell)))

    def conform(self, value: object, check: Check) -> object:
        inner = self.innermost
        if isinstance(value, Struct) and self.takes_tuples:
            return TupleRule([self.item], variadic=True).conform(value, check)
        if is_array(value) and isinstance(inner, ObjectRule) and inner.holds_dtype(value.dtype):
            return value
        if (is_array(value) or isinstance(value, Node)) and check.origin == "joined":
            value = Column(KINDS[type(value)].to_rows(value, check.shape), check.shape)
        if isinstance(value, Column) or not check.shape:
            # Try both meanings. In a sample, a column of X has become a single X.
            return _conform_to_any([self.item.conform_objects, self.conform_objects], value, check)
        return self.conform_objects(value, check)

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        return Column(filled(None, shape), shape)


def _conform_to_any(attempts: list[Callable[..., object]], value: object, check: Check) -> object:
    """Return the result of the first of `attempts` that succeeds, or raise the first error."""
    errors = []
    for attempt in attempts:
        try:
            return attempt(value, check)
        except (MismatchError, TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _conform_members(node: Node, rules: Sequence[Rule], check: Check) -> Node:
    """Check each member of `node` by its rule. Return `node`, or a view if any was converted."""
    data = {}
    for (key, member), rule in zip(node._data.items(), rules, strict=True):
        try:
            data[key] = rule.conform_stored(member, check)
        except MismatchError as mismatch:
            mismatch.found += f" at {key!r}"
            raise
        except (TypeError, ValueError) as error:
            raise add_path(error, key) from None
    if all(data[key] is member for key, member in node._data.items()):
        return node
    return as_view(build_like(node, data, node._shape, nested=True), node)


class TupleRule(Rule):
    """The rule for `tuple[X, Y]` and `tuple[X, ...]`.

    Attributes:
        members: The rule for each member.
        variadic: Whether the tuple may have any length, with the first rule for all its members.
    """

    def __init__(self, members: Sequence[Rule], *, variadic: bool) -> None:
        self.members, self.variadic = members, variadic

    def _rules_for(self, count: int) -> Sequence[Rule] | None:
        """Return one rule for each of `count` members, or None if that length does not fit."""
        rules = [self.members[0]] * count if self.variadic else self.members
        return rules if len(rules) == count else None

    def holds(self, cell: object) -> bool:
        if not isinstance(cell, tuple) or (rules := self._rules_for(len(cell))) is None:
            return False
        return all(rule.holds(member) for rule, member in zip(rules, cell, strict=True))

    def conform(self, value: object, check: Check) -> object:
        if not isinstance(value, Struct):
            return self.conform_objects(value, check)
        rules = self._rules_for(len(value._data))
        if rules is None or not issubclass(value._type, tuple):
            return self.refuse(value, check)
        return _conform_members(value, rules, check)

    def exact_shape(self, value: object) -> Size | None:
        members = value if isinstance(value, tuple) else ()
        pairs = zip(self._rules_for(len(members)) or (), members, strict=False)
        shapes = (rule.exact_shape(member) for rule, member in pairs)
        return next((shape for shape in shapes if shape is not None), None)

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        members = tuple(rule.zeros(shape, device, sizes) for rule in self.members)
        return None if self.variadic or any(member is None for member in members) else members


class MappingRule(Rule):
    """The rule for a mapping, such as `dict[str, X]` or a `TypedDict`.

    Attributes:
        item: The rule for every value. The keys are not checked.
    """

    def __init__(self, item: Rule) -> None:
        self.item = item

    def holds(self, cell: object) -> bool:
        return is_mapping(cell)

    def conform(self, value: object, check: Check) -> object:
        if not (isinstance(value, Node) and is_mapping(value)):
            return self.conform_objects(value, check)
        inner = check if value._shape == check.shape else Check(value._shape, check.origin)
        return _conform_members(value, [self.item] * len(value._data), inner)


class BatchRule(Rule):
    """The rule for a nested batch, typed or not. A plain batch is converted to the declared class.

    Attributes:
        cls: The declared class.
        schema: Its schema, or None if it is not typed.
        field_rules: For a generic class with type arguments, such as `Step[Obs]`, returns the rule
            for each field. It is called late, since a class may contain itself.
    """

    def __init__(self, cls: type[Node], field_rules: Callable[[], Rules] | None = None) -> None:
        self.cls, self.schema, self.field_rules = cls, cls._schema, field_rules

    def declared_paths(self) -> DeclaredPaths:
        return [] if self.schema is None else self.schema.declared_paths()

    def holds(self, cell: object) -> bool:
        is_plain = type(cell) is Node._untyped or (is_mapping(cell) and not isinstance(cell, Node))
        return is_plain or isinstance(cell, self.cls)

    def conform(self, value: object, check: Check) -> object:
        if not isinstance(value, self.cls):
            if not isinstance(value, Node) or type(value) is not Node._untyped:
                return self.refuse(value, check)
            origin = "built" if check.origin == "assigned" else check.origin
            cls = _stored_class(self.cls, value) if origin in ("loaded", "joined") else self.cls
            value = as_class(cls, value, origin, nested=True)
        if self.field_rules is None:
            return value
        rules = [self.field_rules().get(key, Rule()) for key in value._data]
        return _conform_members(value, rules, Check(value._shape, check.origin))

    def exact_shape(self, value: object) -> Size | None:
        schema = self.schema
        return schema.exact_shape(entries_of(value)) if schema and is_mapping(value) else None

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        return None if self.schema is None else self.schema.zeros(shape, device, sizes)


def with_subclasses(cls: type[T]) -> Iterator[type[T]]:
    """Yield `cls` and then its subclasses, the latest first, since one may have been redefined."""
    yield cls
    for subclass in reversed(cls.__subclasses__()):
        yield from with_subclasses(subclass)


def _stored_class(cls: type[Node], node: Node) -> type[Node]:
    """Return the subclass of `cls` that `node` was before it was stored, or else `cls`.

    It is the one that the file names. Failing that, it is the most general one whose fields are
    the keys. Raise `MismatchError` if that leaves several.
    """
    name, keys = node.__dict__.get("_saved_class"), node._data.keys()
    if cls._schema is None or (name is None and keys <= cls._schema.fields.keys()):
        return cls
    classes = list(with_subclasses(cls))
    named = [c for c in classes if c.__qualname__ == name]
    alike = [c for c in classes if c._schema is not None and c._schema.fields.keys() == keys]
    general = [c for c in alike if not any(base in alike for base in c.__bases__)]
    if not named and len(names := sorted({c.__qualname__ for c in general})) > 1:
        found = f"the fields of {' or '.join(names)}"
        raise MismatchError(TypeError, found, "Declare the field as one of them")
    return ([c for c in named if c in alike] or named or general or [cls])[0]


def as_class(cls: type[N], node: Node, origin: Origin, nested: bool = False) -> N:
    """Return `node` if it is a `cls`, and otherwise a checked `cls` that is a view of it.

    `origin` decides how strict the check is. `nested` says whether the result is a nested batch.
    """
    if isinstance(node, cls):
        return node
    if cls._schema is not None:
        node = cls._schema.with_constants(node)
    result = as_view(build(cls, dict(node._data), node._shape, nested), node)
    # A `cat` of nothing has no rows, and no way to know what its fields would have held.
    is_nothing = origin != "built" and not node._data and node._shape == (0,)
    if cls._schema is not None and not is_nothing:
        cls._schema.fill(result, node._data, node._shape, origin)
    return result


class ConstRule(Rule):
    """The rule for `Annotated[X, Const]`. `Schema` wraps the value before the rule sees it.

    Attributes:
        inner: The rule for X.
    """

    def __init__(self, inner: Rule) -> None:
        self.inner = inner

    def declared_paths(self) -> DeclaredPaths:
        return [((), Const)]

    def holds(self, cell: object) -> bool:
        return self.inner.holds(cell)

    def conform(self, value: object, check: Check) -> object:
        if not isinstance(value, Const):
            return self.refuse(value, check)
        if isinstance(self.inner, ArrayRule):
            return self.inner.conform(value, check)
        return self.inner.conform_objects(value, check)


class UnionRule(Rule):
    """The rule for a union, including `X | None`.

    Attributes:
        options: The rule for each alternative other than None.
        is_optional: Whether None is an alternative.
    """

    def __init__(self, options: Sequence[Rule], is_optional: bool) -> None:
        self.options, self.is_optional = options, is_optional

    def declared_paths(self) -> DeclaredPaths:
        return self.options[0].declared_paths() if len(self.options) == 1 else []

    def check_missing(self) -> None:
        """Raise TypeError if the field cannot be a list column with None in some rows.

        A join makes such a column when only some of its items have a value for the field.
        """
        if all(isinstance(rule, (ArrayRule, RaggedRule, BatchRule)) for rule in self.options):
            raise TypeError(
                "some items have this field and others have None, which would make it a list. Say "
                "what the gaps hold with fill={key: value}, or give every item the field"
            )

    def holds(self, cell: object) -> bool:
        return (self.is_optional and cell is None) or any(rule.holds(cell) for rule in self.options)

    def conform(self, value: object, check: Check) -> object:
        if self.is_optional and is_none(value):
            return value
        has_none = isinstance(value, Column) and any(cell is None for cell in value.cells())
        if has_none and check.origin == "joined":
            self.check_missing()
        # Prefer an option that the value already fits to an option that would convert it.
        exact = [rule for rule in self.options if rule.holds(value)]
        attempts: list[Callable[..., object]] = [rule.conform for rule in exact or self.options]
        if has_none or (isinstance(value, Column) and len(self.options) > 1):
            attempts.insert(0, self.conform_objects)  # different rows may fit different options
        return _conform_to_any(attempts, value, check)

    def exact_shape(self, value: object) -> Size | None:
        return self.options[0].exact_shape(value) if len(self.options) == 1 else None

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        made = self.options[0].zeros(shape, device, sizes)
        return NONE if made is None and self.is_optional else made


class RaggedRule(Rule):
    """The rule for `Ragged` and `Ragged[X]`.

    Attributes:
        row: The X, which is `Tensor`, `ndarray` or `str`. None allows all three.
        spec: The dtype and the dimensions that follow the ragged dimension, or None.
    """

    def __init__(self, row: type | None, spec: Spec | None) -> None:
        self.row, self.spec = row, spec

    def holds(self, cell: object) -> bool:
        return isinstance(cell, Ragged)

    def declared_paths(self) -> DeclaredPaths:
        return [((), Ragged)]

    def conform(self, value: object, check: Check) -> object:
        # One row of a Ragged reads as a plain array or string, so a sample may pass that form.
        is_row = not check.shape and (isinstance(value, str) or (is_numeric(value) and value.ndim))
        if is_row or is_jagged(value) or (check.origin == "joined" and holds_rows(value)):
            value = access.as_plain(as_ragged(value, check.shape))
        if not isinstance(value, Ragged):
            return self.refuse(value, check)
        if self.spec is not None:
            value = cast(AnyRagged, settle_guess(value, partial(accepts_dtype, self.spec)))
        if check.origin == "joined":
            blank = self.zeros(access.batch_size_of(value), device_of(access.storage_of(value)), {})
            if blank is not None and not access.lengths_of(value).any():
                value = blank  # with only empty rows, the join may have guessed the dtype
            convert = to_ndarray if self.row is np.ndarray else to_tensor
            value = cast(AnyRagged, map_inside(value, Visit(convert, is_numeric)))
        values = access.storage_of(value)
        row_type = str if access.is_text(value) else type(values)
        if not issubclass(row_type, self.row or object):
            self.refuse(value, check)
        if self.spec is not None:
            if check.origin not in _ANY_DTYPE and not accepts_dtype(self.spec, values.dtype):
                raise MismatchError(TypeError, describe(value))
            check_spec(self.spec, values, 1, check)
        return value

    def exact_shape(self, value: object) -> Size | None:
        return access.batch_size_of(value) if isinstance(value, Ragged) else None

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> AnyRagged | None:
        rule = ArrayRule(self.row or Tensor, self.spec)
        values = np.zeros(0, TEXT) if self.row is str else rule.zeros(Size([0]), device, sizes)
        offsets = np.zeros(prod(shape) + 1, np.int64)
        return from_offsets(values, offsets, shape) if is_array(values) else None
