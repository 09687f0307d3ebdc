"""The docstrings of the public members are complete, their examples run, and the pages match."""

import ast
import importlib
import re
import sys

import pytest
import torch.distributed as dist

import tdict
import tdict.data

from ..support import api_reference
from ..support.api_reference import CLASSES, decorators, items_in, members_of
from ..support.snippets import IN_DOCSTRINGS, new_module, run_session

MEMBERS = [member for owner in CLASSES for member in members_of(owner)]
each_member = pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.title)


def test_the_pages_are_current():
    written = {page.name: page.read_text("utf-8") for page in api_reference.FOLDER.glob("*.md")}
    rendered = api_reference.render()
    stale = [name for name in {*written, *rendered} if written.get(name) != rendered.get(name)]
    assert not stale, "run: python -m tests.support.api_reference"


def test_every_public_class_has_a_page():
    assert sorted(CLASSES) == sorted([*tdict.__all__, *tdict.data.__all__])


@pytest.mark.parametrize("owner", CLASSES)
def test_every_public_member_is_on_its_page(owner):
    cls = getattr(importlib.import_module(api_reference.package_of(owner)), owner)
    public = {name for name in dir(cls) if not name.startswith("_") and hasattr(cls, name)}
    constructor, *members = members_of(owner)
    listed = {member.name for member in members}
    if owner == "NestedBatch":
        listed.update(re.findall(r"`(\w+)`", api_reference.INHERITED))
    elif owner == "Pad":  # a dataclass, whose arguments are its attributes
        listed.update(constructor.arguments)
    assert not public - listed


def expected_arguments(member):
    """Return the names of the arguments, with the options in place of `**options: Unpack[X]`."""
    keywords = None if member.is_class else member.node.args.kwarg
    unpacked = keywords and re.fullmatch(r"Unpack\[(\w+)\]", ast.unparse(keywords.annotation))
    if not unpacked:
        return member.arguments
    options = getattr(importlib.import_module(CLASSES[member.owner][0]), unpacked[1])
    return [*member.arguments[:-1], *options.__annotations__]


def returns_a_value(member):
    if member.is_class or "property" in decorators(member.node):
        return False
    return ast.unparse(member.node.returns) not in ("None", "NoReturn")


@each_member
def test_the_docstring_is_complete(member):
    sections = member.sections
    assert member.summary == member.doc.partition("\n")[0], "the summary must be one line"
    assert member.summary.endswith(".")
    assert list(sections) == ["", *(name for name in api_reference.HEADINGS if name in sections)]
    arguments = items_in(sections.get("Args", ""))
    assert sorted(name for name, _ in arguments) == sorted(expected_arguments(member))
    errors = items_in(sections.get("Raises", ""))
    assert all(meaning.strip() for _, meaning in [*arguments, *errors])
    assert ("Returns" in sections or "Yields" in sections) == returns_a_value(member)
    assert ">>>" in sections.get("Example", "")


@pytest.fixture
def one_rank(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = tmp_path_factory.mktemp("group") / "store"
    dist.init_process_group("gloo", f"file://{store}", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@each_member
def test_the_example_runs(member, request, tmp_path, monkeypatch):
    if member.group == "torch.distributed":
        request.getfixturevalue("one_rank")
    monkeypatch.chdir(tmp_path)
    run_session(member.doc, new_module(monkeypatch, IN_DOCSTRINGS), member.title)


def test_docstring_text_becomes_markdown():
    text = "Rules:\n- one\n  more\n- two\n\n    a diagram\n\nThen:\n>>> 1\n1\n\n>>> 2\n2\n\nEnd."
    assert api_reference.prose(text).split("\n\n") == [
        "Rules:",
        "- one\n  more\n- two",
        "```text\na diagram\n```",
        "Then:",
        "```pycon\n>>> 1\n1",
        ">>> 2\n2\n```",
        "End.",
    ]
