"""MkDocs hooks that add the README and the examples to the site, and make links to them work.

The pages link to each other by their paths in the repository. The site has these other paths:

    README.md           index.md
    docs/guides/rl.md   guides/rl.md
    examples            examples/index.md
    examples/dqn.py     examples/dqn.md

A link names a member of the reference as `nestedbatch.md#to`. On the site, that anchor is
`#tdict.NestedBatch.to`.
"""

import ast
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
# Code comes first and last, so that brackets inside code are not taken for a link.
CODE_OR_LINK = re.compile(
    r"```.*?```|\[(?P<text>(?:[^][`]|`[^`]*`)*)\]\((?P<file>[^)#:\s]+)(?P<anchor>#[^)]*)?\)|`[^`]*`",
    re.DOTALL,
)


def examples():
    return sorted((ROOT / "examples").glob("*.py"))


def on_config(config):
    section = next(item for item in config.nav if "Examples" in item)
    section["Examples"] += [{path.name: f"examples/{path.stem}.md"} for path in examples()]


def on_files(files, config):
    pages = {"index.md": (ROOT / "README.md").read_text("utf-8")}
    index = "# Examples\n\n`./run example NAME` runs one.\n\n"
    index += "| Script | What it does |\n| --- | --- |\n"
    for path in examples():
        code = path.read_text("utf-8")
        summary = " ".join((ast.get_docstring(ast.parse(code)) or "").split("\n\n")[0].split())
        index += f"| [{path.name}]({path.stem}.md) | {summary} |\n"
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n````python\n{code}````\n"
    for uri, content in {**pages, "examples/index.md": index}.items():
        files.append(File.generated(config, uri, content=content))


def site_path(path):
    """Return where the site has the repository's `path`, or None if it does not have it."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/") + "/index.md" * (ROOT / path).is_dir()
    if re.fullmatch(r"examples/\w+\.py", path):
        return path.removesuffix(".py") + ".md"
    return {"README.md": "index.md", "examples": "examples/index.md"}.get(path)


def site_anchor(path, anchor):
    """Return the site's form of `anchor`, such as "#to", in the repository's page `path`."""
    if not anchor or not path.startswith("docs/reference/"):
        return anchor
    documented = re.search(r"(?m)^::: (\S+)", (ROOT / path).read_text("utf-8"))
    return anchor.replace("#", f"#{documented[1]}.") if documented else anchor


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    if uri.startswith("examples/"):
        return markdown
    folder = "" if uri == "index.md" else posixpath.dirname(f"docs/{uri}")

    def relink(match):
        if match["file"] is None:
            return match[0]
        path = posixpath.normpath(posixpath.join(folder, match["file"]))
        if (target := site_path(path)) is None:
            # A source file is named without a link. MkDocs reports a file that does not exist.
            return match["text"] if (ROOT / path).exists() else match[0]
        relative = posixpath.relpath(target, posixpath.dirname(uri) or ".")
        anchor = site_anchor(path, match["anchor"] or "")
        return f"[{match['text']}]({relative}{anchor})"

    return CODE_OR_LINK.sub(relink, markdown)
