"""The docstrings of the public members are complete, their examples run, and the site has them."""

import dataclasses
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch.distributed as dist

import tdict
import tdict.data

from ..support.snippets import IN_DOCSTRINGS, new_module, run_session

ROOT = Path(__file__).parents[2]
HEADINGS = ("Args", "Returns", "Yields", "Raises", "Examples")
# The page of the reference says that a batch has these, as any mapping does.
FROM_MAPPING = {"keys", "values", "items", "clear"}
# Only torch and pickle call these, so mkdocs.yml leaves them out.
HOOKS = {"__getitems__", "__getstate__", "__setstate__"}


def members_of(cls):
    """Return the public members of `cls` by name, and its special methods that have a docstring."""
    members = {}
    for name in dir(cls):
        if not name.startswith("_") and hasattr(cls, name):
            members[name] = getattr(cls, name)
    for name, member in vars(cls).items():
        if name.startswith("__") and inspect.isfunction(member) and member.__doc__:
            members[name] = member
    left_out = FROM_MAPPING if cls is tdict.NestedBatch else set()
    if dataclasses.is_dataclass(cls):  # its fields are described as its arguments
        left_out = {"__replace__", *(field.name for field in dataclasses.fields(cls))}
    return {name: member for name, member in members.items() if name not in left_out | HOOKS}


CLASSES = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (tdict, tdict.data)
    for name in package.__all__
}
MEMBERS = {
    f"{path}.{name}": member
    for path, cls in CLASSES.items()
    for name, member in members_of(cls).items()
}
DOCUMENTED = CLASSES | MEMBERS
each_member = pytest.mark.parametrize("member", DOCUMENTED.values(), ids=DOCUMENTED)


def sections_of(doc):
    """Return the text under each heading of a docstring."""
    parts = re.split(rf"(?m)^({'|'.join(HEADINGS)}):\n", doc)
    return dict(zip(parts[1::2], map(textwrap.dedent, parts[2::2]), strict=True))


def items_in(section):
    """Return the `name: text` items of an Args or Raises section, as pairs."""
    return [item.partition(":")[::2] for item in re.split(r"\n+(?=\S)", section) if item]


def arguments_of(member):
    """Return the names of the arguments, with the options in place of `**options: Unpack[X]`."""
    if not callable(member):
        return []
    function = member.__init__ if inspect.isclass(member) else member
    names = []
    for name, parameter in inspect.signature(function).parameters.items():
        if unpacked := re.search(r"Unpack\[(?:.*\.)?(\w+)\]", str(parameter.annotation)):
            names += inspect.unwrap(function).__globals__[unpacked[1]].__annotations__
        elif name != "self":
            names.append(name)
    return names


def returns_a_value(member):
    if inspect.isclass(member) or not callable(member):
        return False
    returned = str(inspect.signature(member).return_annotation)
    return returned.removeprefix("typing.") not in ("None", "NoReturn")


@each_member
def test_the_docstring_is_complete(member):
    doc = inspect.cleandoc(member.__doc__)
    summary, sections = doc.split("\n\n")[0], sections_of(doc)
    assert "\n" not in summary, "the summary must be one line"
    assert summary.endswith(".")
    assert list(sections) == [name for name in HEADINGS if name in sections]
    arguments = items_in(sections.get("Args", ""))
    assert sorted(name for name, _ in arguments) == sorted(arguments_of(member))
    errors = items_in(sections.get("Raises", ""))
    assert all(meaning.strip() for _, meaning in [*arguments, *errors])
    assert ("Returns" in sections or "Yields" in sections) == returns_a_value(member)
    assert ">>>" in sections.get("Examples", "")


@pytest.fixture
def one_rank(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = tmp_path_factory.mktemp("group") / "store"
    dist.init_process_group("gloo", f"file://{store}", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@each_member
def test_the_example_runs(member, request, tmp_path, monkeypatch):
    if "group" in arguments_of(member):
        request.getfixturevalue("one_rank")
    monkeypatch.chdir(tmp_path)
    run_session(member.__doc__, new_module(monkeypatch, IN_DOCSTRINGS), request.node.name)


def test_the_site_builds_and_has_every_public_member(tmp_path):
    pytest.importorskip("mkdocstrings")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    html = "".join(page.read_text("utf-8") for page in tmp_path.glob("reference/*.html"))
    assert set(re.findall(r' id="(tdict\.[\w.]+)"', html)) == set(MEMBERS)
    assert "<blockquote>" not in html, "an example is outside an Examples section"
