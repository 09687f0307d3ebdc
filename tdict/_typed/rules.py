"""The rules of typed batches. A rule checks, and may convert, the values of one annotation.

How strict a rule is depends on the `Origin` of the value. "cast" allows an array field any dtype.
"rebuilt" allows any type as well, so that only shapes are checked. "joined" converts arrays to the
declared library.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, Final, cast

import numpy as np
import torch
from torch import Size, Tensor

from .._arrays.backend import (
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
from .._tree.node import Device, N, Node, Origin, Path, Struct, as_view, build, build_like
from .._tree.structs import build_struct, same_struct_type
from .._tree.values import (
    describe,
    entries_of,
    holds_rows,
    is_mapping,
    is_none,
    map_inside,
    unbox,
    unwrap,
)
from .spec import Spec, accepts_dtype, dtype_to_allocate

# The rules of typed batches. A rule checks, and may convert, the values of one annotation.

_NUMBER_TYPES: Final = (bool, int, float, complex)


class Check:
    """The state of checking the fields of one node.

    Attributes:
        shape: The node's batch size.
        origin: How the values were obtained, which decides how strictly they are checked.
        field: The name of the field that is being checked.
        named_sizes: For each dimension name in a `Spec`, its size and the first field that had it.
    """

    def __init__(self, shape: Size, origin: Origin) -> None:
        self.shape, self.origin = shape, origin
        self.field = ""
        self.named_sizes: dict[str, tuple[int, str]] = {}


class MismatchError(Exception):
    """A value does not fit its rule. `Schema` adds the class, the field and the annotation.

    Attributes:
        error: The type of exception that the user gets.
        found: A phrase that describes the value, to follow "but got".
        fix: The sentence that says what to do.
    """

    def __init__(
        self, error: type[Exception], found: str, fix: str = "Change the value or the annotation"
    ) -> None:
        super().__init__(found)
        self.error, self.found, self.fix = error, found, fix


class Rule:
    """What one annotation accepts. This base class accepts anything.

    Attributes:
        is_batched_form: Whether the annotation names a batched form, such as `Tensor`, `Ragged`
            or a batch, and never the type of one row.
    """

    is_batched_form = False

    def conform(self, value: object, check: Check) -> object:
        """Return the coerced, unboxed `value`, converted to the declared class if necessary.

        Raise `MismatchError` if the value does not fit.
        """
        return value

    def fits_at_once(self, value: Any, shape: Size) -> bool:
        """Return True only if `value` can be stored as it is in a node of batch size `shape`.

        This is a fast path. False means only that the full check is needed.
        """
        return False

    def holds(self, cell: object) -> bool:
        """Return whether one row's Python object is of the declared type."""
        return True

    def exact_shape(self, value: object) -> Size | None:
        """Return the batch size that the annotation implies for a user's `value`, or None."""
        return None

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        """Return a blank value for batch size `shape`, or None if the annotation is too vague.

        `sizes` has the size of each named dimension.
        """
        return None

    def ragged_paths(self) -> list[Path]:
        """Return the paths, relative to the field, at which a join must make a `Ragged`."""
        return []

    def constant_paths(self) -> list[Path]:
        """Return the paths, relative to the field, that are declared as `Const`."""
        return []

    def refuse(self, value: object, check: Check) -> object:
        """Raise `MismatchError` for a value of the wrong type, or return it if it is "rebuilt"."""
        if check.origin == "rebuilt":
            return value
        shown = unwrap(value) if isinstance(value, Const) else value
        found = describe(shown)
        if isinstance(value, LIST_TYPES):
            found += " in batch size (), which is also inferred when the fields' rows disagree"
        raise MismatchError(TypeError, found)

    def conform_objects(self, value: object, check: Check) -> object:
        """Return `value` if `holds` accepts all its cells. A value without cells counts as one."""
        if check.origin == "rebuilt":
            return value
        cells = _cells_of(value)
        if cells is None:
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


def _has_sequences(value: object) -> bool:
    """Return whether `value` is a list column of arrays or lists, or a plain numeric `Ragged`."""
    if isinstance(value, Ragged):
        return access.jagged_dim(value) is None and not access.is_text(value)
    cells = value.cells() if isinstance(value, Column) else []
    return bool(cells) and all(is_array(cell) or isinstance(cell, LIST_TYPES) for cell in cells)


