"""One test for each private torch API that tdict relies on."""

import pytest
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from tdict._arrays import torch_private as private


def test_register_pytree_node_and_mapping_key():
    class Holder:
        pass

    private.register_pytree_node(
        Holder,
        lambda holder: ([1], None),
        lambda values, context: Holder(),
        flatten_with_keys_fn=lambda holder: ([(private.MappingKey("a"), 1)], None),
    )
    [(path, leaf)], _ = tree_flatten_with_path(Holder())
    assert (keystr(path), leaf) == ("['a']", 1)


def test_register_collate_covers_subclasses():
    class Base:
        pass

    private.COLLATES[Base] = lambda samples, collate_fn_map: len(samples)
    assert default_collate([type("Child", (Base,), {})()] * 3) == 3


def test_assert_later():
    private.assert_later(torch.tensor(data=True), "fine")
    with pytest.raises(RuntimeError, match="not so"):
        private.assert_later(torch.tensor(data=False), "not so")


def test_is_transformed():
    seen = [private.is_transformed(torch.ones(1))]
    torch.vmap(lambda x: seen.append(private.is_transformed(x)) or x)(torch.ones(1))
    assert seen == [False, True]


def test_unwrap_transforms():
    seen = []
    torch.vmap(lambda x: seen.append(private.unwrap_transforms(x)) or x)(torch.arange(3))
    assert seen[0].tolist() == [0, 1, 2]


def test_new_shared_storage():
    storage = private.new_shared_storage(10)
    assert (storage.is_shared(), storage.nbytes()) == (True, 10)


def test_copy_each_writes_through_views_and_tells_autograd():
    x, n = torch.zeros(2), torch.zeros(2, 2, dtype=torch.int64)
    private.copy_each([x[1], n[0]], [torch.tensor(0.5), torch.tensor([2**60 + 1, 2])])
    assert (x.tolist(), n[0].tolist(), x._version > 0) == ([0, 0.5], [2**60 + 1, 2], True)


def test_run_while_compiling():
    calls = []

    @private.run_while_compiling
    def untraceable():
        calls.append(eval("1 + 1"))

    def function(x):
        untraceable()
        return x + 1

    compiled = torch.compile(function, fullgraph=True, backend="eager")
    assert compiled(torch.ones(1)) == compiled(torch.ones(1)) == 2
    assert calls == [2]


def test_first_size():
    assert [private.first_size(torch.zeros(shape)) for shape in [(3, 2), (0, 2), ()]] == [3, 0, 0]


@pytest.mark.filterwarnings("ignore")
def test_never_compiled():
    def call(x):
        return x + private.never_compiled(lambda: torch.compiler.is_compiling())()

    assert torch.compile(call, backend="eager")(torch.zeros(())) == 0


def test_jagged_tensors():
    values, offsets = torch.randn(2, 3), torch.tensor([0, 1, 3])
    public = torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=2)
    ours = private.new_jagged(values, offsets, 2)
    assert private.is_jagged(public) and not private.is_jagged(values)
    assert (ours.shape, private.ragged_dim(public)) == (public.shape, 2)
    assert not (ours - public).values().any() and ours.values().data_ptr() == values.data_ptr()


def test_is_pinned_does_not_ask_in_a_forked_process(monkeypatch):
    assert not private.is_pinned(torch.ones(1))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    assert private.is_pinned(torch.ones(1))
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    assert not private.is_pinned(torch.ones(1))


@pytest.mark.filterwarnings("ignore")
def test_is_traced():
    seen = [private.is_traced()]

    def look(x):
        seen.append(private.is_traced())
        return x + 1

    torch.vmap(look)(torch.ones(1))
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(look, torch.ones(1), check_trace=False)
    with FlopCounterMode(display=False):
        look(0)
    with torch.autograd.forward_ad.dual_level():
        look(0)
    assert seen == [False] + [True] * (3 + hasattr(torch.jit, "trace"))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers cannot trace a batch")
def test_untraced_attribute():
    class Holder:
        value = private.untraced_attribute(lambda holder: eval("holder.tensor"))

    compiled = torch.compile(lambda holder: holder.value + 1, fullgraph=True, backend="eager")
    for number in (1.0, 2.0):
        holder = Holder()
        holder.tensor = torch.tensor(number)
        assert compiled(holder) == number + 1


def test_lerp_each():
    starts = [torch.zeros(2), torch.zeros(1).double()]
    private.lerp_each(starts, [start + 4 for start in starts], 0.25)
    assert [start.tolist() for start in starts] == [[1, 1], [1]]
    assert all(start._version for start in starts)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_inner_tensors():
    def contents(tensor):
        return [part.tolist() for part in private.inner_tensors(tensor)]

    dense, rows = torch.tensor([[0.0, 5.0]]), [torch.ones(1), torch.ones(2)]
    assert contents(dense) == []
    assert contents(dense.to_sparse()) == [[[0], [1]], [5]]
    assert contents(dense.to_sparse_csr()) == [[0, 1], [1], [5]]
    assert contents(dense.to_sparse_csc()) == [[0, 0, 1], [0], [5]]
    assert contents(torch.nested.nested_tensor(rows)) == [[1, 1, 1]]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    assert contents(jagged)[:2] == [[1, 1, 1], [0, 1, 3]]


def test_is_checkpoint_walking():
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    class Probe(dict):
        def items(self):
            return [("is_walking", private.is_checkpoint_walking())]

    assert Probe().items() == [("is_walking", False)]
    assert flatten_state_dict({"a": Probe()})[0] == {"a.is_walking": True}
