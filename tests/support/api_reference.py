"""Writes the pages in docs/reference from the docstrings: python -m tests.support.api_reference"""

import ast
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docs" / "reference"
NOTICE = (
    "<!-- Do not edit. Change the docstrings, and run: python -m tests.support.api_reference -->"
)

# Each public class, with its module and what the signatures call an instance.
CLASSES = {
    "NestedBatch": ("tdict._batch", "batch"),
    "Ragged": ("tdict._kinds.ragged.array", "rows"),
    "Pad": ("tdict._join.pad_options", "pad"),
    "Const": ("tdict._kinds.constant", "const"),
    "Spec": ("tdict._typed.spec", "spec"),
    "ReplayBuffer": ("tdict.data._replay.buffer", "buffer"),
    "ShardWriter": ("tdict.data._shards.writer", "writer"),
    "ShardedDataset": ("tdict.data._shards.dataset", "data"),
    "MinibatchSampler": ("tdict.data._sampler", "sampler"),
    "ZeroCopy": ("tdict.data._zero_copy", "wrapped"),
}
# A special method is in the reference if it is here and has a docstring. The fields are the
# instance and then the arguments.
OPERATORS = {
    "__getitem__": "{}[{}]",
    "__setitem__": "{}[{}] = {}",
    "__delitem__": "del {}[{}]",
    "__contains__": "{1} in {0}",
    "__iter__": "iter({})",
    "__len__": "len({})",
    "__bool__": "bool({})",
    "__repr__": "repr({})",
    "__eq__": "{} == {}",
    "__or__": "{} | {}",
    "__add__": "{} + {}",
    "__neg__": "-{}",
    "__abs__": "abs({})",
}
# How to show the defaults that are private objects.
DEFAULTS = {"_RIGHT": '"right"', "_FIRST": "0", "MISSING": "..."}
HEADINGS = {
    "Args": "Arguments",
    "Returns": "Returns",
    "Yields": "Yields",
    "Raises": "Raises",
    "Example": "Example",
}
WIDTH = 80
# Fenced code, or a paragraph together with the `>>>` lines that follow it.
BLOCK = re.compile(r"(?ms)^```.*?^```$|^[^\n]+(?:\n(?!>>>|```)[^\n]+|\n+>>>[^\n]*)*")

INDEX = """\
# Reference

These pages list every public member, with its arguments, its rare cases and an example. `help()` shows the
same text, as in `help(NestedBatch.collate)`. The [glossary](../glossary.md) defines the terms.

{table}

The examples assume these imports:

```python
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from tdict import Const, NestedBatch, Pad, Ragged, Spec
from tdict.data import MinibatchSampler, ReplayBuffer, ShardedDataset, ShardWriter, ZeroCopy
```"""  # noqa: E501
INHERITED = (
    "A batch is a `MutableMapping`, so it also has `keys`, `values`, `items`, `clear`, `in`, `del`"
    " and iteration.\nAs in a dict, these are about the top-level keys."
)


@dataclass
class Member:
    """A public class, or one of its methods or properties.

    Attributes:
        owner: The class's name.
        node: The definition of the class or the function.
        parameters: As a signature shows them, without annotations, `self` or `cls`.
        group: The section comment above the member in its class, or "".
    """

    owner: str
    node: ast.ClassDef | ast.FunctionDef
    parameters: list[str]
    group: str = ""

    @property
    def name(self):
        return self.node.name

    @property
    def is_class(self):
        return isinstance(self.node, ast.ClassDef)

    @property
    def title(self):
        return self.name if self.is_class else f"{self.owner}.{self.name}"

    @property
    def doc(self):
        return ast.get_docstring(self.node) or ""

    @property
    def summary(self):
        return " ".join(self.doc.split("\n\n")[0].split())

    @property
    def sections(self):
        """The docstring's text by heading. The text before the first heading is under ""."""
        parts = re.split(rf"(?m)^({'|'.join(HEADINGS)}):\n", self.doc)
        texts = [textwrap.dedent(text).strip("\n") for text in parts[::2]]
        return dict(zip(["", *parts[1::2]], texts, strict=True))

    @property
    def arguments(self):
        """The names of the parameters, without stars."""
        return [name[0] for text in self.parameters if (name := re.search(r"\w+", text))]

    @property
    def signature(self):
        instance = CLASSES[self.owner][1]
        if self.name in OPERATORS:
            return OPERATORS[self.name].format(instance, *self.arguments)
        if "property" in decorators(self.node):
            return f"{instance}.{self.name}"
        is_on_class = self.is_class or {"classmethod", "staticmethod"} & decorators(self.node)
        called = self.title if is_on_class else f"{instance}.{self.name}"
        line = f"{called}({', '.join(self.parameters)})"
        if len(line) <= WIDTH:
            return line
        return "\n".join([f"{called}(", *(f"    {text}," for text in self.parameters), ")"])


def decorators(node):
    return set(map(ast.unparse, node.decorator_list))


def with_default(name, default):
    if default is None:
        return name
    text = ast.unparse(default).replace("'", '"')
    text = f"{int(text):_}" if text.isdigit() else DEFAULTS.get(text, text)
    return f"{name}={text}"


