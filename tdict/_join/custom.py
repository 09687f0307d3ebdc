"""The functions that users and libraries have put in torch's `default_collate_fn_map`."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from .._arrays.backend import is_array
from .._arrays.torch_private import COLLATES
from .._tree.coerce import coerce
from .._tree.kind import Join
from .._tree.node import Node
from .._tree.values import unwrap
from .._tree.walk import nodes


class CustomCollates:
    """The functions now in `default_collate_fn_map`, other than torch's and tdict's.

    Attributes:
        by_type: The functions, by the type that each is registered for.
        overrides_fast_paths: Whether there is a function for `Tensor`, `ndarray` or `dict`. The
            fast paths join those types, so they must then be turned off.
    """

    def __init__(self) -> None:
        self.by_type = {
            cls: collate
            for cls, collate in COLLATES.items()
            if not str(getattr(collate, "__module__", "")).startswith(
                ("torch.utils.data.", "tdict.")
            )
        }
        self.overrides_fast_paths = not self.by_type.keys().isdisjoint((Tensor, np.ndarray, dict))

    def find(self, values: Sequence[object]) -> Callable[..., object] | None:
        """Return the function for the first value's nearest registered class.

        Return None if there is no such class, or if another value is not an instance of it.
        """
        if not self.by_type:
            return None
        cls = type(unwrap(values[0]))
        base = next((base for base in cls.__mro__ if base in self.by_type), None)
        if base is None or not all(isinstance(unwrap(value), base) for value in values):
            return None
        return self.by_type[base]

    def affects(self, sample: Node) -> bool:
        """Return whether a custom function may apply to any value in `sample`, at any depth."""
        values = (v for _, node in nodes(sample) for v in node._data.values())
        return self.overrides_fast_paths or (
            bool(self.by_type) and any(self.find([v]) for v in values if not is_array(v))
        )

    def join(self, values: Sequence[object], join: Join) -> object:
        """Join `values` with their custom function, and coerce the result.

        Return None if there is no function, or if the items have batch dimensions.
        """
        collate = self.find(values)
        if collate is None or any(join.shapes):
            return None
        return coerce(collate(list(map(unwrap, values)), collate_fn_map=COLLATES), join.shape)
