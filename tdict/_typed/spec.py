"""Spec: the shape and dtype that a field declares."""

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

_FAMILIES: Final[dict[Any, int]] = {bool: BOOL, int: INTEGER, float: FLOAT, complex: COMPLEX}


class Spec:
    """The trailing dimensions and the dtype of a field, for use in `Annotated`.

    Each dimension is an int, None for any size, or a name that must have one size in all the
    fields of the class. No dimensions means one number per row. `dtype` is an exact torch or NumPy
    dtype, or `float`, `int` or `bool` for any of that kind.

    >>> class Step(NestedBatch):
    ...     obs: Annotated[Tensor, Spec(4, dtype=torch.float32)]
    >>> Step(obs=torch.zeros(5, 2, 4)).batch_size
    torch.Size([5, 2])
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
        self._dtype: Any = dtype
        self._exact: Any = None
        if dtype is not None and not (isinstance(dtype, type) and dtype in _FAMILIES):
            exact = dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype)
            self._exact = TORCH_DTYPES.get(exact, exact)

    @property
    def dims(self) -> tuple[int | str | None, ...]:
        """The dimensions that follow the batch dimensions."""
        return self._dims

    @property
    def dtype(self) -> Any:
        """The dtype or kind of dtype, as it was given."""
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
    exact = spec._exact
    if exact is None:
        return spec._dtype is None or family(dtype) == _FAMILIES[spec._dtype]
    if isinstance(dtype, torch.dtype):
        return isinstance(exact, torch.dtype) and dtype == exact
    if isinstance(exact, torch.dtype):
        return TORCH_DTYPES.get(dtype.newbyteorder("=")) == exact
    return bool(dtype == exact or (not exact.itemsize and dtype.kind == exact.kind))


def dtype_to_allocate(spec: Spec) -> Any:
    """None if the spec leaves it open."""
    if spec._exact is not None or spec._dtype is None:
        return spec._exact
    return default_dtype(_FAMILIES[spec._dtype])
