"""Decides each input's role: a sequence, a value per row, a state, lengths or a padding mask.

The first three follow from the axes. The runtime computes lengths and masks itself, so mistaking a
plain value for one would give wrong results. An input takes either role silently only if
the model's behaviour proves it. Otherwise the example's padding or a conventional name decides,
with a warning. If neither does, and the input looks the part, export asks the user.
"""

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rnnx.export.signature.axes import AxisFinder
from rnnx.export.signature.role_evidence import RoleEvidence
from rnnx.export.signature.stated_axes import complete_axes, parse_axes
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.base import SourceModel
from rnnx.runtime.bundle.manifest import Role, TensorSpec
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array

_log = logging.getLogger("rnnx")

_MASK_ROLES = ("real_mask", "padding_mask")  # The index is the value that marks padding.
# These name a whole input's lengths or mask. `context_len` and `entity_mask` name a part's.
_WHOLE = (
    "(inputs?|seqs?|sequences?|src|source|x|texts?|tokens?|words?|sent|sentences?|feats?|audio"
    "|targets?|tgt)"
)
_CONVENTIONAL_NAMES = {
    "lengths": rf"(({_WHOLE}|valid)_?)?(len|length)s?",
    "mask": rf"({_WHOLE}_?)?((attention|attn|valid|pad|(key_)?padding)_?)?masks?"
    r"|(is_)?(valid|pad|padding)",
}


def tensor_spec(name: str, values: Array, axes: Mapping[int, str]) -> TensorSpec:
    """Describes a tensor with these dynamic axes, in the role that the axes alone imply."""
    batch = next(index for index, axis in axes.items() if axis == "batch")
    time = next((index for index in axes if index != batch), None)
    role: Role = "step" if time is not None else "state" if batch else "row"
    shape = [axes.get(index, size) for index, size in enumerate(values.shape)]
    dtype = "float32" if values.dtype.kind == "f" else values.dtype.name
    return TensorSpec(name, role, dtype, shape, batch, time)


def find_inputs(
    source: SourceModel, ranges: ValueRanges, stated: Mapping[str, str], pad_to: int | None
) -> list[TensorSpec]:
    """Describes each input for the manifest. `stated` is the user's `axes` option."""
    axes, roles = parse_axes(source.example, {**source.known_axes, **stated})
    if any(len(own) > 1 for own in axes.values()):
        axes = complete_axes(source.example, axes, source.batch_axes or {})
    else:
        axes = AxisFinder(source, ranges, pad_to, axes).find()
    specs = {name: tensor_spec(name, values, axes[name]) for name, values in source.example.items()}
    evidence = _RoleFinder(source, ranges, specs, roles).mark_roles()
    times = list(evidence.time_sizes())
    derived = {name: spec for name, spec in specs.items() if spec.derived}
    for name, spec in derived.items():
        if spec.axis not in times or not set(spec.item_shape) <= {1}:
            raise InputError(f"{name} cannot be the {spec.role} of {spec.axis}; correct the axes")
    _check_agreement(evidence, [spec for name, spec in derived.items() if name not in roles])
    if times[:1] not in ([], ["time"]):
        raise InputError("the first sequence must have the axis time; correct the axes")
    ranges.confirm_derived(set(derived))
    for name, spec in specs.items():
        if not spec.derived and (ids := ranges.ids(name)):
            pad = ids.pads[0] if ids.pads and spec.role == "step" else ids.lowest
            specs[name] = replace(spec, vocabulary=ids.vocabulary, pad_value=pad)
    return list(specs.values())


