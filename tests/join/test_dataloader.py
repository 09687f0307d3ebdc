import numpy as np
import pytest
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, default_collate, random_split

from tdict import NestedBatch

from ..support.oracle import EVERYTHING, assert_rows, everything, numbers
from ..support.typed_classes import Step, step

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*worker processes in total")


def samples():
    return [
        {
            "ids": list(range(i + 1)),
            "image": np.full((200, 200), i, np.uint8),
            "sub": {"name": str(i)},
        }
        for i in range(8)
    ]


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (2, "spawn")])
def test_collator_in_a_loader(workers, method):
    collator = NestedBatch.collator(pad={"ids": -1}, mask=True)
    loader = DataLoader(
        samples(),
        batch_size=3,
        collate_fn=collator,
        num_workers=workers,
        multiprocessing_context=method,
        persistent_workers=workers > 0,
        pin_memory=True,
    )
    expected = [collator(samples()[i : i + 3]) for i in (0, 3, 6)]
    assert list(loader) == list(loader) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_default_collate(workers):
    rows = everything(4).unbind()
    (batch,) = DataLoader(rows, batch_size=4, num_workers=workers)
    assert_rows(batch, EVERYTHING, numbers(4))
    assert_rows(rows[0], EVERYTHING, torch.tensor(0))
    batch[0] = batch[1]
    nested = default_collate([{"row": row} for row in rows])
    assert_rows(nested["row"], EVERYTHING, numbers(4))


@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_rows_as_a_dataset(workers, method):
    data = everything(20)
    data["large"] = (numbers(20, 1).repeat(1, 5000), numbers(20, 1).repeat(1, 5000).numpy())
    train, _ = random_split(data.rows, [15, 5])
    loader = DataLoader(train, 4, shuffle=True, num_workers=workers, multiprocessing_context=method)
    batch = NestedBatch.cat(loader)
    assert sorted(batch["int64"].tolist()) == sorted(train.indices)
    assert batch == data[batch["int64"]]


@pytest.mark.parametrize("collate_fn", [None, Step.collate, Step.collator(), NestedBatch.stack])
def test_typed_batches_cross_from_workers(collate_fn):
    data = step(4)
    (batch,) = DataLoader(data.rows, 4, num_workers=1, collate_fn=collate_fn)
    assert (type(batch), type(batch.info)) == (Step, type(data.info))
    assert batch == data


@pytest.mark.parametrize("collate_fn", [None, NestedBatch.collate])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_minibatch_costs_one_gather_per_leaf(collate_fn):
    train, _ = random_split(
        NestedBatch(a=torch.zeros(64, 2), b={"c": torch.zeros(64)}).rows, [32, 32]
    )
    with torch.profiler.profile() as profile:
        next(iter(DataLoader(train, 16, shuffle=True, collate_fn=collate_fn)))
    names = [event.name for event in profile.events()]
    assert names.count("aten::index_select") == 2
    assert not {"aten::stack", "aten::unbind"} & set(names)


def test_a_custom_collate_fn_gets_samples_and_its_changes_count():
    def backwards(rows):
        rows.sort(key=lambda row: -row["x"])
        return NestedBatch.stack(rows)

    def change_first(rows):
        rows[0]["sub"]["name"] = "changed"
        return default_collate(rows)

    data = NestedBatch(x=torch.arange(3), sub={"name": list("abc")})
    results = [
        next(iter(DataLoader(data.rows, 3, collate_fn=fn)))
        for fn in (list, backwards, change_first)
    ]
    assert results[:2] == [data.unbind(), data[::-1]]
    assert results[2]["sub", "name"] == ["changed", "b", "c"]


def test_a_loader_over_the_batch_itself_points_to_rows():
    with pytest.raises(TypeError, match=r"DataLoader\(batch\.rows\)"):
        next(iter(DataLoader(everything(4), batch_size=2)))


@pytest.mark.parametrize("collate_fn", [None, NestedBatch.collate, NestedBatch.stack])
@pytest.mark.parametrize("as_rows", [False, True])
def test_a_leaf_from_a_worker_is_aligned_and_keeps_no_image_alive(collate_fn, as_rows):
    data = NestedBatch(
        image=torch.ones(3, 3, 99, 99), odd=torch.ones(3), pairs=torch.ones(3, 2), y=torch.arange(3)
    )
    dataset = data.rows if as_rows else data.unbind()
    (batch,) = DataLoader(dataset, 3, num_workers=1, collate_fn=collate_fn)
    assert batch == data
    assert all(leaf.data_ptr() % 64 == 0 for leaf in batch.values())
    assert batch["y"].untyped_storage().nbytes() < 1000
    assert torch.view_as_complex(batch["pairs"]).tolist() == [1 + 1j] * 3


def write_row(batch):
    batch.at[1].update(x=1.0, a=2, text="z")
    with pytest.raises(ValueError, match="shared memory"):
        batch.at[1].names = "z"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_shared_batch_stays_shared(method):
    batch = NestedBatch(
        x=torch.zeros(4), a=np.zeros(4, int), text=np.array(list("abcd")), names=list("abcd")
    )
    child = mp.get_context(method).Process(target=write_row, args=(batch.share_memory_()[::2],))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert batch[2] == {"x": torch.tensor(1.0), "a": np.array(2), "text": "z", "names": "c"}
