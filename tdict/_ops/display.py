"""A batch as text and as HTML. Neither reads an array, so neither waits for a device."""

from html import escape
from typing import Any, Final

from torch import Tensor

from .._core.arrays import dtype_name
from .._core.kinds import ARRAYS, COLUMN, CONST, KINDS, LIST, brief, expose
from .._core.node import Node
from .._core.structs import Struct

_MOST_ENTRIES: Final = 40
_OPEN_LEVELS: Final = 2
_ABBREVIATIONS: Final = (
    ("bfloat", "bf"),
    ("float", "f"),
    ("uint", "u"),
    ("int", "i"),
    ("complex", "c"),
)


def _short_dtype(dtype: Any) -> str:
    name = dtype_name(dtype)
    for long, short in _ABBREVIATIONS:
        if name.startswith(long):
            return short + name[len(long) :]
    return name


def _summary(value: Any, level: Node) -> str:
    kind = KINDS[type(value)]
    if kind == CONST:
        inner = expose(value)
        return f"Const({_summary(inner, level)})" if inner is not None else "None"
    if kind == COLUMN:
        return f"list{list(level._shape)}" if level._shape else _summary(value.rows, level)
    if kind == LIST:
        return f"list[{len(value)}]"
    if kind not in ARRAYS:
        return brief(value)
    if expose(value) is not value:
        return brief(expose(value))
    text = f"{_short_dtype(value.dtype)}{list(value.shape)}"
    if not isinstance(value, Tensor):
        return f"{text} numpy"
    return text + f" {value.device}" * (not value.is_cpu) + " grad" * value.requires_grad


def _title(node: Node, parent: Node | None) -> str:
    if isinstance(node, Struct):
        return str(node._role.__name__)
    if parent is None or node._shape != parent._shape:
        return f"{type(node).__name__}(batch_size={list(node._shape)})"
    return "" if type(node) is Node._plain and node._data else type(node).__name__


def _shown(node: Node) -> tuple[list[tuple[str, Any]], int]:
    entries = [
        (key if key.isprintable() and key.strip() else repr(key), value)
        for key, value in list(node._data.items())[:_MOST_ENTRIES]
    ]
    return entries, len(node._data) - len(entries)


def as_text(node: Node, parent: Node | None = None, indent: str = "  ") -> str:
    lines = [_title(node, parent)]
    entries, hidden = _shown(node)
    for key, value in entries:
        is_level = isinstance(value, Node)
        text = as_text(value, node, indent + "  ") if is_level else _summary(value, node)
        lines.append(f"{indent}{key}:{' ' * (not text.startswith(chr(10)))}{text}")
    if hidden:
        lines.append(f"{indent}... and {hidden} more")
    return "\n".join(lines)


def as_html(node: Node) -> str:
    style = "font-family:monospace;line-height:1.5;text-align:left"
    return f'<div style="{style}">{_details(node, None, "", 0)}</div>'


def _details(node: Node, parent: Node | None, label: str, depth: int) -> str:
    entries, hidden = _shown(node)
    rows = []
    for key, value in entries:
        name = f"<b>{escape(key)}</b> "
        if isinstance(value, Node):
            rows.append(_details(value, node, name, depth + 1))
        else:
            summary = f'<span style="opacity:.7">{escape(_summary(value, node))}</span>'
            rows.append(f'<div style="margin-left:1.1em">{name}{summary}</div>')
    if hidden:
        rows.append(f'<div style="margin-left:1.1em">... and {hidden} more</div>')
    return (
        f"<details{' open' * (depth < _OPEN_LEVELS)}>"
        '<summary style="cursor:pointer;display:list-item">'
        f"{label}{escape(_title(node, parent))}</summary>"
        f'<div style="margin-left:1.1em">{"".join(rows)}</div></details>'
    )