class ArrayRule(Rule):
    """The rule for a tensor or an ndarray.

    Attributes:
        cls: The array class, or a tuple of classes.
        spec: The dtype and the dimensions after the batch dimensions, or None.
        scalar: The X of `NDArray[X]` as a tuple of classes, or None.
        _fast_type: The exact type that `fits_at_once` accepts. With None or a tuple it accepts
            none.
    """

    is_batched_form = True

    def __init__(self, cls: Any, scalar: Any = None, spec: Spec | None = None) -> None:
        self.cls, self.spec = cls, spec
        self.scalar = scalar
        has_free_dims = spec is not None and not all(type(dim) is int for dim in spec._dims)
        self._fast_type = None if has_free_dims or scalar else cls

    def fits_at_once(self, value: Any, shape: Size) -> bool:
        if type(value) is not self._fast_type:
            return False
        spec, size = self.spec, tuple(value.shape)
        if spec is None:
            return size[: len(shape)] == shape
        dtype = value.dtype
        return size == (*shape, *spec._dims) and (
            dtype is spec._exact or accepts_dtype(spec, dtype)
        )

    def holds(self, cell: object) -> bool:
        return isinstance(cell, self.cls)

    def conform(self, value: object, check: Check) -> object:
        value = settle_guess(value, self.accepts_dtype)
        if check.origin == "joined" and is_numeric(value):
            value = to_ndarray(value) if self.cls is np.ndarray else to_tensor(value)
        if check.origin == "joined" and _has_sequences(value):
            raise MismatchError(
                TypeError,
                describe(value),
                "Rows that differ in shape make no array. Use collate with pad={key: 0}, or "
                "declare the field as Ragged",
            )
        array = value._value if isinstance(value, Const) else value
        if (
            isinstance(array, Ragged)
            and access.jagged_dim(array) is not None
            and is_tensor(access.storage_of(array))
        ):
            return value  # a jagged tensor whose batch size torch cannot represent
        if not isinstance(array, self.cls):
            if isinstance(array, np.generic) and self.cls is np.ndarray and not check.shape:
                array = np.asarray(array)  # a row of a 1-d array
            else:
                self.refuse(value, check)
                if not is_array(array):
                    return value
        if check.origin not in ("rebuilt", "cast") and not self.accepts_dtype(array.dtype):
            raise MismatchError(TypeError, describe(array))
        self.check_shape(array, 0 if isinstance(value, Const) else len(check.shape), check)
        return value

    def accepts_dtype(self, dtype: DType) -> bool:
        """Return whether the annotation allows `dtype`."""
        if self.scalar is not None and not issubclass(getattr(dtype, "type", object), self.scalar):
            return False
        return self.spec is None or accepts_dtype(self.spec, dtype)

    def check_shape(self, array: Array, batch_dims: int, check: Check) -> None:
        """Raise `MismatchError` unless the dimensions after the first `batch_dims` fit."""
        if self.spec is not None:
            check_spec(self.spec, array, batch_dims, check)

    def exact_shape(self, value: object) -> Size | None:
        return spec_shape(self.spec, value)

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        if self.spec is None or (known := _known_dims(self.spec, sizes)) is None:
            return None
        dtype = dtype_to_allocate(self.spec)
        if self.cls is not np.ndarray:
            return torch.zeros((*shape, *known), dtype=dtype, device=device)
        if self.scalar and self.spec._exact is None and self.scalar[0] in np.sctypeDict.values():
            dtype = self.scalar[0]
        return np.zeros((*shape, *known), NUMPY_DTYPES.get(dtype, dtype) or np.float32)


def _known_dims(spec: Spec, sizes: dict[str, int]) -> list[int] | None:
    """Return the sizes in `spec`, with `sizes` for the named ones, or None if any is unknown."""
    dims = [sizes.get(dim) if isinstance(dim, str) else dim for dim in spec.dims]
    known = [dim for dim in dims if dim is not None]
    return known if len(known) == len(dims) else None


def spec_shape(spec: Spec | None, value: object) -> Size | None:
    """Return the shape of an array without the dimensions of `spec`. None if either is lacking."""
    if spec is None or not is_array(value):
        return None
    return Size(value.shape[: max(value.ndim - len(spec._dims), 0)])


