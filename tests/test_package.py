import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import tdict

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "tdict").rglob("*.py"))
# Each may import only from itself and those before it.
LAYERS = [
    "_arrays",
    "_tree",
    "_kinds",
    "_inspect",
    "_ops",
    "_join",
    "_typed",
    "_storage",
    "_interop",
    "_batch",
    "__init__",
    "data",
    "__main__",
]


def name_of(path):
    return path.relative_to(ROOT / "tdict").with_suffix("").parts


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for module in [base / alias.name for alias in node.names] if base.is_dir() else [base]:
                yield name_of(module / "__init__" if module.is_dir() else module)


def test_imports_point_one_way():
    graph = {name_of(path): set(imports_of(path)) for path in SOURCES}
    upward = [(a, b) for a in graph for b in graph[a] if LAYERS.index(b[0]) > LAYERS.index(a[0])]
    assert not upward
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_only_five_names_are_public():
    public = [name for name in dir(tdict) if not name.startswith("_") and name != "data"]
    assert public == tdict.__all__
    assert tdict.__all__ == ["Const", "NestedBatch", "Pad", "Ragged", "Spec"]


def test_the_data_package_needs_no_optional_library():
    code = "import sys, tdict.data; print({'ray', 'torchdata', 'pyarrow'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_data_package_is_imported_only_on_request():
    code = "import sys, tdict; print('tdict.data' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_private_torch_apis_stay_in_one_module():
    private = re.compile(r"\b(torch|Tensor|UntypedStorage|dist)(\.\w+)*(\.| import )_[a-zA-Z]")
    assert [path.name for path in SOURCES if private.search(path.read_text("utf-8"))] == [
        "torch_private.py"
    ]


def test_importing_loads_no_heavy_modules():
    code = "import sys, torch; old = {*sys.modules}; import tdict; print(*{*sys.modules} - old)"
    added = {
        name.split(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    added = {name for name in added if not name.startswith("_sysconfigdata")}  # named by platform
    assert added - sys.stdlib_module_names <= {"tdict", "numpy", "typing_extensions"}


@pytest.mark.skipif(not (shutil.which("git") and shutil.which("cc")), reason="needs git and cc")
@pytest.mark.parametrize(("compiler", "word"), [("cc", "with"), ("/no/such/compiler", "without")])
def test_a_wheel_from_a_git_url_runs_outside_the_checkout(tmp_path, monkeypatch, compiler, word):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.delenv("TDICT_NO_EXTENSION", raising=False)
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "tdict", source / "tdict", ignore=shutil.ignore_patterns("*.pyc", "*.so")
    )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path]
    subprocess.run([*pip, f"git+{source.as_uri()}"], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("tdict-*.whl"))).extractall(site)
    assert (site / "tdict" / "py.typed").exists()
    # Without `site`, an editable install cannot supply the extension that the wheel lacks.
    monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("purelib"))
    run = partial(subprocess.check_output, cwd=site, text=True)
    code = "import tdict; print(tdict.__file__, tdict.Ragged([[1], [2]])[[1]].tolist())"
    output = run([sys.executable, "-S", "-c", code])
    assert output.split() == [str(site / "tdict" / "__init__.py"), "[[2]]"]
    version = run([sys.executable, "-S", "-m", "tdict", "--version"])
    assert re.fullmatch(rf"tdict [\d.]+, {word} the C extension\n", version)


def test_stored_data_reaches_the_kinds_only_through_their_table():
    storage = (ROOT / "tdict" / "_storage").glob("*.py")
    assert not [path.name for path in storage if any(m[0] == "_kinds" for m in imports_of(path))]
