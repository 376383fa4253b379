"""Sorts out the arguments of a call: which input each one is, and which outputs it wants."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.values import as_numbers


def named_inputs(
    manifest: Manifest, first: Any, inputs: dict[str, Any], outputs: Any
) -> tuple[dict[str, Any], tuple[str, ...] | None]:
    """Returns a call's inputs by name, and the names of the outputs that it chose."""
    if first is not None:
        given = first if isinstance(first, Mapping) else {manifest.sequence.name: first}
        if inputs and (twice := [name for name in given if name in inputs]):
            raise InputError(f"the input {twice[0]} is given twice; leave one out")
        inputs = {**given, **inputs}
    for name, fixed in manifest.constants.items():
        if name not in inputs:
            continue
        inputs = inputs.copy()
        value = as_numbers(inputs.pop(name), name, kinds="biuf")
        # A float was stored as float32, which the number that the user typed is not.
        if value.size != 1 or fixed not in (value.item(), value.astype(np.float32).item()):
            raise InputError(
                f"{name} was fixed at {fixed} when the bundle was exported; "
                "leave it out, or export again with an example that has the other value"
            )
    if outputs is None:
        return inputs, None
    if "outputs" not in inputs and any(spec.name == "outputs" for spec in manifest.inputs):
        return {**inputs, "outputs": outputs}, None
    names = [spec.name for spec in manifest.outputs]
    chosen = [outputs] if isinstance(outputs, str) or not np.iterable(outputs) else [*outputs]
    unknown = [name for name in chosen if not isinstance(name, str) or name not in names]
    if unknown or not chosen:
        cause = f"there is no output {unknown[0]!r:.40}" if unknown else "outputs is empty"
        raise InputError(f"{cause}; choose from {', '.join(names)}")
    return inputs, tuple(name for name in names if name in chosen)
