"""A batch as text and as HTML. Neither reads an array's data, so neither waits for a device."""

from html import escape
from typing import Final

from .._tree.node import Node, Struct
from .._tree.values import summary

_MOST_ENTRIES: Final = 40
_OPEN_DEPTH: Final = 2


def _title(node: Node, parent: Node | None) -> str:
    """Return the heading of a node. A plain nested batch of its parent's size has none."""
    if isinstance(node, Struct):
        return node._type.__name__
    if parent is None or node._shape != parent._shape:
        return f"{type(node).__name__}(batch_size={list(node._shape)})"
    return "" if type(node) is Node._untyped and node._data else type(node).__name__


def _shown(node: Node) -> tuple[list[tuple[str, object]], int]:
    """Return the entries to display, with printable keys, and the number that are left out."""
    count = len(node._data) if len(node._data) <= _MOST_ENTRIES + 1 else _MOST_ENTRIES
    entries = [
        (key if key.isprintable() and key.strip() else repr(key), value)
        for key, value in list(node._data.items())[:count]
    ]
    return entries, len(node._data) - len(entries)


def as_text(node: Node, parent: Node | None = None, indent: str = "  ") -> str:
    """Return the `repr` of `node`: a heading, and a line for each entry.

    `parent` is the node that holds `node`, and `indent` goes before each entry's line.
    """
    lines = [_title(node, parent)]
    entries, hidden = _shown(node)
    for key, value in entries:
        text = as_text(value, node, indent + "  ") if isinstance(value, Node) else summary(value)
        lines.append(f"{indent}{key}:{' ' * (not text.startswith(chr(10)))}{text}")
    if hidden:
        lines.append(f"{indent}... and {hidden} more")
    return "\n".join(lines)


def as_html(node: Node) -> str:
    """Return `node` as a collapsible HTML tree, for notebooks."""
    style = "font-family:monospace;line-height:1.5;text-align:left"
    return f'<div style="{style}">{_details(node, None, "", 0)}</div>'


def _details(node: Node, parent: Node | None, label: str, depth: int) -> str:
    """Return the `<details>` element for one node. `label` is HTML that goes before its heading."""
    entries, hidden = _shown(node)
    rows = []
    for key, value in entries:
        name = f"<b>{escape(key)}</b> "
        if isinstance(value, Node):
            rows.append(_details(value, node, name, depth + 1))
        else:
            text = f'<span style="opacity:.7">{escape(summary(value))}</span>'
            rows.append(f'<div style="margin-left:1.1em">{name}{text}</div>')
    if hidden:
        rows.append(f'<div style="margin-left:1.1em">... and {hidden} more</div>')
    return (
        f"<details{' open' * (depth < _OPEN_DEPTH)}>"
        '<summary style="cursor:pointer;display:list-item">'
        f"{label}{escape(_title(node, parent))}</summary>"
        f'<div style="margin-left:1.1em">{"".join(rows)}</div></details>'
    )