def parameters_of(function):
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    texts = list(map(with_default, [arg.arg for arg in positional], defaults))
    if args.posonlyargs:
        texts.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        texts.append(f"*{args.vararg.arg if args.vararg else ''}")
    texts += map(with_default, [arg.arg for arg in args.kwonlyargs], args.kw_defaults)
    if args.kwarg:
        texts.append(f"**{args.kwarg.arg}")
    return texts if "staticmethod" in decorators(function) else texts[1:]


def fields_of(cls):
    """Return the parameters of a dataclass. A field with no default is the `KW_ONLY` marker."""
    fields = [node for node in cls.body if isinstance(node, ast.AnnAssign)]
    return [with_default(field.target.id, field.value) if field.value else "*" for field in fields]


def functions_in(statements):
    """Yield the functions that exist at run time, also those under an `if`."""
    for node in statements:
        if isinstance(node, ast.If):
            yield from functions_in([*node.body, *node.orelse])
        elif isinstance(node, ast.FunctionDef) and "overload" not in decorators(node):
            yield node


def members_of(owner):
    """Return the class called `owner`, followed by its public members in their order."""
    source = (ROOT / f"{CLASSES[owner][0].replace('.', '/')}.py").read_text("utf-8")
    cls = next(node for node in ast.parse(source).body if getattr(node, "name", "") == owner)
    functions = {function.name: function for function in functions_in(cls.body)}
    groups = [
        (number, comment[1])
        for number, line in enumerate(source.splitlines(), 1)
        if owner == "NestedBatch" and (comment := re.fullmatch(r"    # (.*[^.])", line))
    ]
    init = functions.get("__init__")
    members = [Member(owner, cls, parameters_of(init) if init else fields_of(cls))]
    for name, function in functions.items():
        if not name.startswith("_") or (name in OPERATORS and ast.get_docstring(function)):
            group = max((each for each in groups if each[0] < function.lineno), default=(0, ""))
            members.append(Member(owner, function, parameters_of(function), group[1]))
    return members


def items_in(section):
    """Return the `name: text` items of an Args or Raises section, as pairs."""
    return [item.partition(":")[::2] for item in re.split(r"\n+(?=\S)", section) if item]


def prose(text):
    """Return docstring text as Markdown, with fences around its code."""
    blocks = []
    for block in BLOCK.findall(text):
        before, prompt, session = block.partition(">>>")
        if block.startswith("```"):
            blocks.append(block)
            continue
        if before.startswith("    "):
            blocks.append(f"```text\n{textwrap.dedent(before).rstrip()}\n```")
        elif before:  # the site's Markdown needs a blank line before a list
            blocks.append(re.sub(r"\A((?!- ).*?)\n- ", r"\1\n\n- ", before.rstrip(), flags=re.S))
        if prompt:
            blocks.append(f"```pycon\n>>>{session.replace('<BLANKLINE>', '')}\n```")
    return "\n\n".join(blocks)


def describe(member):
    """Return the Markdown blocks for a member's signature and docstring."""
    blocks = [f"```python\n{member.signature}\n```"]
    for heading, text in member.sections.items():
        if heading in ("Args", "Raises"):
            text = "\n".join(f"- `{name}`:{meaning}" for name, meaning in items_in(text))
        elif heading in ("Returns", "Yields"):
            text = "- " + textwrap.indent(text, "    ").lstrip()
        else:
            text = prose(text)
        blocks += [f"**{HEADINGS[heading]}**", text] if heading else [text]
    return blocks


def table(header, rows):
    """Return a table. Its cells cannot hold a bar, which Markdown dialects escape differently."""

    def escape(code):
        return f"<code>{code[1].replace('|', '&#124;')}</code>" if "|" in code[1] else code[0]

    def cell(text):
        return re.sub(r"`([^`]*)`", escape, text)

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def package_of(owner):
    return "tdict.data" if CLASSES[owner][0].startswith("tdict.data") else "tdict"


def class_page(owner):
    cls, *members = members_of(owner)
    groups = {}
    for member in members:
        groups.setdefault(member.group, []).append(member)
    blocks = [f"# {owner}", f"`from {package_of(owner)} import {owner}`", *describe(cls)]
    if len(members) > 2:
        blocks.append("## Summary of members")
        for group, grouped in groups.items():
            label = [m.signature if m.name in OPERATORS else m.name for m in grouped]
            rows = [
                [f"[`{text}`](#{member.name})", member.summary]
                for text, member in zip(label, grouped, strict=True)
            ]
            blocks.append(table([group or "Member", "What it does"], rows))
    if owner == "NestedBatch":
        blocks.append(INHERITED)
    for group, grouped in groups.items():
        blocks.append(f"## {group or 'Members'}")
        for member in grouped:
            blocks += [f"### `{member.name}`", *describe(member)]
    return "\n\n".join(blocks)


def index_page():
    rows = [
        [f"[`{owner}`]({owner.lower()}.md)", f"`{package_of(owner)}`", members_of(owner)[0].summary]
        for owner in CLASSES
    ]
    return INDEX.format(table=table(["Class", "Import from", "What it is"], rows))


def render():
    """Return the text of each page, by its file name."""
    pages = {"index": index_page(), **{owner.lower(): class_page(owner) for owner in CLASSES}}
    return {f"{name}.md": f"{text}\n\n{NOTICE}\n" for name, text in pages.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in render().items():
        (FOLDER / name).write_text(text, "utf-8")
