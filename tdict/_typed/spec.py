"""The public `Spec`, which declares the shape and dtype of a field."""

from typing import Any, Final

import numpy as np
import torch
from numpy.typing import DTypeLike

from .._arrays.dtypes import (
    BOOL,
    COMPLEX,
    FLOAT,
    INTEGER,
    TORCH_DTYPES,
    DType,
    default_dtype,
    family,
)

_FAMILIES: Final[dict[object, int]] = {bool: BOOL, int: INTEGER, float: FLOAT, complex: COMPLEX}


class Spec:
    """The shape and dtype of one row of a typed batch's field, for use in `Annotated`.

    A typed batch checks its specs when you build it or assign a field. A wrong shape raises
    ValueError, and a wrong dtype raises TypeError.

    - Specs tell the class which dimensions are the batch size, so it can infer more than one.
    - `zeros` allocates a batch from the specs. Pass the size of each named dimension as a keyword.
      `zeros` cannot allocate a dimension that is None. A field that defaults to None stays None.
    - For a `Ragged` field, the spec describes the dimensions after the ragged one.
    - jaxtyping's `Float[Tensor, "batch 3"]` can take the place of a spec. Its dimensions may
      describe the whole array or one row. Its names are not compared across fields.

    What the annotations of a typed batch accept, with or without a spec:

    - `Tensor`, `np.ndarray` and `NDArray[np.float32]` accept that type of array. `Ragged`,
      `Ragged[np.ndarray]` and `Ragged[str]` accept ragged rows.
    - One row's type, such as `str` or your own class, accepts one value, a list column or an array.
    - `list[X]` accepts a list column of `X`, or one row's list and its batched forms.
    - Another typed batch accepts an instance, or a mapping that is converted to one.
    - `tuple[X, Y]`, `dict[str, X]`, unions and `Literal` check their members in turn.
    - A type variable accepts what a subclass or a field gives for it, as in `Step[Obs]`, and
      otherwise its bound.
    - A table column, such as `pd.Series`, is refused, since it reads back as an array or a list.
      Declare that form, or `list[pd.Series]` for a column in each row.
    - `Any`, protocols, and names that exist only under `TYPE_CHECKING` accept anything.

    When a typed batch is checked:

    - Keywords, `from_dict` and `dataclasses.replace` check names, types, shapes and dtypes, and
      run `__post_init__`.
    - `stack` and `collate` of plain samples, and `load`, check the same. They run
      `__post_init__` only if the data lacks a field with `init=False`.
    - `Step(mapping)`, which is how frameworks rebuild a batch, checks only names and shapes.
    - An operation that keeps the keys checks nothing. If only some items of a join have an
      optional array or batch field, the join raises, and asks for `fill`.

    `field(default_factory=...)`, `InitVar`, properties and `dataclasses.fields` work as in any
    dataclass. Adding `@dataclass` does no harm, although `slots` and `frozen` are refused.
    A field's name cannot start with an underscore or be a method's.

    Args:
        dims: The dimensions that follow the batch dimensions. Each is an int for a fixed size, None
            for any size, or a name. A name must have the same size in all the fields of a batch.
            `Spec()`, with no dimensions, means one number per row.
        dtype: An exact dtype. Matching torch and NumPy dtypes count as equal. `float`, `int`,
            `bool` or `complex` allows any dtype of that category, and None allows every dtype.

    Raises:
        TypeError: A dimension is not a size, a name or None, or `dtype` is not a dtype.

    Examples:
        >>> class Text(NestedBatch):
        ...     ids: Annotated[Tensor, Spec("length", dtype=int)]
        ...     score: Annotated[Tensor, Spec(dtype=torch.float32)]
        >>> Text(ids=torch.ones(5, 2, 7).long(), score=torch.ones(5, 2)).batch_size
        torch.Size([5, 2])
        >>> Text.zeros(2, length=3)
        Text(batch_size=[2])
          ids: i64[2, 3]
          score: f32[2]
    """

    __slots__ = ("_dims", "_dtype", "_exact")

    def __init__(
        self, *dims: int | str | None, dtype: torch.dtype | DTypeLike | None = None
    ) -> None:
        for dim in dims:
            if not (dim is None or isinstance(dim, str) or (type(dim) is int and dim >= 0)):
                raise TypeError(
                    f"each dimension of a Spec is a size, a name or None, got {dim!r}. Pass them "
                    "one by one, as in Spec(3, 'length', None)"
                )
        self._dims = dims
        self._dtype = dtype
        self._exact: DType | None = None  # set if `dtype` is exact, in torch's form if torch has it
        if dtype is not None and not (isinstance(dtype, type) and dtype in _FAMILIES):
            exact = dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype)
            self._exact = TORCH_DTYPES.get(exact, exact)

    @property
    def dims(self) -> tuple[int | str | None, ...]:
        """The dimensions that follow the batch dimensions.

        Examples:
            >>> Spec(3, "length", None).dims
            (3, 'length', None)
        """
        return self._dims

    @property
    def dtype(self) -> Any:
        """The `dtype` argument as you passed it: a dtype, a type such as `float`, or None.

        Examples:
            >>> Spec(3, dtype=torch.uint8).dtype
            torch.uint8
        """
        return self._dtype

    def __repr__(self) -> str:
        parts = [repr(dim) for dim in self._dims]
        if self._dtype is not None:
            parts.append(f"dtype={getattr(self._dtype, '__name__', self._dtype)}")
        return f"Spec({', '.join(parts)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def accepts_dtype(spec: Spec, dtype: DType) -> bool:
    """Return whether `spec` allows `dtype`.

    Matching torch and NumPy dtypes count as equal. A NumPy dtype with no size, such as `str`,
    allows every size.
    """
    exact = spec._exact
    if exact is None:
        return spec._dtype is None or family(dtype) == _FAMILIES[spec._dtype]
    if isinstance(dtype, torch.dtype):
        return isinstance(exact, torch.dtype) and dtype == exact
    if isinstance(exact, torch.dtype):
        return TORCH_DTYPES.get(dtype.newbyteorder("=")) == exact
    return bool(dtype == exact or (not exact.itemsize and dtype.kind == exact.kind))


def dtype_to_allocate(spec: Spec) -> DType | None:
    """Return the exact dtype of `spec`, or its family's default, or None if it has no dtype."""
    if spec._exact is not None or spec._dtype is None:
        return spec._exact
    return default_dtype(_FAMILIES[spec._dtype])