class _RoleFinder:
    """Marks the masks and lengths in `specs`. `stated` has the roles that the user gave."""

    def __init__(
        self,
        source: SourceModel,
        ranges: ValueRanges,
        specs: dict[str, TensorSpec],
        stated: Mapping[str, str],
    ) -> None:
        self._source, self._ranges, self._specs, self._stated = source, ranges, specs, stated
        # For each undecided input, the ways in which it could be lengths or a mask.
        self._readings: dict[str, list[TensorSpec]] = {}
        self._evidence = RoleEvidence(source, ranges, specs, self._readings)

    def mark_roles(self) -> RoleEvidence:
        specs, evidence = self._specs, self._evidence
        for name, role in self._stated.items():
            if role.startswith("lengths:"):
                specs[name] = replace(specs[name], role="lengths", measures=role.partition(":")[2])
            elif role in _MASK_ROLES:
                specs[name] = replace(specs[name], role="mask", pad_value=_MASK_ROLES.index(role))
        if any(s.derived and s.axis not in evidence.time_sizes() for s in specs.values()):
            return evidence  # The caller reports this.
        self._readings.update({n: r for n, s in specs.items() if (r := self._possible_readings(s))})
        padded = "the example is padded where it says"
        # The strongest evidence comes first. The weaker kinds have a reason, which is reported.
        self._decide_by(evidence.marks_padding)
        self._decide_by(evidence.packs_rows)
        self._narrow_by(evidence.hides_later_steps)
        self._narrow_by(evidence.hides_the_examples_padding)
        self._decide_by(evidence.matches_the_examples_padding, padded)
        self._narrow_by(evidence.hides_later_steps_but_for_leaks)
        for name, readings in list(self._readings.items()):
            if name in self._stated:
                self._decide(self._stated_polarity(readings), None)
            elif reading := self._reading_by_name(readings):
                self._decide(reading, "of its name, where the model's behaviour leaves it open")
        self._decide_by(
            evidence.matches_the_examples_padding, padded
        )  # There may be more to match.
        for name, readings in self._readings.items():
            if self._looks_derived(readings):
                raise _ambiguous(readings)
            if len(readings) == 1 and readings[0].role == "mask":
                # It picks some of a row's steps, as an entity's mask does.
                self._ranges.picks[name] = not readings[0].pad_value
        return evidence

    def _narrow_by(self, test: Callable[[TensorSpec], bool]) -> None:
        """Keeps the readings of each input that pass the test, if any do."""
        for name, readings in self._readings.items():
            if len(readings) > 1:
                self._readings[name] = list(filter(test, readings)) or readings

    def _decide_by(self, test: Callable[[TensorSpec], bool], reason: str | None = None) -> None:
        """Decides each input that has one reading that passes the test and suits the example."""
        passed = {name: list(filter(test, each)) for name, each in self._readings.items()}
        for name, readings in passed.items():
            self._readings[name] = readings or self._readings[name]
            if len(readings) == 1 and (name in self._stated or self._suits_example(readings[0])):
                self._decide(readings[0], reason)

    def _suits_example(self, reading: TensorSpec) -> bool:
        """Returns False for a mask with gaps or left padding, which not every engine takes."""
        real = self._evidence.real_steps(reading)
        placeholder = not real.any()
        return placeholder or _is_right_padded(real) or self._evidence.packs_rows(reading)

    def _reading_by_name(self, readings: list[TensorSpec]) -> TensorSpec | None:
        """Breaks a tie in favour of lengths or a mask, if the input has a conventional name."""
        name, role = readings[0].name, readings[0].role
        values, sizes = self._source.example[name], self._evidence.time_sizes()
        if not re.fullmatch(_CONVENTIONAL_NAMES[role], name, re.IGNORECASE):
            return None
        if self._ranges.ids(name) and not self._looks_derived(readings):
            return None  # The model looks it up in a table.
        if role == "lengths":
            # A float may as well be the length of a trip, unless it matches the padded length.
            if len(readings) > 1 or values.dtype.kind == "f":
                readings = [each for each in readings if sizes[each.axis] == values.max()]
            return readings[0] if len(readings) == 1 else None
        if len(readings) == 1:
            return readings[0]
        marks_padding = "pad" in name.lower()
        if not values.any():
            return readings[1] if marks_padding else None
        for direction in (1, -1):  # The example may be padded on the right or on the left.
            for reading in readings:
                if _is_right_padded(self._evidence.real_steps(reading)[:, ::direction]):
                    return reading
        return readings[marks_padding]

    def _possible_readings(self, spec: TensorSpec) -> list[TensorSpec]:
        name, values = spec.name, self._source.example[spec.name]
        masks = [replace(spec, role="mask", pad_value=value) for value in (0, 1)]
        if name in self._stated:
            return masks if self._stated[name] == "mask" else []
        if spec.role == "row" and name in self._ranges.maybe_lengths:
            axes = [a for a, size in self._evidence.time_sizes().items() if size >= values.max()]
            return [replace(spec, role="lengths", measures=axis) for axis in axes]
        fits = spec.role == "step" and set(spec.item_shape) <= {1} and self._other_sequences(spec)
        return masks if fits and self._ranges.is_binary(name) else []

    def _other_sequences(self, spec: TensorSpec) -> list[TensorSpec]:
        others = (each for each in self._specs.values() if each.name != spec.name)
        return [each for each in others if each.role == "step" and each.axis == spec.axis]

    def _decide(self, reading: TensorSpec, reason: str | None) -> None:
        name = reading.name
        if name not in self._stated:
            if reading.role == "mask" and not self._other_sequences(reading):
                raise _ambiguous([reading])  # Each of two inputs hides the other, as in x * mask.
            if reason:
                _log.warning(
                    "%s is taken as the rows' %s, because %s. If it is a plain value, give "
                    "--axes %s=%s",
                    *(name, reading.role, reason, name, _plain_option(reading)),
                )
        self._specs[name] = reading
        del self._readings[name]

    def _stated_polarity(self, readings: list[TensorSpec]) -> TensorSpec:
        """Returns a stated mask's only reading, or the one that leaves no example row empty."""
        if len(readings) == 1:
            return readings[0]
        name = readings[0].name
        options = [f"--axes {name}={_role_option(each)}" for each in readings]
        fitting = [each for each in readings if self._evidence.real_steps(each).any(axis=1).all()]
        if len(fitting) != 1 or not self._source.example[name].any():
            raise InputError(
                f"neither the model nor the example shows which value of {name} marks padding; "
                f"give {options[0]} if 1 marks the real steps, or {options[1]} if 0 does"
            )
        message = "%d is taken to mark padding in %s, going by the example alone. If not, give %s"
        _log.warning(message, fitting[0].pad_value, name, options[not fitting[0].pad_value])
        return fitting[0]

    def _looks_derived(self, readings: list[TensorSpec]) -> bool:
        """Returns whether the example's values suggest a role that the model did not confirm."""
        example, reading = self._source.example, readings[0]
        values, ids = example[reading.name], self._ranges.ids(reading.name)
        if values.min() == values.max() and values.dtype.kind == "f":
            return False
        if reading.role == "mask":
            if values.min() == values.max():
                return values.dtype.kind == "b"
            return not ids and any(_is_right_padded(self._evidence.real_steps(r)) for r in readings)
        if not ids:
            return True
        # Longer rows raise the limit on a position in the row, but not on an id.
        steps = [spec for spec in self._specs.values() if spec.time_axis is not None]
        longer = {spec.name: example[spec.name].repeat(4, spec.time_axis) for spec in steps}
        too_large = np.full_like(values, ids.vocabulary)
        return self._source.accepts(example | longer | {reading.name: too_large})


