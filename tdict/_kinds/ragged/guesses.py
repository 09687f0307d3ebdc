"""What to write instead of the methods and torch functions that a `Ragged` lacks.

The tests run every hint, on tensors and on ndarrays.
"""

from collections.abc import Callable
from typing import Any, Final, NoReturn

_VALUES: Final = "torch.as_tensor(rows.values)"
# Each key is one or more names. In the code, NAME stands for the name that was asked for.
_TABLE: Final = {
    "shape size": "rows.lengths  # or len(rows), or rows.values.shape",
    "flatten ravel": "rows.values",
    "view reshape": "rows.to_padded(0).reshape(-1)  # or name this entry in the collator's pad=",
    "sum mean std min max any all": 'rows.reduce("NAME")  # of each row. Or rows.values.NAME()',
    "argmin argmax": "[row.NAME() for row in rows]",
    "cumsum": "Ragged([row.cumsum(0) for row in rows])",
    "float": "rows.to(torch.float32)",
    "int": "rows.to(torch.int32)",
    "double half bfloat16 long bool": "rows.to(torch.NAME)",
    "astype": "rows.to(dtype)",
    "cpu cuda": 'rows.to("NAME")',
    "numpy": 'NestedBatch(x=rows).numpy()["x"]',
    "clone copy": "rows.to(copy=True)",
    "detach exp log sqrt sigmoid tanh isnan isfinite": f"rows.with_values({_VALUES}.NAME())",
    "abs": "abs(rows)",
    "clamp clip": "rows.with_values(rows.values.clip(low, high))",
    "masked_fill masked_fill_": "rows = torch.where(mask, value, rows)",
    "eq ne lt le gt ge": "torch.NAME(rows, other)",
    "equal": "rows == other  # one bool, for which NaN equals NaN",
    "allclose": "NestedBatch(x=rows).allclose(NestedBatch(x=other))",
    "stack": 'NestedBatch.stack([NestedBatch(x=rows), NestedBatch(x=other)])["x"]',
}
HINTS: Final = {
    name: code.replace("NAME", name) for names, code in _TABLE.items() for name in names.split()
}


def refused_function(name: str) -> TypeError:
    """Return the error for the torch function `name`, which does not take a `Ragged`."""
    advice = (
        f"Instead, write {HINTS[name]}"
        if name in HINTS
        else f"For a function f of each element, write rows.with_values(f({_VALUES}))\n"
        "For a function of each row, write Ragged([f(torch.as_tensor(row)) for row in rows])"
    )
    return TypeError(f"torch's {name} does not take a Ragged. {advice}")


class Missing:
    """A class attribute that raises AttributeError with its hint when it is read.

    A `__getattr__` could do the same, but it makes Python read every other attribute more slowly.
    """

    def __init__(self, name: str) -> None:
        self.message = f"a Ragged has no attribute {name!r}. Instead, write {HINTS[name]}"

    def __get__(self, rows: object, owner: object = None) -> NoReturn:
        raise AttributeError(self.message)


class HidesMissing(type):
    """A metaclass that keeps the `Missing` attributes out of `dir` of the class."""

    def __dir__(cls) -> list[str]:
        return [name for name in super().__dir__() if hasattr(cls, name)]


class ClassOnlyCat(staticmethod):  # type: ignore[type-arg]  # not generic at run time in 3.10
    """Wraps `Ragged.cat` to refuse a call on an instance, which would drop that instance's rows."""

    def __get__(self, rows: object, owner: object = None) -> Callable[..., Any]:
        return self.__func__ if rows is None else _refuse_cat


def _refuse_cat(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        "cat joins only the items that it is given, so call it on the class. Instead of "
        "a.cat([b]), write Ragged.cat([a, b], dim)"
    )
