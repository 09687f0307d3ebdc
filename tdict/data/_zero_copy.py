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
    """A wrapper that lets a pickled batch arrive without a copy of its arrays.

    Send `ZeroCopy(batch)` in place of `batch`. The receiver gets a batch of the same class, whose
    arrays lie in the buffers that carried them. That needs pickle's out-of-band buffers, which Ray
    uses: write `ray.put(ZeroCopy(batch))`, or return `ZeroCopy(result)` from an actor.

    - A write through the received batch, as in `batch.at[0]["x"] = 0` or `batch *= 2`, copies the
      entry first. So the buffers stay as they were.
    - **Never write straight into a received tensor**, as in `batch["x"] += 1`, `batch["x"][0] = 0`
      or `batch.apply(torch.relu_)`. torch has no read-only tensors, so that changes the buffer for
      every reader. `clone()` the batch first. Received ndarrays are read-only.
    - Only dense and ragged entries use the buffers. Arrays in list columns and in constants are
      copied. So is an array whose buffer is not aligned for its dtype.

    Args:
        batch: A batch, or a mapping to convert to one.

    Raises:
        TypeError: `batch` is not a mapping. For a list of batches, wrap each batch.

    Example:
        >>> import pickle
        >>> batch, buffers = NestedBatch(x=torch.ones(2)), []
        >>> sent = pickle.dumps(ZeroCopy(batch), protocol=5, buffer_callback=buffers.append)
        >>> received = pickle.loads(sent, buffers=buffers)
        >>> received["x"].data_ptr() == batch["x"].data_ptr()
        True
        >>> received *= 2
        >>> received["x"], batch["x"]
        (tensor([2., 2.]), tensor([1., 1.]))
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