def _check_agreement(evidence: RoleEvidence, derived: list[TensorSpec]) -> None:
    """Checks that an axis's lengths and masks agree, as the runtime derives all from one count."""
    for one, other in itertools.combinations(derived, 2):
        if one.axis != other.axis:
            continue
        first, second = evidence.real_steps(one), evidence.real_steps(other)
        if not (first.any() and second.any()):  # One example is a placeholder.
            continue
        if (first.sum(axis=1) != second.sum(axis=1)).any():
            raise InputError(
                f"{one.name} and {other.name} both seem to say where the rows end, and disagree in "
                "the example; make them agree, or say which is a plain value, as in "
                f"--axes {other.name}={_plain_option(other)}"
            )
        if one.role == other.role and first.all():  # Without padding, agreement shows nothing.
            raise _ambiguous([other])


def _ambiguous(readings: list[TensorSpec]) -> InputError:
    name, plain = readings[0].name, _plain_option(readings[0])
    meanings = "hold each row's length, or some other number"
    if readings[0].role == "mask":
        meanings = "mark each row's real steps (real_mask) or its padding (padding_mask), or be a "
        meanings += "value of each step"
    options = " or ".join(f"--axes {name}={each}" for each in [*map(_role_option, readings), plain])
    return InputError(
        f"{name} is ambiguous: it may {meanings}; say which with {options}, or in Python as in "
        f'axes={{"{name}": "{plain}"}}'
    )


def _plain_option(spec: TensorSpec) -> str:
    return ",".join(axis if isinstance(axis, str) else "_" for axis in spec.shape)


def _role_option(spec: TensorSpec) -> str:
    if spec.role == "mask":
        return f"{_MASK_ROLES[bool(spec.pad_value)]}:{_plain_option(spec)}"
    return "lengths" if spec.axis == "time" else f"lengths:{spec.axis}"


def _is_right_padded(real: Array) -> bool:
    """Returns whether each row of a `[batch, time]` mask has real steps, and then only padding."""
    return bool(real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all())
