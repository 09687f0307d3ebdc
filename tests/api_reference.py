"""Writes docs/api.md from the docstrings: python -m tests.api_reference"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
SPECIAL = {
    "__getitem__": "batch[key_or_index]",
    "__setitem__": "batch[key_or_index] = value",
    "__len__": "len(batch)",
    "__eq__": "batch == other",
    "__or__": "batch \\| mapping",
    "__add__": "batch + other",
    "__neg__": "-batch",
    "__abs__": "abs(batch)",
}


def signature(function):
    arguments = function.args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    text = ast.unparse(arguments)
    is_static = "staticmethod" in map(ast.unparse, function.decorator_list)
    return text if is_static else re.sub(r"^(self|cls)(, /)?(, )?", "", text)


def fields(dataclass):
    found = [node for node in dataclass.body if isinstance(node, ast.AnnAssign)]
    text = ", ".join(f"{f.target.id}={ast.unparse(f.value)}" if f.value else "*" for f in found)
    return text.replace("_RIGHT", "'right'")


def prose(node):
    return " ".join(ast.get_docstring(node).split(">>>")[0].split())


def rows(cls, name):
    for function in ast.walk(cls):
        if isinstance(function, ast.FunctionDef) and ast.get_docstring(function):
            decorators = [ast.unparse(decorator) for decorator in function.decorator_list]
            is_static = {"classmethod", "staticmethod"} & {*decorators}
            title = f"{cls.name if is_static else name}.{function.name}"
            title += "" if "property" in decorators else f"({signature(function)})"
            if (function.name in SPECIAL and name == "batch") or not function.name.startswith("_"):
                yield (
                    function.lineno,
                    f"| `{SPECIAL.get(function.name, title)}` | {prose(function)} |",
                )


def section(file, class_name, name):
    source = (ROOT / "tdict" / file).read_text("utf-8")
    cls = next(node for node in ast.parse(source).body if getattr(node, "name", "") == class_name)
    inits = [node for node in cls.body if getattr(node, "name", "") == "__init__"]
    header = "\n| Member | Meaning |\n| --- | --- |"
    lines = list(rows(cls, name))
    if class_name == "NestedBatch":
        for number, line in enumerate(source.splitlines(), 1):
            if title := re.fullmatch(r"    # ([A-Z].*|torch.distributed)", line):
                lines.append((number, f"\n### {title[1]}\n{header}"))
    elif lines:
        lines.append((0, header))
    top = [f"\n## `{class_name}({signature(inits[-1]) if inits else fields(cls)})`\n", prose(cls)]
    return "\n".join([*top, *(text for _, text in sorted(lines))])


def render():
    intro = (
        "# API reference\n\n`tdict` exports five names, and `tdict.data` the rest. "
        "A batch also has the rest of `MutableMapping`:\n"
        "`keys`, `values`, `items`, `clear`, `in`, `del` and iteration."
    )
    parts = [
        section("_batch.py", "NestedBatch", "batch"),
        section("_kinds/ragged/array.py", "Ragged", "ragged"),
        section("_join/pad/options.py", "Pad", "pad"),
        section("_kinds/constant.py", "Const", "const"),
        section("_typed/spec.py", "Spec", "spec"),
        section("data/_replay/buffer.py", "ReplayBuffer", "buffer"),
        section("data/_shards/writer.py", "ShardWriter", "writer"),
        section("data/_shards/dataset.py", "ShardedDataset", "data"),
        section("data/_sampler/sampler.py", "MinibatchSampler", "sampler"),
        section("data/_zero_copy.py", "ZeroCopy", "wrapped"),
    ]
    return "\n".join([intro, *parts, ""])


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
