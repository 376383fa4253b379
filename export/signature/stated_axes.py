"""Parses the axes that the user states, and infers the other inputs' axes from them."""

import re
from collections.abc import Mapping

from rnnx.export.parity.probes import Feed
from rnnx.runtime.errors import InputError

Axes = dict[str, dict[int, str]]  # For each input, its dynamic axes' names by position.

_MASKS = ("mask", "real_mask", "padding_mask")


def parse_axes(example: Feed, stated: Mapping[str, str]) -> tuple[Axes, dict[str, str]]:
    """Parses the `axes` option into axes, and roles: one of `_MASKS`, `lengths:AXIS` or ''."""
    axes: Axes = {}
    roles = {}
    for name, text in stated.items():
        if name not in example:
            raise InputError(f"axes names {name}, and the inputs are {', '.join(example)}")
        words = "".join(str(text).lower().split())
        role, _, words = words.rpartition(":")
        if words in ("lengths", *_MASKS):
            role, words = words, "time" if words == "lengths" else "batch,time"
        if role == "lengths":
            role, words = f"lengths:{words}", "batch"
        names = words.split(",")
        times = [word for word in names if re.fullmatch("time[2-9]?", word)]
        if (
            not (role in _MASKS or re.fullmatch("|lengths:time[2-9]?", role))
            or names.count("batch") != 1
            or not len(names) - names.count("_") - 1 == len(times) <= 1
            or len(names) > example[name].ndim
            or (role in _MASKS and not times)
        ):
            raise InputError(
                f"the axes {text!r} do not fit {name}, of shape {list(example[name].shape)}; name "
                "its axes in order, with batch once, time at most once and _ for any other, or "
                "write lengths, or mask:batch,time"
            )
        axes[name] = {index: word for index, word in enumerate(names) if word != "_"}
        roles[name] = role
    return axes, roles


def with_batch_axis(stated: Mapping[str, str]) -> dict[str, str] | None:
    """Returns the `axes` option with a first axis added, if it describes a single sequence."""
    texts = {name: "".join(str(text).lower().split()) for name, text in stated.items()}
    shapes = {n: t for n, t in texts.items() if re.fullmatch(r"(\w*mask:)?(_,)*time[2-9]?(,_)*", t)}
    if not shapes or any("batch" in text for text in texts.values()):
        return None
    return texts | {name: re.sub(r"^(\w*mask:)?", r"\1batch,", t) for name, t in shapes.items()}


def complete_axes(example: Feed, stated: Axes, batch: Mapping[str, int]) -> Axes:
    """Gives the remaining inputs each stated axis wherever they have an axis of its size.

    `batch` has the batch axes that the model or its example function declares.
    """
    sizes: dict[str, int] = {}
    for name, own in stated.items():
        for index, axis in own.items():
            if sizes.setdefault(axis, size := example[name].shape[index]) != size:
                raise InputError(
                    f"the {axis} axis of {name} has size {size}, and that of another input "
                    f"{sizes[axis]}; correct the axes, or call a second time axis time2"
                )
    axes = dict(stated)
    for name in example.keys() - stated.keys():
        found = [(i, a) for i, n in enumerate(example[name].shape) for a in sizes if sizes[a] == n]
        if name in batch:
            found = [
                (batch[name], "batch"),
                *((i, a) for i, a in found if i != batch[name] and a != "batch"),
            ]
        found = found[:1] if example[name].ndim == 1 else found
        axes[name] = dict(found)
        names = sorted(axis for _, axis in found)
        if len(axes[name]) < len(found) or names.count("batch") != 1 or len(names) > 2:
            raise ask_for_axes(name, f"the axes of {name} are unclear too")
    return {name: axes[name] for name in example}


def ask_for_axes(name: str, problem: str) -> InputError:
    options = f'--axes {name}=batch,time or axes={{"{name}": "batch,time"}}'
    return InputError(f"{problem}; state them, as in {options}")
