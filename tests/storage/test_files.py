import dataclasses
import enum
import errno
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.multiprocessing as mp
from hypothesis import given
from hypothesis import strategies as st

from tdict import Const, NestedBatch

from ..support.oracle import Box, Pair, everything, make, numbers, recipes, shapes
from ..support.stored import Colour, standard_values, version_1, version_2_objects
from ..support.typed_classes import Info, Step, step

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "batch.safetensors"


@given(recipe=recipes(), shape=shapes(min_dims=0), mmap=st.sampled_from([False, True, "r+"]))
def test_round_trip(recipe, shape, mmap, path):
    batch = make(recipe, numbers(*shape))
    batch.save(path)
    loaded = NestedBatch.load(path, mmap=mmap)
    assert loaded == batch
    assert NestedBatch.stack([loaded, batch]) == NestedBatch.stack([batch, batch])
    safetensors.torch.load_file(path)


def test_every_dtype(path):
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}
    data = torch.arange(32, dtype=torch.uint8) % 2
    batch = NestedBatch({str(dtype): data.view(dtype) for dtype in dtypes})
    batch.save(path)
    for key, tensor in NestedBatch.load(path).items():
        assert tensor.dtype == batch[key].dtype
        assert torch.equal(tensor.view(torch.uint8), data)
    assert len(safetensors.torch.load_file(path)) == len(dtypes)


def test_awkward_values_and_keys(path):
    keys = ["", "a.b", "__metadata__", '"\\\n<b>', "\ud800", "名前"]
    batch = NestedBatch(
        {key: torch.tensor([i]) for i, key in enumerate(keys)}, a={"b": torch.ones(1)}
    )
    batch["conj"] = torch.tensor([1j]).conj()
    batch["numpy"] = (
        np.ones(1, np.longdouble),
        np.array([b"x"]),
        np.ones(1, "m8[ms]"),
        np.ones(1, "2f4,(2,)i1"),
    )
    batch["cells"] = [[2**80, float("-inf"), "\ud800", np.str_(""), Pair(1, 2), Box(1, 2), step(2)]]
    if hasattr(np, "strings"):
        batch["strings"] = np.array(["long " * 9], "T")
    batch.save(path)
    assert NestedBatch.load(path) == batch
    assert safetensors.torch.load_file(path)["名前"] == 5


def test_structures_come_back_as_stand_ins_or_as_the_declared_class(path):
    class Declared(NestedBatch):
        pair: Pair
        box: Box

    x = torch.arange(2)
    NestedBatch(pair=Pair(x, x), box=Box(x, x)).save(path)
    loaded = pickle.loads(pickle.dumps(NestedBatch.load(path)))[1]
    assert (loaded["pair"].right, loaded["box"].high) == (1, 1)
    assert repr(loaded["pair"]) == "Pair(left=tensor(1), right=tensor(1))"
    assert dataclasses.is_dataclass(loaded["box"])
    assert [type(value) for value in Declared.load(path).values()] == [Pair, Box]


def test_typed_load(path):
    batch = step(2, 3)
    batch.save(path)
    loaded = Step.load(path)
    assert (type(loaded), type(loaded.info), type(NestedBatch.load(path))) == (
        Step,
        Info,
        NestedBatch,
    )
    assert loaded == batch
    with pytest.raises(TypeError, match="Info has no field 'obs'"):
        Info.load(path)


def test_keys_and_device(path):
    batch = everything(3)
    batch.save(path)
    keys = ["names", ("a.b", "deep"), ("pair", "left")]
    assert NestedBatch.load(path, keys=keys) == batch.select(*keys)
    assert NestedBatch.load(path, keys=["ndarray"], device="meta")["ndarray"].is_meta
    with pytest.raises(KeyError, match="Did you mean 'names'"):
        NestedBatch.load(path, keys=["name"])


@pytest.mark.parametrize("mmap", [False, True])
def test_real_model_weights(mmap):
    hub = pytest.importorskip("huggingface_hub")
    weights = hub.hf_hub_download("distilbert/distilbert-base-uncased", "model.safetensors")
    expected = safetensors.torch.load_file(weights)
    assert NestedBatch.load(weights, mmap=mmap) == expected
    name = next(iter(expected))
    assert NestedBatch.load(weights, mmap=mmap, keys=[name]) == {name: expected[name]}


@pytest.mark.parametrize(
    "value",
    [
        [object()],
        Const(len),
        [{(1, 2): 3}],
        torch.ones(1, device="meta"),
        torch.ones(1).to_sparse(),
        np.ma.ones(1),
    ],
    ids=range(6),
)
def test_what_cannot_be_stored_is_refused_before_anything_is_written(value, path):
    with pytest.raises(TypeError, match=r"'sub\.bad'"):
        NestedBatch(x=torch.ones(1), sub={"bad": value}).save(path)
    assert not list(path.parent.iterdir())


def save_under_a_size_limit(path, handler):
    import resource

    signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(OSError, match="too large"):
        NestedBatch(x=np.ones(100_000)).save(path)


