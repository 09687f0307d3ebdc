import ast
import re
import shutil
import subprocess
import sys
import zipfile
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
    "_rows",
    "_join",
    "_typed",
    "_storage",
    "_interop",
    "_batch",
    "__init__",
    "data",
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


def names_imported_by_others():
    """The pairs of a module and a name in it, whether imported or read from the module."""
    found = set()
    for path in SOURCES:
        tree, modules = ast.parse(path.read_text("utf-8")), {}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for alias in node.names:
                    found.add((name_of(base / "__init__" if base.is_dir() else base), alias.name))
                    modules[alias.asname or alias.name] = name_of(base / alias.name)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
                found.add((modules[node.value.id], node.attr))
    return found


IMPORTED = names_imported_by_others()


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: "/".join(name_of(path)))
def test_modules_classes_and_shared_functions_have_docstrings(path):
    """ruff asks for none in a private module, and nearly all of ours are private."""
    tree = ast.parse(path.read_text("utf-8"))
    needed = [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))]
    needed += [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
        and (not node.name.startswith("_") or (name_of(path), node.name) in IMPORTED)
    ]
    assert not [getattr(node, "name", "module") for node in needed if not ast.get_docstring(node)]


def test_only_the_ragged_folder_touches_raggeds_private_members():
    classes = tdict.Ragged, tdict.Ragged.__base__
    members = {name for cls in classes for name in [*vars(cls), *cls.__annotations__]}
    private = {name for name in members if name.startswith("_") and not name.endswith("__")}
    assert {"_values", "_packed"} <= private
    assert not [
        (name_of(path), node.attr)
        for path in SOURCES
        if path.parent.name != "ragged"
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute)
        and node.attr in private
        and getattr(node.value, "id", None) != "self"
        and path.name != "torch_private.py"  # a sparse tensor has `_values` too
    ]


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
    assert added - sys.stdlib_module_names <= {"tdict", "numpy", "typing_extensions"}


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_wheel_from_a_git_url_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "tdict", source / "tdict", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path]
    subprocess.run([*pip, f"git+{source.as_uri()}"], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("tdict-*.whl"))).extractall(site)
    assert (site / "tdict" / "py.typed").exists()
    code = "import tdict; print(tdict.__file__, tdict.NestedBatch(x=[1, 2])[1]['x'])"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=site, text=True)
    assert output.split() == [str(site / "tdict" / "__init__.py"), "2"]


# The loops that spell out tensors, ndarrays or list columns, because a benchmark row rests on it.
HOT_LOOPS = {
    "_batch.py": {"__getitem__"},
    "_join/fast_paths.py": {"join_ndarrays", "deferred_stack"},
    "_join/pad/convert.py": {"pad_gathered"},
    "_ops/apply.py": {"_map_quickly"},
    "_ops/arithmetic.py": {"_pair_floats"},
    "_ops/at.py": {"__getitem__"},
    "_ops/take.py": {"_unchecked_gather", "_flat_gather", "view_rows", "gather_rows"},
    "_ops/write_one.py": {"_plan"},
    "_tree/coerce.py": {"coerce_entries", "check_nesting"},
    "_tree/sharing.py": {"switch_library"},
    "_tree/walk.py": {"rebuild"},
}
# The functions whose job is to turn one kind into another.
CONVERTERS = {
    "_join/casts.py": {"_cast", "_as_integers"},
    "_join/collate.py": {
        *("recollate", "join_leaves", "_join_objects", "_stack_equal", "_check_not_ragged"),
    },
    "_join/extend.py": {"_widened"},
    "_join/pad/cat.py": {"cat_padded", "_cat_blocks"},
    "_join/pad/convert.py": {
        "to_padded",
        "to_ragged",
        "convert",
        "as_flags",
        "_strip",
        "_cells_of",
        "holds_one_object_per_row",
    },
    "_join/pad/kernels.py": {
        *("pad_entry", "pad_rows", "write", "cannot_pad", "cut_row", "_mask"),
        *("unpacked_rows", "_unpack_ragged", "_sizes_in", "_write_lists"),
    },
    "_join/pad/masks.py": {"sequence_mask"},
    "_join/samples.py": {"_with_scalars_as_columns"},
}
OPERATIONS = [
    *sorted((ROOT / "tdict" / "_ops").glob("*.py")),
    *sorted((ROOT / "tdict" / "_join").rglob("*.py")),
    *(
        ROOT / "tdict" / "_tree" / f"{name}.py"
        for name in ("walk", "coerce", "sharing", "copy_on_write")
    ),
    ROOT / "tdict" / "_batch.py",
]


def functions_that_name_a_kind(path):
    """They use a name from `_kinds`, or test for a tensor or an ndarray."""
    tree = ast.parse(path.read_text("utf-8"))
    imports = [
        n for n in tree.body if isinstance(n, ast.ImportFrom) and "_kinds" in (n.module or "")
    ]
    names = "|".join(["Tensor", "ndarray", *(alias.name for n in imports for alias in n.names)])
    tests = re.compile(
        rf"\bis (not )?(np\.)?({names})\b|\b({names})\("
        rf"|(isinstance|issubclass)\([\w.]+, [^)]*\b({names})\b"
    )
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)]
    for function in functions:
        function.body = function.body[bool(ast.get_docstring(function)) :]
    return {function.name for function in functions if tests.search(ast.unparse(function))}


@pytest.mark.parametrize("path", OPERATIONS, ids=lambda path: "/".join(name_of(path)))
def test_operations_name_no_kind(path):
    key = "/".join(name_of(path)) + ".py"
    allowed = HOT_LOOPS.get(key, set()) | CONVERTERS.get(key, set())
    assert functions_that_name_a_kind(path) == allowed


def test_stored_data_reaches_the_kinds_only_through_their_table():
    storage = (ROOT / "tdict" / "_storage").glob("*.py")
    assert not [path.name for path in storage if any(m[0] == "_kinds" for m in imports_of(path))]
