"""What a sampler needs to know about its data: the rows' lengths, and a checksum."""

import zlib
from collections.abc import Sized
from contextlib import suppress
from typing import Final

import numpy as np

from ..._arrays.backend import Ndarray, copy_array
from ..._arrays.packing import is_packable
from ..._ops.rows import Rows
from ..._ops.sampling import check_lengths, row_lengths
from ..._ops.take import take
from ..._storage.dtype_codec import raw_bytes
from ..._tree.coerce import as_batch, is_empty_batch, require_rows
from ..._tree.node import Node, Path
from ..._tree.values import arrays_in, describe, is_mapping, unwrap
from ..._tree.walk import leaves
from .._shards.dataset import ShardedDataset

# The checksum covers this many rows, evenly spaced.
_ROWS_IN_CHECKSUM: Final = 16
# The order of this many rows takes 512 GiB on each rank.
_MOST_ROWS: Final = 1 << 36


class DataFacts:
    """Facts about a batch, its `rows`, a `ShardedDataset`, or any other dataset with a length.

    Attributes:
        count: The number of rows.
        lengths: Each row's length in the entry at the path `by`, or None without one.
        checksum: A number that is very unlikely to be the same for other data.
    """

    def __init__(self, data: object, by: Path | None, size: int) -> None:
        data = (
            data._batch if isinstance(data, Rows) else as_batch(data) if is_mapping(data) else data
        )
        if not isinstance(data, Sized):
            raise TypeError(f"expected a batch or a dataset with a length, got {describe(data)}")
        if isinstance(data, Node):
            self.count = 0 if is_empty_batch(data) else require_rows(data)
        else:
            self.count = _MOST_ROWS + 1
            with suppress(OverflowError):
                self.count = len(data)
        if self.count > _MOST_ROWS:
            raise ValueError(f"a sampler plans at most {_MOST_ROWS} rows. Take a part at a time")
        self.lengths = None if by is None else _lengths_in(data, self.count, by, size)
        self.checksum = zlib.crc32(b"" if self.lengths is None else self.lengths.data)
        if isinstance(data, (Node, ShardedDataset)) and self.count:
            rows = np.arange(_ROWS_IN_CHECKSUM) * (self.count - 1) // (_ROWS_IN_CHECKSUM - 1)
            for row in np.unique(rows).tolist():
                # A subclass may return anything for a row, and something else each time.
                sample = (
                    take(data, row)
                    if isinstance(data, Node)
                    else ShardedDataset.__getitem__(data, row)
                )
                self.checksum = _checksum(sample, self.checksum)


def _lengths_in(data: object, count: int, by: Path, size: int) -> Ndarray:
    if isinstance(data, ShardedDataset):
        parts = data._lengths_by_shard(by)
    elif isinstance(data, Node):
        parts = iter([row_lengths(data, by)] if count else [])
    else:
        raise TypeError(f"by= needs a batch or a ShardedDataset, got {describe(data)}")
    lengths, start = np.empty(count, np.uint32 if size < 2**32 else np.int64), 0
    for part in parts:
        check_lengths(part, size, by, start)
        lengths[start : start + len(part)] = part
        start += len(part)
    return lengths


def _checksum(sample: Node, checksum: int) -> int:
    """Return `checksum`, extended by the arrays and the strings in `sample`."""
    for _, leaf in sorted(leaves(sample), key=lambda pair: pair[0]):
        value = unwrap(leaf)
        if isinstance(value, str):
            checksum = zlib.crc32(value.encode(errors="surrogatepass"), checksum)
        for array in arrays_in(value, is_packable):
            checksum = zlib.crc32(raw_bytes(copy_array(array)).data, checksum)
    return checksum
