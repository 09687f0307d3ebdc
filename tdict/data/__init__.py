"""Objects that hold batches and have state of their own."""

from .._storage.old_names import keep_old_modules as _keep_old_modules
from ._replay.buffer import ReplayBuffer
from ._sampler import MinibatchSampler
from ._shards.dataset import ShardedDataset
from ._shards.writer import ShardWriter
from ._zero_copy import ZeroCopy

__all__ = ["MinibatchSampler", "ReplayBuffer", "ShardWriter", "ShardedDataset", "ZeroCopy"]

# Pickles record these names, so they must not depend on the layout of the package.
MinibatchSampler.__module__ = ReplayBuffer.__module__ = ShardWriter.__module__ = __name__
ShardedDataset.__module__ = ZeroCopy.__module__ = __name__
_keep_old_modules()
