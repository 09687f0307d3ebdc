"""Side streams. Only the simulated GPU can count the frees that would race."""

import gc
from contextlib import contextmanager

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributions import Categorical, Normal, StudentT
from torch.utils.data import DataLoader

from tdict import Const, NestedBatch, Ragged

from ..docs.test_docs import ROOT, blocks
from ..support.gpu import SIMULATOR, counting, keep_busy
from ..support.oracle import Pair

pytestmark = pytest.mark.cuda


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


def jagged(value=1.0):
    return Ragged([[value, 2.0], [3.0]]).to_jagged()


@contextmanager
def unsafe_frees(count=0):
    gc.collect()
    before = SIMULATOR and SIMULATOR.counts()["unsafe_frees"]
    yield
    torch.cuda.synchronize()
    gc.collect()
    assert not SIMULATOR or SIMULATOR.counts()["unsafe_frees"] - before == count


def itself(value):
    return value


def parts(tensor):
    return tensor.values().sum() + tensor.offsets().sum()


# Each is an entry of two rows, and a function that reads all its memory.
ENTRIES = {
    "tensor": (lambda: torch.ones(2), itself),
    "ndarray": (lambda: torch.ones(2).numpy(), itself),
    "nested": (lambda: {"a": Pair(torch.ones(2), torch.ones(2))}, lambda x: sum(x["a"])),
    "list": (lambda: [{"a": torch.ones(1)}, torch.ones(2)], lambda x: x[0]["a"] + x[1]),
    "constant": (lambda: Const({"a": [torch.ones(3)]}), lambda x: x["a"][0]),
    "batch in a constant": (lambda: Const(NestedBatch(a=torch.ones(3))), lambda x: x["a"]),
    "distribution": (lambda: Normal(torch.ones(2), torch.ones(2)), lambda x: x.loc + x.scale),
    "constant distribution": (lambda: Const(Categorical(torch.ones(3))), lambda x: x.probs),
    "derived tensors": (lambda: [StudentT(torch.ones(1))] * 2, lambda x: x[0]._chi2.df),
    "object": (lambda: [Graph(torch.ones(1)), Graph(torch.ones(2))], lambda x: x[1].nodes),
    "ragged": (lambda: Ragged([[1.0], [2.0, 3.0]]), lambda x: x.values),
    "constant ragged": (lambda: Const(Ragged([[1.0]])), lambda x: x.values),
    "jagged": (jagged, parts),
    "constant jagged": (lambda: Const(jagged()), parts),
}


def move_and_use(name, *, record):
    make, read = ENTRIES[name]
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        batch = NestedBatch(x=make(), batch_size=2).to("cuda", non_blocking=True)
        batch["x"]  # a jagged tensor gets its offsets when it is first read
    main.wait_stream(side)
    if record:
        with counting() as counts:
            batch.record_stream(main)
        assert (counts.waits, counts.transfers) == (0, 0)
    assert read(batch["x"]).sum().item() > 0


@pytest.mark.parametrize("name", ENTRIES)
def test_record_stream_reaches_every_tensor_that_was_moved(name):
    with unsafe_frees(0):
        move_and_use(name, record=True)
    if SIMULATOR:
        before = SIMULATOR.counts()["unsafe_frees"]
        move_and_use(name, record=False)
        gc.collect()
        assert SIMULATOR.counts()["unsafe_frees"] > before


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_record_stream_reaches_a_ragged_view_and_tangents():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with unsafe_frees(0), forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        with torch.cuda.stream(side):
            view = NestedBatch(ids=Ragged([[1], [2, 3], [4]]), x=dual).cuda()[::2]
        view["host"] = torch.ones(2)
        view.record_stream(main)
        assert view["ids"].tolist() == [[1], [4]]
        assert forward_ad.unpack_dual(view["x"]).tangent.tolist() == [1, 1]
        del view


def test_cached_offsets_are_safe_on_another_stream():
    batch = NestedBatch(a=jagged(), b=jagged()).cuda()
    with unsafe_frees(0):
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            first = batch["a"]
        with counting() as counts:
            second = batch["b"]
        assert second.offsets() is first.offsets() and counts.waits == 0
        assert second.offsets().tolist() == [0, 2, 3]
        del batch, first, second


def recipe(without="\0"):
    page = ROOT / "docs/concepts/devices.md"
    (code,) = [block for block in blocks(page, "python") if "def prefetch" in block]
    names = {}
    exec("\n".join(line for line in code.splitlines() if without not in line), names)
    return names["prefetch"]


def epoch(prefetch):
    """Return whether the batches that `prefetch` yields hold the right values."""
    data = NestedBatch(
        x=torch.arange(10.0),
        ids=Ragged([[i] * (i % 3) for i in range(10)]),
        boxes=[torch.ones(i) for i in range(10)],
        scale=Const(torch.ones(3)),
    )
    loader = DataLoader(data.rows, 4, collate_fn=NestedBatch.collate, pin_memory=True)
    with counting() as counts:
        copies = [batch.clone() for batch in prefetch(loader)]
    assert counts.waits == 0 and len(copies) == 3 and copies[0].device.type == "cuda"
    return all(copy.cpu() == batch for copy, batch in zip(copies, loader, strict=True))


def test_the_prefetching_recipe():
    with unsafe_frees(0):
        assert epoch(recipe())
    assert not list(recipe()([]))
    if SIMULATOR:  # it catches either step's absence
        with unsafe_frees(0):
            assert not epoch(recipe(without="wait_event"))
        with pytest.raises(AssertionError), unsafe_frees(0):
            epoch(recipe(without="record_stream"))