def check_spec(spec: Spec, array: Array, batch_dims: int, check: Check) -> None:
    """Raise `MismatchError` unless `spec` fits the dimensions of `array` after `batch_dims`.

    The size of a named dimension is recorded in `check`, and must agree with earlier fields. The
    dtype is not checked.
    """
    dims, shape = spec._dims, array.shape
    fits = len(shape) - batch_dims == len(dims)
    for i, dim in enumerate(dims if fits else ()):
        size = shape[batch_dims + i]
        if isinstance(dim, str):
            known, field = check.named_sizes.setdefault(dim, (size, check.field))
            if size != known:
                found = f"{describe(array)}, while {field!r} makes {dim!r} {known}"
                raise MismatchError(ValueError, found)
        elif dim is not None and dim != size:
            fits = False
    if not fits:
        found = f"{describe(array)} for batch size {tuple(check.shape)}"
        if len(dims) > 1 and shape[batch_dims:] == (0,):
            sizes = ", ".join(str(dim if isinstance(dim, int) else 0) for dim in dims)
            found += f". An empty list has one dimension, so give torch.zeros({sizes}) in its place"
        raise MismatchError(ValueError, found)


class JaxtypingRule(ArrayRule):
    """The rule for a jaxtyping annotation, whose dimensions may be the array's or one row's.

    Attributes:
        hint: The annotation.
        dtypes: The names or patterns of the dtypes that it allows, or None for any dtype.
    """

    def __init__(self, hint: Any, spec: Spec | None) -> None:
        is_known = hint.array_type in (Tensor, np.ndarray)
        super().__init__(hint.array_type if is_known else (Tensor, np.ndarray), None, spec)
        self._fast_type = None
        self.hint = hint
        self.dtypes = hint.dtypes if isinstance(hint.dtypes, tuple) else None

    def accepts_dtype(self, dtype: DType) -> bool:
        names = self.dtypes
        is_named = (
            names is None or dtype_name(dtype) in names or not all(type(n) is str for n in names)
        )
        return is_named and super().accepts_dtype(dtype)

    def check_shape(self, array: Array, batch_dims: int, check: Check) -> None:
        super().check_shape(array, batch_dims, check)
        # jaxtyping cannot check a shape without the dtype, which a framework may have changed.
        # A sample lacks the batch dimension that the annotation may include.
        if check.origin in ("rebuilt", "cast") or not check.shape or torch.compiler.is_compiling():
            return
        row: Any
        if isinstance(array, Tensor):
            row = torch.empty(array.shape[batch_dims:], dtype=array.dtype, device="meta")
        else:
            row = np.broadcast_to(np.zeros((), array.dtype), array.shape[batch_dims:])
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
        self.cls, self.spec = cls, spec
        self.is_numeric = cls in _NUMBER_TYPES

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
            if value._type is self.cls:
                return value
            return build_struct(self.cls, value._data, value._shape)
        if not is_array(value) or _cells_of(value) is not None:
            return self.conform_objects(value, check)
        if not self.holds_dtype(value.dtype):
            return self.refuse(value, check)
        check_spec(self.spec or _ONE_PER_ROW, value, len(check.shape), check)
        return value

    def exact_shape(self, value: object) -> Size | None:
        return spec_shape(self.spec or (_ONE_PER_ROW if self.is_numeric else None), value)

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        if self.is_numeric:
            if (dims := _known_dims(self.spec or _ONE_PER_ROW, sizes)) is None:
                return None
            dtype = self.spec and dtype_to_allocate(self.spec)
            dtype = dtype or default_dtype(number_family(self.cls))
            return torch.zeros((*shape, *dims), dtype=dtype, device=device)
        return Column(filled(None, shape), shape)


_ONE_PER_ROW: Final = Spec()


