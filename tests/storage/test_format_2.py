import io
import json
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from tdict import NestedBatch, Ragged

from ..support.fuzz_reader import split, with_header
from ..support.oracle import assert_same
from ..support.stored import version_2

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_fixtures_open():
    for mmap in (False, True):
        assert NestedBatch.load(FIXTURES / "v2.safetensors", mmap=mmap) == version_2()
    assert pickle.loads((FIXTURES / "v2.pickle").read_bytes()) == version_2()
    assert torch.load(FIXTURES / "v2.pt", weights_only=True) == version_2()


def test_jagged_rows_pickled_on_their_own_open():
    rows = pickle.loads((FIXTURES / "v2_jagged.pickle").read_bytes())
    assert rows.tolist() == [[[0], [0, 1]], [[0, 1, 2], [0, 1, 2, 3]]]


def test_the_newest_version_is_written(tmp_path):
    batch = NestedBatch(x=torch.ones(2))
    batch.save(tmp_path / "file")
    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata()["tdict.version"] == "3"
    assert batch.__getstate__()["version"] == 2


def through_torch_save(batch):
    torch.save(batch, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("cells", "is_flat"),
    [
        ([torch.ones(2, 3), torch.ones(0, 3)], True),
        ([torch.ones(3, 2).T, torch.ones(1, 3)], True),
        ([torch.ones(2).to(torch.uint16)] * 2, True),
        ([np.ones(1, bool), np.ones(2, bool)], True),
        ([[2**63 - 1, -128], []], True),
        ([[0.1], [1e300]], True),
        ([[2**63], [1]], False),
        ([[1], [0.5]], False),
        ([[1], [True]], False),
        ([[], []], False),
        ([(1,), (2, 3)], False),
        ([torch.ones(1), torch.ones(1).double()], False),
        ([torch.ones(1, 2), torch.ones(1, 3)], False),
        ([torch.ones(()), torch.ones(())], False),
        ([torch.ones(1), np.ones(1, "f4")], False),
    ],
    ids=str,
)
def test_list_columns_come_back_exactly(cells, is_flat, tmp_path):
    batch = NestedBatch(x=cells)
    assert batch.__getstate__()["tree"][3]["x"][0] == ("flat" if is_flat else "column")
    batch.save(tmp_path / "file")
    copies = [pickle.loads(dumps(batch)) for dumps in (pickle.dumps, ForkingPickler.dumps)]
    for copy in [*copies, through_torch_save(batch), NestedBatch.load(tmp_path / "file")]:
        assert_same(copy["x"], cells)


def test_cells_that_travelled_flat_are_as_good_as_any():
    cells = [torch.ones(2, requires_grad=True)]
    assert pickle.loads(pickle.dumps(NestedBatch(x=cells)))["x"][0].requires_grad
    first, second = pickle.loads(pickle.dumps(NestedBatch(x=[torch.ones(1), torch.ones(2)])))["x"]
    loss = (first * cells[0]).sum()
    second.add_(1)
    loss.backward()
    assert cells[0].grad.tolist() == [1, 1]


def test_the_header_does_not_grow_with_the_rows(tmp_path):
    NestedBatch(x=[torch.ones(1)] * 20_000, y=[[1]] * 20_000).save(tmp_path / "file")
    assert len(json.dumps(split((tmp_path / "file").read_bytes())[0])) < 1000


def with_places(batch, places, path):
    """A file of one entry, with other lengths or offsets."""
    batch.save(path)
    header, data = split(path.read_bytes())
    start, stop = header["x#1"]["data_offsets"]
    path.write_bytes(with_header(header, data[:start] + np.array(places).tobytes() + data[stop:]))
    return path


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("lengths", [[4, -1, 0], [1, 1, 0], [2**63 - 1, 2**63 - 1, 5]], ids=str)
def test_bad_lengths_of_a_flat_column(lengths, mmap, tmp_path):
    path = with_places(NestedBatch(x=[torch.ones(1)] * 3), lengths, tmp_path / "file")
    with pytest.raises(ValueError, match=r"cannot load.*lengths"):
        NestedBatch.load(path, mmap=mmap)


READS = [
    lambda b: b[1]["x"],
    lambda b: b[[1]],
    lambda b: b[1:]["x"].values,
    lambda b: b["x"].offsets,
    lambda b: b["x"].tolist(),
    lambda b: b.to(torch.float64).to_padded(),
    lambda b: NestedBatch.cat([b]),
    lambda b: b.clone(),
    lambda b: b.__setitem__(1, {"x": [0.0]}),
    lambda b: pickle.loads(pickle.dumps(b)),
]


@pytest.mark.parametrize(
    "offsets", [[0, 2, 1, 3], [0, -1, 2, 3], [0, 1, 2**62, 3], [0, 1, -(2**63), 3]], ids=str
)
def test_bad_offsets_are_found_on_loading_or_as_a_mapped_row_is_read(offsets, tmp_path):
    path = with_places(NestedBatch(x=Ragged([[0.5]] * 3)), offsets, tmp_path / "file")
    with pytest.raises(ValueError, match="damaged"):
        NestedBatch.load(path)
    for read in READS:
        batch = NestedBatch.load(path, mmap=True)
        with pytest.raises(ValueError, match="damaged"):
            read(batch)


@pytest.mark.parametrize("offsets", [[1, 1, 2, 3], [0, 1, 2, 2], [0, 1, 2, 4]], ids=str)
def test_offsets_that_do_not_add_up_are_found_at_once(offsets, tmp_path):
    path = with_places(NestedBatch(x=Ragged([[0.5]] * 3)), offsets, tmp_path / "file")
    with pytest.raises(ValueError, match="add up"):
        NestedBatch.load(path, mmap=True)


def test_a_ragged_row_is_written_through_to_its_file(tmp_path):
    NestedBatch(x=Ragged([[1], [2, 3]]), text=Ragged(["a", "b"])).save(tmp_path / "file")
    batch = NestedBatch.load(tmp_path / "file", mmap="r+")
    batch[1:][0] = {"x": [8, 9], "text": "z"}
    batch.flush()
    assert NestedBatch.load(tmp_path / "file") == {
        "x": Ragged([[1], [8, 9]]),
        "text": Ragged(["a", "z"]),
    }
    with pytest.raises(ValueError, match="in a file"):
        batch.append(batch[0])


def test_shared_ragged_rows_are_never_torn_between_processes():
    batch = NestedBatch(x=Ragged([[1], [2], [3]]), n=torch.arange(3)).share_memory_()
    pickle.loads(ForkingPickler.dumps(batch[1:]))[0] = {"x": [9], "n": 9}
    assert batch[1] == {"x": torch.tensor([9]), "n": torch.tensor(9)}
    with pytest.raises(ValueError, match=r"'x'.*another process"):
        pickle.loads(ForkingPickler.dumps(batch[::2]))[0] = {"x": [9], "n": 9}
