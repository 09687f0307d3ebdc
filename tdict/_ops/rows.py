"""A batch seen as a sequence of rows, and as a Dataset."""

from collections import UserList
from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import Any, Generic, SupportsIndex, TypeVar, overload

from torch.utils.data import Dataset

from .._arrays.backend import has_dims, is_array
from .._tree.coerce import as_int, is_empty_batch, require_rows
from .._tree.node import Node
from .._tree.walk import shallow_copy
from .shapes import unbind
from .take import take

B_co = TypeVar("B_co", bound=Node, covariant=True)


class Rows(Sequence[B_co], Dataset[B_co]):
    """The value of `batch.rows`: a sequence and Dataset of the rows of the first dimension.

    Attributes:
        _batch: The batch. It is not copied, so every access sees its current rows.
    """

    def __init__(self, batch: B_co) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return 0 if is_empty_batch(self._batch) else require_rows(self._batch)

    @overload
    def __getitem__(self, index: SupportsIndex) -> B_co: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> "Rows[B_co]": ...
    def __getitem__(self, index: object) -> "B_co | Rows[B_co]":
        if isinstance(index, (slice, list, range)) or has_dims(index):
            return Rows(take(self._batch, index))
        return take(self._batch, as_int(index))

    def __iter__(self) -> Iterator[B_co]:
        i = 0
        while i < len(self):
            yield take(self._batch, i)
            i += 1

    def __getitems__(self, indices: Sequence[int]) -> "GatheredRows[B_co]":
        """Gather a whole minibatch at once. The DataLoader calls this in place of `__getitem__`."""
        return GatheredRows(take(self._batch, indices if is_array(indices) else list(indices)))

    def __repr__(self) -> str:
        return f"<rows of a {type(self._batch).__name__} of batch size {list(self._batch._shape)}>"

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._batch, "rows")  # so that pickles store no private name


class GatheredRows(UserList[B_co], Generic[B_co]):  # type: ignore[type-var]
    """A list of samples that is backed by the minibatch in which they were gathered.

    The samples are made only if a `collate_fn` looks at them. A `collate_fn` that only joins them
    gets the gathered batch back. The constructor takes that batch, or an iterable of samples.

    Attributes:
        _batch: The gathered batch, or None if the list was made from samples.
        _samples: The samples, or None until they are needed.
        _first: The first sample, and a shallow copy that reveals later changes to its entries. It
            is made alone because `default_collate` looks at the first sample's type.
    """

    def __init__(self, source: Any = ()) -> None:
        self._batch: B_co | None = source if isinstance(source, Node) else None  # type: ignore[assignment]
        self._samples: list[B_co] | None = None if isinstance(source, Node) else list(source)
        self._first: tuple[B_co, B_co] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`list`, because collators test for a list with `isinstance`.

        A real subclass of `list` would look empty to C code until its samples were made.
        """
        return list

    @property
    def data(self) -> list[B_co]:
        """The list of samples, which is made on first use."""
        if self._samples is None:
            assert self._batch is not None
            self._samples = unbind(self._batch, 0)
            if self._first is not None:
                self._samples[0] = self._first[0]
        return self._samples

    @data.setter
    def data(self, samples: list[B_co]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        if self._samples is None and self._batch is not None:
            return self._batch._shape[0]
        return len(self.data)

    def __iter__(self) -> Iterator[B_co]:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        if index != 0 or self._samples is not None or self._batch is None:
            return self.data[index]
        if self._first is None:
            first = take(self._batch, 0)
            self._first = first, shallow_copy(first)
        return self._first[0]

    def __reduce__(self) -> tuple[object, ...]:
        whole = self._unchanged_batch()  # one batch pickles much faster than its samples
        return (list, (self.data,)) if whole is None else (methodcaller("unbind"), (whole,))

    def __copy__(self) -> "GatheredRows[B_co]":
        return GatheredRows(self.data)

    def _unchanged_batch(self) -> B_co | None:
        """Return the gathered batch, or None if there is none or a sample may have changed."""
        if self._samples is None and (self._first is None or _is_unchanged(*self._first)):
            return self._batch
        return None


def _is_unchanged(value: object, before: object) -> bool:
    """Return whether `value` is `before`, or a node with its keys and its very same leaves."""
    if not (isinstance(value, Node) and isinstance(before, Node)):
        return value is before
    new, old = value._data, before._data
    return new.keys() == old.keys() and all(_is_unchanged(new[key], old[key]) for key in new)