class LiteralRule(ObjectRule):
    """The rule for `Literal[...]`. An array is checked only against the first choice's type.

    Attributes:
        choices: The values that a Python object may have.
    """

    def __init__(self, choices: Sequence[Any]) -> None:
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
        takes_tuples: Whether other sequences fit too, as for `Sequence[X]`.
    """

    def __init__(self, item: Rule, takes_tuples: bool) -> None:
        self.item, self.takes_tuples = item, takes_tuples

    def holds(self, cell: object) -> bool:
        is_list = isinstance(cell, LIST_TYPES) or (self.takes_tuples and isinstance(cell, Sequence))
        return is_list and all(map(self.item.holds, cast(Iterable[object], cell)))

    def _innermost(self) -> Rule:
        return self.item._innermost() if isinstance(self.item, ListRule) else self.item

    def conform(self, value: object, check: Check) -> object:
        inner = self._innermost()
        if isinstance(value, Struct) and self.takes_tuples:
            return TupleRule([self.item], variadic=True).conform(value, check)
        if is_array(value) and isinstance(inner, ObjectRule) and inner.holds_dtype(value.dtype):
            return value
        if (is_array(value) or isinstance(value, Node)) and check.origin == "joined":
            value = Column(KINDS[type(value)].to_rows(value, check.shape), check.shape)
        if isinstance(value, Column) or not check.shape:
            # Try both meanings. In a sample, a column of X has become a single X.
            try:
                return self.item.conform_objects(value, check)
            except MismatchError as first:
                try:
                    return self.conform_objects(value, check)
                except MismatchError:
                    raise first from None
        return self.conform_objects(value, check)

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        return Column(filled(None, shape), shape)


def _conform_members(node: Node, rules: Sequence[Rule], check: Check) -> Node:
    """Check each member of `node` by its rule. Return `node`, or a view if any was converted."""
    data = {}
    for (key, member), rule in zip(node._data.items(), rules, strict=True):
        try:
            data[key] = rule.conform_stored(member, check)
        except MismatchError as mismatch:
            found = f"{mismatch.found} at {key!r}"
            raise MismatchError(mismatch.error, found, mismatch.fix) from None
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
        for rule, member in zip(self._rules_for(len(members)) or (), members, strict=False):
            if (shape := rule.exact_shape(member)) is not None:
                return shape
        return None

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
        same_dims = len(value._shape) == len(check.shape)
        inner = check if same_dims else Check(value._shape, check.origin)
        return _conform_members(value, [self.item] * len(value._data), inner)


class BatchRule(Rule):
    """The rule for a nested batch, typed or not. A plain batch is converted to the declared class.

    Attributes:
        cls: The declared class.
    """

    is_batched_form = True

    def __init__(self, cls: type[Node]) -> None:
        self.cls = cls

    def ragged_paths(self) -> list[Path]:
        return [] if self.cls._schema is None else list(self.cls._schema.ragged_paths())

    def constant_paths(self) -> list[Path]:
        return [] if self.cls._schema is None else list(self.cls._schema.constant_paths())

    def holds(self, cell: object) -> bool:
        if isinstance(cell, Node):
            return isinstance(cell, self.cls) or type(cell) is Node._untyped
        return is_mapping(cell)

    def conform(self, value: object, check: Check) -> object:
        if isinstance(value, self.cls):
            return value
        if not isinstance(value, Node) or type(value) is not Node._untyped:
            return self.refuse(value, check)
        origin = "built" if check.origin == "assigned" else check.origin
        cls = _stored_class(self.cls, value) if origin in ("loaded", "joined") else self.cls
        return as_class(cls, value, origin, nested=True)

    def exact_shape(self, value: object) -> Size | None:
        schema = self.cls._schema
        if schema is None or not is_mapping(value):
            return None
        return schema.exact_shape(entries_of(value))

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        schema = self.cls._schema
        return None if schema is None else schema.zeros(shape, device, sizes)


class GenericBatchRule(BatchRule):
    """The rule for a generic typed batch with its type arguments, such as `Step[Obs]`.

    Attributes:
        field_rules: Returns the rule for each of its fields. It is called late, since a class may
            contain itself.
    """

    def __init__(self, cls: type[Node], field_rules: Callable[[], dict[str, Rule]]) -> None:
        super().__init__(cls)
        self.field_rules = field_rules

    def conform(self, value: object, check: Check) -> object:
        node = super().conform(value, check)
        if not isinstance(node, self.cls):
            return node
        rules = [self.field_rules().get(key, Rule()) for key in node._data]
        return _conform_members(node, rules, Check(node._shape, check.origin))


def _with_subclasses(cls: type[Node]) -> Iterator[type[Node]]:
    """Yield `cls` and then its subclasses, the latest first, since one may have been redefined."""
    yield cls
    for subclass in reversed(cls.__subclasses__()):
        yield from _with_subclasses(subclass)


def _stored_class(cls: type[Node], node: Node) -> type[Node]:
    """Return the subclass of `cls` that `node` was before it was stored, or else `cls`.

    It is the one that the file names. Failing that, it is the most general one whose fields are
    the keys. Raise `MismatchError` if that leaves several.
    """
    name, keys = node.__dict__.get("_saved_class"), node._data.keys()
    if cls._schema is None or (name is None and keys <= cls._schema.fields.keys()):
        return cls
    classes = list(_with_subclasses(cls))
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

    def constant_paths(self) -> list[Path]:
        return [()]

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

    def ragged_paths(self) -> list[Path]:
        return self.options[0].ragged_paths() if len(self.options) == 1 else []

    def constant_paths(self) -> list[Path]:
        return self.options[0].constant_paths() if len(self.options) == 1 else []

    def check_missing(self) -> None:
        """Raise TypeError if the field cannot be a list column with None in some rows.

        A join makes such a column when only some of its items have a value for the field.
        """
        if self.options and all(rule.is_batched_form for rule in self.options):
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
        if has_none or (isinstance(value, Column) and len(self.options) > 1):
            try:  # different rows may fit different options
                return self.conform_objects(value, check)
            except MismatchError:
                pass
        # Prefer an option that the value already fits to an option that would convert it.
        exact = [rule for rule in self.options if rule.holds(value)]
        *earlier, last = exact or self.options or [ObjectRule(type(None))]
        for rule in earlier:
            try:
                return rule.conform(value, check)
            except (MismatchError, TypeError, ValueError):
                continue
        return last.conform(value, check)

    def exact_shape(self, value: object) -> Size | None:
        return self.options[0].exact_shape(value) if len(self.options) == 1 else None

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> object:
        made = self.options[0].zeros(shape, device, sizes) if self.options else None
        return NONE if made is None and self.is_optional else made


# What a field that is declared as `Ragged` accepts.


class RaggedRule(Rule):
    """The rule for `Ragged` and `Ragged[X]`.

    Attributes:
        row: The X, which is `Tensor`, `ndarray` or `str`. None allows all three.
        spec: The dtype and the dimensions that follow the ragged dimension, or None.
    """

    is_batched_form = True

    def __init__(self, row: type | None, spec: Spec | None) -> None:
        self.row, self.spec = row, spec

    def holds(self, cell: object) -> bool:
        return isinstance(cell, Ragged)

    def ragged_paths(self) -> list[Path]:
        return [()]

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
            value = self._converted(value)
        values = access.storage_of(value)
        if check.origin != "rebuilt":
            is_right = self.row is None or (
                access.is_text(value)
                if self.row is str
                else isinstance(values, self.row) and not access.is_text(value)
            )
            spec = None if check.origin == "cast" else self.spec  # a cast may change the dtype
            if not is_right or (spec is not None and not accepts_dtype(spec, values.dtype)):
                raise MismatchError(TypeError, describe(value))
        if self.spec is not None:
            check_spec(self.spec, values, 1, check)
        return value

    def _converted(self, value: AnyRagged) -> AnyRagged:
        """Return the result of a join with its values in the declared array library."""
        blank = self.zeros(access.batch_size_of(value), device_of(access.storage_of(value)), {})
        # If all rows are empty, the join may have guessed the dtype. Use the declared one.
        if blank is not None and not access.lengths_of(value).any():
            return blank
        convert = to_ndarray if self.row is np.ndarray else to_tensor
        return cast(AnyRagged, map_inside(value, Visit(convert, is_numeric)))

    def exact_shape(self, value: object) -> Size | None:
        return access.batch_size_of(value) if isinstance(value, Ragged) else None

    def zeros(self, shape: Size, device: Device | None, sizes: dict[str, int]) -> AnyRagged | None:
        if self.row is str:
            values: object = np.zeros(0, TEXT)
        else:
            values = ArrayRule(self.row or Tensor, None, self.spec).zeros(Size([0]), device, sizes)
        if not is_array(values):
            return None
        return from_offsets(values, np.zeros(prod(shape) + 1, np.int64), shape)
