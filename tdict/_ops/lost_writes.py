"""Refusing to change the keys of a batch that nothing holds, as in `batch[0]["x"] = 1`.

Such a batch shows by its reference count, which the method that changes it compares with the
numbers below. They are fixed, since measuring them on import would go wrong under a debugger. A
debugger only adds references, so it can hide a lost write, but never make one up.
"""

import sys
from opcode import opname
from typing import Final

from .._tree.node import Node
from .._tree.values import unwrap
from .._tree.walk import MISSING, lookup

# By Python version, `sys.getrefcount(self)` for a temporary: first in the method that a statement
# runs, such as `__setitem__`, and then in a method that is called by name.
_COUNTS: Final = {
    (3, 10): (3, 3),
    (3, 11): (3, 2),
    (3, 12): (3, 2),
    (3, 13): (3, 2),
    (3, 14): (2, 1),
}
IN_STATEMENT, IN_CALL = _COUNTS.get(sys.version_info[:2], (0, 0))


def refuse_if_lost(node: Node, path: tuple[str, ...] = (), value: object = MISSING) -> None:
    """Raise if the caller's caller is changing `node`, which has a temporary's reference count.

    `path` names the entry that a statement sets to `value`, or deletes. A call has no path.
    """
    frame = sys._getframe(1).f_back
    if frame is None:
        return
    # Since Python 3.14, reading a local variable does not count as a reference.
    if sys.version_info >= (3, 14) and id(node) in map(id, frame.f_locals.values()):
        node.__dict__["_is_kept"] = True
        return
    # The counts do not hold for `row.__setitem__(...)`, or for arguments that come from a tuple.
    instruction = opname[frame.f_code.co_code[frame.f_lasti]]
    if instruction == "CALL_FUNCTION_EX" or (path and not instruction.startswith(("STORE", "DEL"))):
        return
    # The code that torch.compile writes around a graph break drops variables early.
    if any(name.startswith("__resume_at") for name in frame.f_code.co_names):
        return
    # `batch[0]["x"] += 1` has already written through the view, and only stores the entry back.
    if node._groups and value is not MISSING and unwrap(lookup(node, path)) is value:
        return
    raise TypeError(
        "this changes the keys of a temporary batch, such as batch[index], so the change would be "
        "lost. To change those rows, write batch.at[index][key] = value, or "
        "batch.at[index].update(...). To add or remove a key, use the whole batch, or keep the "
        "rows in a variable first"
    )
