"""The probes: the parity gate's batches. The random ones have shapes that the trace never saw."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.bundle.reference import EXAMPLE, SAMPLES
from rnnx.runtime.inputs.ragged import Array, step_mask

Feed = dict[str, Array]  # The graph's inputs or outputs by name, in its own axis order.
# Draws valid values for an input. The shape is its rows, or its rows and steps.
Draw = Callable[[TensorSpec, tuple[int, ...], np.random.Generator], Array]

SHORT = 32
MOST_VALUES = 1 << 24  # The largest tensor of a probe's run, which is 128 MiB in float64.
_MOST_BUILT_IN_STEPS = 1 << 18


class Budget(NamedTuple):
    """The size of the largest probes, which bounds the gate's memory and time."""

    longest: int  # The most steps in a row.
    steps: int  # The most steps in all the rows of a probe, with their padding.


@dataclass(frozen=True)
class Probe:
    """A padded batch of inputs."""

    title: str
    specs: Sequence[TensorSpec]
    values: dict[str, Array]  # The inputs other than lengths and masks, with the batch axis first.
    masks: dict[str, Array]  # For each time axis, which steps are real. It may be empty.
    short: bool = True  # A short probe must match even if the model is ill-conditioned on it.

    @property
    def name(self) -> str:
        return f"{self.title} [{self.rows} x {self.time.get('time', 1)}]"

    @property
    def rows(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def time(self) -> dict[str, int]:
        return {axis: mask.shape[1] for axis, mask in self.masks.items()}

    @property
    def lengths(self) -> dict[str, Array]:
        return {axis: mask.sum(axis=1) for axis, mask in self.masks.items()}

    @property
    def small(self) -> bool:
        """Whether the bundle may store the probe: it is quick to run, and not the user's data."""
        return self.short and self.rows <= SHORT and self.title not in (EXAMPLE, SAMPLES)

    @property
    def full(self) -> bool:
        """Whether the probe has no padding."""
        return all(mask.all() for mask in self.masks.values())

    @property
    def feed(self) -> Feed:
        return {
            spec.name: np.ascontiguousarray(
                spec.graph_order(
                    spec.derive(self.masks[spec.axis]) if spec.derived else self.values[spec.name]
                )
            )
            for spec in self.specs
        }

    def output_mask(self, output: TensorSpec) -> Array:
        """Returns which steps of a per-step output are real."""
        lengths, time = self.lengths[output.axis], self.time[output.axis]
        return step_mask(output.steps_for(lengths), output.steps_for(time))

    def filled(self, value: float | None = None, time: int | None = None) -> Self:
        """Returns a copy padded to `time` with `value`, or by default each input's own value."""
        masks = {a: step_mask(n, time or self.time[a]) for a, n in self.lengths.items()}
        values = dict(self.values)
        for spec in self.specs:
            if spec.role == "step":
                mask, fill = masks[spec.axis], spec.fill if value is None else value
                values[spec.name] = np.full(mask.shape + spec.item_shape, fill, spec.dtype)
                values[spec.name][mask] = self.values[spec.name][self.masks[spec.axis]]
        return replace(self, values=values, masks=masks)

    def as_run(self, manifest: Manifest) -> Self:
        """Returns the probe as the model gets it, which is with the bundle's fixed padding."""
        pad_to = manifest.padding.pad_to
        return self if pad_to is None else self.filled(time=pad_to).unmasked()

    def unmasked(self) -> Self:
        """Returns a copy in which the padding counts as real steps."""
        return replace(self, masks={axis: np.ones_like(m) for axis, m in self.masks.items()})

    def take(self, rows: Sequence[int] | Array, trim: bool = False) -> Self:
        """Returns a probe of these rows. `trim` cuts it to the longest of them."""
        masks = {axis: mask[rows] for axis, mask in self.masks.items()}
        values = {name: values[rows] for name, values in self.values.items()}
        if trim:
            masks = {axis: mask[:, : mask.sum(axis=1).max()] for axis, mask in masks.items()}
            for spec in self.specs:
                if spec.role == "step":
                    values[spec.name] = values[spec.name][:, : masks[spec.axis].shape[1]]
        return replace(self, values=values, masks=masks)


def draw_noise(spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if spec.vocabulary is None:
        return rng.standard_normal(shape + spec.item_shape).astype(spec.dtype)
    ids = rng.integers(spec.vocabulary, size=shape).astype(spec.dtype)
    ids.flat[0] = spec.vocabulary - 1
    return ids


def make_probe(
    title: str,
    specs: Sequence[TensorSpec],
    draw: Draw,
    rows: int,
    masks: Mapping[str, Array],
    rng: np.random.Generator | None = None,
) -> Probe:
    """Fills the padding with noise if the model takes lengths, or else with its padding value."""
    rng, values = rng or np.random.default_rng(0), {}
    has_lengths = {spec.axis for spec in specs if spec.derived}
    for spec in specs:
        if spec.role == "step":
            values[spec.name] = draw(spec, masks[spec.axis].shape, rng)
            if spec.axis not in has_lengths:
                values[spec.name][~masks[spec.axis]] = spec.fill
        elif not spec.derived:
            values[spec.name] = draw(spec, (rows,), rng)
    return Probe(title, specs, values, dict(masks))


def full_probe(
    title: str, specs: Sequence[TensorSpec], draw: Draw, rows: int, time: Mapping[str, int]
) -> Probe:
    masks = {axis: np.ones((rows, steps), bool) for axis, steps in time.items()}
    return make_probe(title, specs, draw, rows, masks)


def probes(
    manifest: Manifest, draw: Draw = draw_noise, budget: Budget | None = None, small: bool = False
) -> Iterator[Probe]:
    """Yields the random probes, or with `small` only those that a bundle may store."""
    limits, rng = manifest.limits, np.random.default_rng(0)
    longest, steps = budget or _budget_by_width(manifest)
    longest = min(longest, limits.max_length)
    # A model that shortens its input needs longer rows to show as much.
    strides = [spec.steps[2] - 1 for spec in manifest.outputs if spec.steps]
    unit = max(1, limits.min_length // 2, *strides)
    shapes = {
        "one step": ([1], 1),
        "one row": ([11], 11),
        "length 1": ([1, 1, 1, 1], 1),
        "batch = time": ([5, 5, 5, 5, 5], 5),
        "ragged, unsorted": ([4, 1, 13, 9, 2, 13, 6, 8], 13),
        "over-padded": ([3, 10], 24),
        "largest batch": (rng.integers(1, 5, limits.max_batch).tolist(), 4),
        "longest row": ([longest, longest // 2 + 1], longest),
    }
    if not manifest.axes:
        shapes = {title: shapes[title] for title in ("one row", "largest batch")}
        shapes["several rows"] = [1] * 7, 1
    for title, (lengths, time) in shapes.items():
        if small and (time > SHORT or title in ("largest batch", "longest row")):
            continue
        scale, least = (1, 1) if title == "longest row" else (unit, 2)
        width = manifest.padding.pad_to or min(max(time * scale, limits.min_length), longest)
        rows, masks = min(len(lengths), limits.max_batch, max(least, steps // width)), {}
        for index, axis in enumerate(manifest.axes):
            sizes = np.array([*lengths[:rows], time])
            # Further axes have other lengths, in the same order, so one sort serves them all.
            sizes = ((sizes + index * (sizes // 2)) * scale).clip(limits.min_length, longest)
            masks[axis] = step_mask(sizes[:-1], sizes[-1])
        probe = make_probe(title, manifest.inputs, draw, rows, masks, rng)
        yield replace(probe, short=time <= SHORT)


def _budget_by_width(manifest: Manifest) -> Budget:
    """Returns a budget for a built-in model, whose cost follows from the size of a step."""
    steps = [spec for spec in (*manifest.inputs, *manifest.outputs) if spec.role == "step"]
    width = max((math.prod(spec.item_shape) for spec in steps), default=1)
    most = min(_MOST_BUILT_IN_STEPS, max(SHORT, MOST_VALUES // (2 * width)))
    return Budget(manifest.padding.pad_to or min(manifest.limits.max_length, most), most)
