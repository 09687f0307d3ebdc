"""`ZeroCopy`, which pickles a batch so that the receiver uses the buffers that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, SupportsIndex

from typing_extensions import TypeVar

from .._batch import NestedBatch
from .._storage import borrowing
from .._tree.coerce import as_batch
from .._tree.values import describe, is_mapping

B = TypeVar("B", bound=Mapping[str, Any], default=NestedBatch)


class ZeroCopy(Generic[B]):
    """Wraps `batch` for sending. It unpickles as a batch over the receiver's buffers.

    With pickle protocol 5, as in Ray, no array is copied on arrival. A write through the received
    batch copies the entry first. Do not write straight into its tensors, as in `batch["x"] += 1`:
    torch has no read-only tensors, so that would change the buffer for everyone who reads it.

    >>> import pickle
    >>> batch, buffers = NestedBatch(x=torch.ones(2)), []
    >>> sent = pickle.dumps(ZeroCopy(batch), 5, buffer_callback=buffers.append)
    >>> pickle.loads(sent, buffers=buffers)["x"]
    tensor([1., 1.])
    """

    def __init__(self, batch: B) -> None:
        if not is_mapping(batch):
            raise TypeError(f"expected a batch, got {describe(batch)}. Wrap each batch by itself")
        self._batch = as_batch(batch)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return ZeroCopy._receive, (borrowing.get_state(self._batch, int(protocol)),)

    @classmethod
    def _receive(cls, state: dict[str, Any]) -> object:
        """Return the batch for a pickled `state`. Pickles name this method, so it must stay."""
        return borrowing.from_state(state)
