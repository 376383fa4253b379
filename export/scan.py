"""`scan`, a loop over time that exports as an ONNX `Scan` and is not unrolled."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rnnx.export.tracing.control_flow.context import ACTIVE
from rnnx.export.tracing.control_flow.loops import Loop
from rnnx.export.tracing.control_flow.sequences import Column, Run, as_run

State = TypeVar("State")


def scan(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    steps: Any,
    *,
    reverse: bool = False,
) -> tuple[State, Any]:
    """Runs `state, output = step(state, steps[t])` for each `t` along the first axis.

    Returns the last state, and the outputs stacked in the order of `steps`. The state, the steps
    and the output may each be a tensor or a tuple of them. The state must keep its shape and type.
    """
    if ACTIVE.get():
        return _traced(step, state, steps, reverse)
    if torch.compiler.is_exporting():  # This is PyTorch's own exporter.
        from torch._higher_order_ops.scan import scan as traced

        # PyTorch's operator takes no tensor twice, and wants each state laid out as the one before.
        def body(state: State, given: Any) -> Any:
            return tree_map(_fresh, step(state, given))

        last, outputs = traced(
            body, tree_map(_fresh, state), tree_map(_fresh, steps), reverse=reverse
        )
        return last, outputs
    time = len(tree_leaves(steps)[0])
    results = [None] * time
    for t in reversed(range(time)) if reverse else range(time):
        state, results[t] = step(state, tree_map(lambda tensor, t=t: tensor[t], steps))
    return state, tree_map(lambda *each: torch.stack(each), *results)


def _traced(step: Callable[..., Any], state: Any, steps: Any, reverse: bool) -> tuple[Any, Any]:
    """Runs the loop with the hooks that a user's `for` statement gets."""
    order, results = -1 if reverse else 1, list[Any]()
    run = Run(tree_leaves(steps)[0].shape[0], tree_map(Column, steps))
    scopes = lambda: (step, state, results), lambda: (), lambda: ()
    for attempt in Loop(run.ends()[::order], *scopes, breaks=False):
        with attempt as given:
            state, output = step(state, given)
            results.append(output)
    run = as_run(results[::order])
    return state, tree_map_only(Column, lambda column: column.first(run.count), run.element)


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
