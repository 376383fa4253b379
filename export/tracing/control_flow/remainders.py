"""Keeps both sides of a test of a size's remainder, such as one that drops an odd last step.

No limit on the length could keep a bundle to one side of such a test. The sides may give different
sizes, so both are cut or padded to an expression that equals the size on the side that is taken.
"""

from typing import Any

import torch
from torch import SymBool, SymInt, Tensor
from torch.utils._sympy.functions import Mod, PythonMod

from rnnx.export.tracing.control_flow.scalars import evaluate, expression, is_unknown, known_values
from rnnx.export.tracing.patch_rnn import resized


def is_remainder_test(test: Any) -> bool:
    if not isinstance(test, SymBool) or is_unknown(test):
        return False
    return bool(expression(test).is_Relational and expression(test).has(Mod, PythonMod))


def aligned(test: SymBool, a: Any, b: Any) -> tuple[Any, Any]:
    """Gives one size to `a`, the value if the test holds, and `b`, the value if it does not."""
    if isinstance(a, int | SymInt) and isinstance(b, int | SymInt) and type(a) is not bool:
        chosen = a if expression(a) == expression(b) else b + _one_if(test) * (a - b)
        return chosen, chosen
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim == b.ndim:
        for axis, sizes in enumerate(zip(a.shape, b.shape, strict=True)):
            size, _ = aligned(test, *sizes)
            a, b = resized(a, axis, size), resized(b, axis, size)
    return a, b


def _one_if(test: SymBool) -> Any:
    """Returns a comparison as 0 or 1, in arithmetic that a size may hold."""
    relation = expression(test)
    excess = evaluate(relation.lhs - relation.rhs, known_values())
    above, below = (torch.sym_min(torch.sym_max(each, 0), 1) for each in (excess, -excess))
    holds = {">": above, "<": below, "!=": above + below}
    fails = {"<=": ">", ">=": "<", "==": "!="}
    return holds[relation.rel_op] if relation.rel_op in holds else 1 - holds[fails[relation.rel_op]]