@posix_only
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_kill_or_a_full_disk_leaves_the_old_file(is_killed, path):
    everything(2).save(path)
    handler = signal.SIG_DFL if is_killed else signal.SIG_IGN
    child = mp.get_context("fork").Process(target=save_under_a_size_limit, args=(path, handler))
    child.start()
    child.join()
    assert child.exitcode == (-signal.SIGXFSZ if is_killed else 0)
    assert NestedBatch.load(path) == everything(2)
    assert is_killed or list(path.parent.iterdir()) == [path]


@posix_only
def test_save_syncs_the_file_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced = []
    sync = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((path.exists(), os.fstat(fd).st_ino)) or sync(fd)
    )
    everything(1).save(path)
    assert synced == [(False, path.stat().st_ino), (True, path.parent.stat().st_ino)]


@posix_only
def test_save_keeps_links_and_permissions(path):
    everything(1).save(path)
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    everything(2).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert NestedBatch.load(path) == everything(2)
    with pytest.raises(ValueError, match="not a file"):
        everything(1).save(path.parent)


def test_a_read_only_file_is_not_replaced(path):
    everything(1).save(path)
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        everything(2).save(path)
    assert NestedBatch.load(path) == everything(1)


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@posix_only
@pytest.mark.parametrize("call", ["fsync", "chmod"])
def test_a_filesystem_that_lacks_a_call(call, path, monkeypatch):
    everything(1).save(path)
    path.chmod(0o600)
    monkeypatch.setattr(os, call, failing(errno.ENOTSUP))
    everything(2).save(path)
    assert (NestedBatch.load(path), path.stat().st_mode & 0o777) == (everything(2), 0o600)


@pytest.mark.parametrize(
    ("call", "code", "text"),
    [("fsync", errno.EIO, "Input/output"), ("replace", errno.EACCES, "Windows.*mmap")],
)
def test_a_save_that_fails_leaves_the_old_file(call, code, text, path, monkeypatch):
    everything(1).save(path)
    monkeypatch.setattr(os, call, failing(code))
    with pytest.raises(OSError, match=text):
        everything(2).save(path)
    assert (NestedBatch.load(path), list(path.parent.iterdir())) == (everything(1), [path])


@posix_only
def test_macos_is_asked_to_empty_the_drives_cache(path, monkeypatch):
    import fcntl

    requests = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, request: requests.append(request))
    NestedBatch.allocate(path, {"x": 1}, 2).flush()
    assert requests == [51] * 3


def assert_alike(got, expected):
    assert [(type(value), str(value)) for value in got] == [(type(v), str(v)) for v in expected]
    assert NestedBatch(x=got) == NestedBatch(x=expected)


def test_paths_enums_and_dates(path):
    cells = standard_values()
    NestedBatch(x=cells, k=Const({Colour.RED: 1, Path("a"): 2})).save(path)
    loaded = NestedBatch.load(path)
    assert_alike(loaded["x"], cells)
    assert loaded["k"] == {Colour.RED: 1, Path("a"): 2}


def test_the_times_of_pandas(path):
    pd = pytest.importorskip("pandas")
    moment = pd.Timestamp("2024-11-03 05:30:00.000000001", tz="UTC")
    cells = [moment, moment.tz_convert("America/New_York"), pd.Timestamp("3000-01-01").as_unit("s")]
    cells += [pd.Timedelta(-1, "ns"), pd.NaT, pd.NA]
    NestedBatch(x=cells).save(path)
    assert_alike(NestedBatch.load(path)["x"], cells)


def test_an_enum_is_only_looked_up(path):
    class Row(NestedBatch):
        shade: enum.Enum
        file: Path

    shade = enum.Enum("Shade", "DARK LIGHT", module="not_imported")
    Row(shade=[shade.DARK], file=[Path("a")]).save(path)
    assert Row.load(path).shade == [shade.DARK]
    shade.__qualname__ = "Gone"
    with pytest.raises(ValueError, match=r"'Shade'.*Import or define that enum"):
        Row.load(path)
    assert NestedBatch.load(path, keys=["file"])["file"] == [Path("a")]


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="torch has no FP4")
def test_fp4_has_the_formats_own_dtype(path):
    pairs = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    NestedBatch(w=pairs).save(path)
    assert b'"w":{"dtype":"F4","shape":[2,6]' in path.read_bytes()
    for loaded in (NestedBatch.load(path)["w"], safetensors.torch.load_file(path)["w"]):
        assert loaded.dtype == pairs.dtype
        assert torch.equal(loaded.view(torch.uint8), pairs.view(torch.uint8))


def test_version_1_still_opens():
    assert (
        NestedBatch.load(Path(__file__).parents[1] / "fixtures" / "v1.safetensors") == version_1()
    )


def test_the_objects_of_version_2_still_open():
    loaded = NestedBatch.load(Path(__file__).parents[1] / "fixtures" / "v2_objects.safetensors")
    assert loaded == version_2_objects()
