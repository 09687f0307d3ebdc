"""Entries as attributes, and what to write instead of the members that a batch lacks."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import getattr_static
from typing import Final, TypeVar, cast

from .._arrays.backend import is_array
from .._arrays.dtypes import is_number
from .._arrays.torch_private import is_checkpoint_walking
from .._kinds.constant import Const
from .._tree.errors import hints_by_name, suggest
from .._tree.node import N, Node
from .._tree.values import unwrap
from .keys import assign, constants_in, wrap_constants

# What to write instead of the members that other libraries have and a batch lacks.
#
# The libraries are torch, TensorDict, tianshou, `datasets` and verl. The tests run every hint.

T = TypeVar("T")

_ONLY_FLOATS: Final = "  # casts only the floating entries"
# Each key is one or more names. In the code, NAME stands for the name that was asked for.
_TABLE: Final = {
    # Size and type
    "size": "batch.batch_size",
    "dim ndimension batch_dims": "batch.ndim",
    "num_rows": "len(batch.rows)",
    "num_columns": "len(batch)",
    "nelement": "batch.numel()",
    "bytes": "batch.nbytes",
    "dtype": "batch[key].dtype  # each entry has its own",
    "features hasnull": "batch.summarize()",
    "equal": "torch.equal(batch, other)",
    "isclose": "batch.allclose(other)  # one bool",
    "is_cuda": 'batch.device is not None and batch.device.type == "cuda"',
    "is_cpu": 'batch.device == torch.device("cpu")',
    "requires_grad grad": "batch[key].NAME  # each entry has its own",
    "is_contiguous is_shared is_pinned is_floating_point": "batch[key].NAME()  # for each entry",
    "is_empty": "not batch  # no keys. For no rows: not batch.numel()",
    "auto_batch_size_": "batch = batch.with_batch_size(size)",
    # Conversions
    "float double half bfloat16": "batch.to(torch.NAME)" + _ONLY_FLOATS,
    "type cast": "batch.to(dtype)" + _ONLY_FLOATS,
    "type_as": "batch.to(tensor.dtype)" + _ONLY_FLOATS,
    "long int bool": "batch.to_torch().apply(lambda x: x.NAME())",
    "cast_column": "batch[key] = batch[key].to(dtype)",
    "to_numpy": "batch.numpy()",
    "to_numpy_": "batch = batch.numpy()",
    "to_torch_ with_format set_format": "batch = batch.to_torch()  # or batch.numpy()",
    "tolist to_list to_list_of_dicts": "[row.to_dict() for row in batch.rows]",
    "item": "batch[0][key].item()",
    "to_pandas": "batch.to_table().to_pandas()",
    "to_polars": "polars.from_arrow(batch.to_table())",
    "to_parquet": "pyarrow.parquet.write_table(batch.to_table(), path)",
    "to_csv to_json": "batch.to_table().to_pandas().NAME(path)",
    "to_module": "NestedBatch.from_module(module).detach().copy_(batch.detach())",
    "to_padded_tensor": "batch.to_padded(0)",
    "detach_": "batch = batch.detach()",
    "pin_memory_": "batch = batch.pin_memory()",
    "consolidate": "batch.pack()",
    "requires_grad_": "batch.select(key).apply(lambda x: x.requires_grad_())",
    "backward": "batch[key].sum().backward()",
    # Elements
    "abs": "abs(batch)",
    "neg": "-batch",
    "add": "batch + other",
    "sub": "batch - other",
    "mul": "batch * other",
    "div": "batch / other",
    "add_": "batch += other",
    "sub_": "batch -= other",
    "mul_": "batch *= other",
    "div_": "batch /= other",
    "lerp": "batch.clone().lerp_(other, weight)",
    "exp log sqrt square sign round floor ceil sigmoid tanh relu nan_to_num isnan isinf isfinite": (
        "batch.to_torch().apply(torch.NAME)"
    ),
    "isnull": "batch.to_torch().apply(torch.isnan)",
    "pow": "batch.apply(lambda x: x**exponent)",
    "clamp clip": "batch.apply(lambda x: x.clip(low, high))",
    "clamp_ clip_": "batch.apply_(lambda x: x.clip(low, high))",
    "maximum minimum eq ne lt le gt ge": "batch.to_torch().apply(torch.NAME, other.to_torch())",
    "zero_": "batch[...] = torch.zeros_like(batch)",
    "fill_": "batch.at[...][key] = value",
    "masked_fill": "batch.where(~mask, 0)",
    "masked_fill_": "batch.at[mask][key] = 0",
    "named_apply": "batch.apply(lambda path, x: x, with_path=True)",
    "apply_values_transform": "batch.apply(fn)",
    "map": "batch.apply(fn)  # on each array. On each row: NestedBatch.stack(map(fn, batch.rows))",
    # Reductions
    "sum mean std min max any all": 'batch.reduce("NAME")  # over the rows',
    "amin": 'batch.reduce("min")  # over the rows',
    "amax": 'batch.reduce("max")  # over the rows',
    "var prod median nansum nanmean": "batch.to_torch().apply(torch.NAME, batch_size=())",
    "norm": "batch.to_torch().apply(torch.linalg.vector_norm, batch_size=())",
    "argmin argmax argsort unique": "batch[key].NAME()",
    "cumsum": "batch.apply(lambda x: x.cumsum(0))",
    # Rows
    "sort": "batch[batch[key].argsort()]  # a list or text: batch[np.argsort(list(batch[key]))]",
    "topk": "batch[batch[key].topk(n).indices]",
    "filter masked_select": "batch[mask]  # one boolean for each row",
    "dropnull": "batch[~batch[key].isnan()]",
    "shuffle": "batch[torch.randperm(len(batch.rows))]",
    "reorder": "batch = batch[index]",
    "take": "batch[:n]  # or batch[index]",
    "skip": "batch[n:]",
    "shard": "batch.tensor_split(n)[i]",
    "train_test_split": "train, test = batch[torch.randperm(len(batch.rows))].tensor_split([-n])",
    "iter batch": "batch.minibatches(n)",
    "get_at": "batch.at[index][key]",
    "set_at_": "batch.at[index][key] = value",
    "update_at_": "batch.at[index].update(other[index])",
    "set_": "batch.at[...][key] = value",
    "update_": "batch.copy_(other)",
    "add_item": "batch.append(sample)",
    "cat_": "batch.extend(other)",
    "stack_": "batch = NestedBatch.stack([batch, other])",
    "concat": "NestedBatch.cat([batch, other])",
    # Shapes
    "index_select": "torch.index_select(batch, 0, index)",
    "narrow": "torch.narrow(batch, 0, i, n)",
    "flip": "torch.flip(batch, [0])",
    "roll": "torch.roll(batch, n, 0)",
    "tile": "batch.repeat(n)",
    "movedim moveaxis swapaxes": "torch.NAME(batch, 0, -1)",
    "T t": "batch.transpose(0, -1)",
    "ravel": "batch.flatten()",
    "view_as reshape_as": "batch.reshape(other.shape)",
    "expand_as": "batch.expand(other.shape)",
    "new_empty": "batch.new_zeros(size)",
    # Keys
    "set add_column": "batch[key] = value",
    "del_": "del batch[key]",
    "union": "batch.update(other)",
    "empty": "batch.select()",
    "column_names get_keys": "list(batch)",
    "sorted_keys": "sorted(batch)",
    "select_columns": "batch.select(key)",
    "remove_columns": "batch.exclude(key)",
    "rename_key_ rename_column rename_columns": "batch = batch.rename({old: new})",
    "replace": "batch | {key: value}",
    # Files and other sources
    "memmap memmap_ save_to_disk dumps": "batch.save(path)",
    "memmap_like": "NestedBatch.allocate(path, sample, size)",
    "load_memmap load_from_disk": "NestedBatch.load(path, mmap=True)",
    "from_list": "NestedBatch.stack(samples)",
    "from_pandas from_polars": "NestedBatch.from_table(table)",
}
HINTS: Final = hints_by_name(_TABLE)
# For the methods of a mapping, which take options in TensorDict.
LEAF_HINTS: Final = {
    "keys": "[path for path, _ in batch.leaves()]",
    "values": "[leaf for _, leaf in batch.leaves()]",
    "items": "batch.leaves()",
}
# TensorDict's options for its constructor and for `update`, which would become entries here.
CONSTRUCTOR_OPTIONS: Final = {
    "non_blocking": "NestedBatch(data).to(device, non_blocking=True)",
    "lock": "NestedBatch(data)  # a batch cannot be locked",
}
UPDATE_OPTIONS: Final = {
    "inplace": "batch.copy_(other)  # or batch.update(other), to replace the entries",
    "clone": "batch.update(NestedBatch(other).clone())",
    "keys_to_update": "batch.update(NestedBatch(other).select(key))",
    **dict.fromkeys(["non_blocking", "update_batch_size", "ignore_lock"], "batch.update(other)"),
}
_ORDERINGS: Final = ("__lt__", "__le__", "__gt__", "__ge__")


def refuse_options(node: Node, keywords: Mapping[str, object], options: Mapping[str, str]) -> None:
    """Raise TypeError if `keywords` has one of `options`, and `node` has no field of that name."""
    for name in options:
        if name in keywords and not (node._schema and name in node._schema.fields):
            raise TypeError(
                f"{name}= is TensorDict's option. In its place, write {options[name]}\n"
                "For an entry of that name, pass it in a dict"
            )


def without_options(method: Callable[[N], T]) -> Callable[..., T]:
    """Return `method`, one of `LEAF_HINTS`, with advice for a caller who passes options."""
    name = method.__name__

    @wraps(method)
    def call(self: N, *args: object, **kwargs: object) -> T:
        if args or kwargs:
            raise TypeError(
                f"{name}() takes no arguments, as in a dict. To look inside nested batches, write "
                f"{LEAF_HINTS[name]}"
            )
        # It would save the entries, but never load into a batch.
        if name != "keys" and is_checkpoint_walking():
            raise TypeError(
                "torch.distributed.checkpoint cannot load a batch that is below the top level of "
                "the state. Give the batch a top-level key, or save batch.state_dict(). For the "
                "rows of a ReplayBuffer, call its save(), or save pickle.dumps(buffer)"
            )
        return method(self)

    return call


def refused_operator(symbol: str) -> Callable[..., object]:
    """Return a method for the operator `symbol` that raises a TypeError with advice."""

    def refuse(self: Node, *operands: object) -> object:
        if not operands:
            code = f"batch.apply(lambda x: {symbol}x)"
        elif isinstance(operands[0], Node):
            code = f"batch.apply(lambda x, y: x {symbol} y, other)"
        elif is_number(operands[0]) or is_array(operands[0]):
            code = f"batch.apply(lambda x: x {symbol} value)"
        else:
            return NotImplemented  # the other operand may know what to do
        one = f"batch[key] {symbol} value" if operands else f"{symbol}batch[key]"
        raise TypeError(
            f"{symbol!r} is not supported for a {type(self).__name__}. For one entry, write {one}\n"
            f"For every array, write {code}"
        )

    return refuse


def leave_ordering_to(cls: type) -> None:
    """Remove the advice for `<`, `<=`, `>` and `>=` from a subclass that defines one of them.

    Python's reflection and `functools.total_ordering` fill in only the operators that are missing.
    """
    if any(name in vars(cls) for name in _ORDERINGS):
        for name in _ORDERINGS:
            if getattr(cls, name) is getattr(Node._untyped, name):
                setattr(cls, name, getattr(object, name))


F = TypeVar("F", bound=Callable[..., object])


def get_attribute(node: Node, name: str) -> object:
    """Return the entry `name`, or raise an AttributeError with advice.

    This is `__getattr__`, so Python calls it only after the normal lookup has failed.
    """
    if name.startswith("_"):
        raise AttributeError(f"{type(node).__name__!r} object has no attribute {name!r}")
    if name in node._data:
        return unwrap(node._data[name])
    schema = node._schema
    if schema is not None and name in schema.fields:
        raise AttributeError(f"{type(node).__name__}.{name} is not set")
    if hasattr(type(node), name):
        return object.__getattribute__(node, name)  # a property failed: show its own error
    hint = f"For what other libraries call {name}, write {HINTS[name]}\n" if name in HINTS else ""
    raise AttributeError(
        f"{type(node).__name__} has no key {name!r}. {hint}{suggest(name, node._data)}"
    )


def set_attribute(node: Node, name: str, value: object) -> None:
    """Set the entry `name`, or call the setter of the class's property of that name.

    Refuse the class's other attributes, a name that is not a field of a typed batch, and in an
    untyped batch a name that starts with an underscore.
    """
    cls = type(node)
    schema = node._schema
    if schema is not None and name in schema.fields:
        old = node._data.get(name)
        # Dataclass helpers assign each field to itself, or to a cast of itself.
        if isinstance(old, Const) and old.value is value:
            value = old
        elif name in (node._casting or ()) and type(value) is type(unwrap(old)):
            value = wrap_constants(value, constants_in(old, node._shape))
        assign(node, (name,), value)
    elif getattr(getattr(cls, name, None), "fset", None) is not None:
        object.__setattr__(node, name, value)
    elif hides_key(cls, name):
        fixes = {"batch_size": "with_batch_size()", "shape": "reshape()", "device": "to()"}
        fix = f", or call {fixes[name]}" if name in fixes else ""
        raise AttributeError(
            f"{name!r} is a method or property of {cls.__name__}, and cannot be assigned. For an "
            f'entry of that name, write batch["{name}"] = value{fix}'
        )
    elif schema is not None:
        raise AttributeError(schema.no_field(name))
    elif name.startswith("_"):
        raise AttributeError(f'for a key that starts with "_", write batch["{name}"] = value')
    else:
        assign(node, (name,), value)


def unless_key(method: F) -> F:
    """Decorate a method whose name a key or a field may also have, and then takes precedence."""
    return cast(F, _UnlessKey(method))


class _UnlessKey:
    """A method that is hidden by an entry of the same name."""

    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method

    def __get__(self, node: Node | None, cls: type) -> object:
        name = self._method.__name__
        if node is not None and name in node._data:
            return unwrap(node._data[name])
        if node is None and name in getattr(cls, "__annotations__", ()):
            raise AttributeError(name)  # or a dataclass would take this for the field's default
        return self._method.__get__(node, cls)


def hides_key(cls: type, name: str) -> bool:
    """Return whether `cls` has a member that a key or a field called `name` cannot replace."""
    return hasattr(cls, name) and not isinstance(getattr_static(cls, name, None), _UnlessKey)
