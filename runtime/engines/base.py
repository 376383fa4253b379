"""The interface that every engine implements, and the options with which one is opened."""

import abc
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rnnx.runtime.bundle.manifest import Steps
from rnnx.runtime.cores import usable_cores
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs

Run = Callable[[Batch], Outputs]

_MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    threads: int
    device: int | None = None
    plan: Path | None = None
    profiles: Iterable[tuple[int, int]] | None = None

    @classmethod
    def checked(
        cls,
        threads: int | None = None,
        device: int | str | None = None,
        plan: str | os.PathLike[str] | None = None,
        profiles: Iterable[tuple[int, int]] | None = None,
    ) -> Self:
        if plan is not None and profiles is not None:
            raise InputError("a plan has its profiles already; give them to `rnnx build`")
        if not isinstance(plan, str | os.PathLike | None):
            raise InputError(f"plan must be a file or folder, not {type(plan).__name__}")
        if isinstance(profiles, Iterator):  # A pickled model reads them again.
            profiles = list(profiles)
        index = None if device is None else _device_index(device)
        return cls(_thread_count(threads), index, None if plan is None else Path(plan), profiles)

    @property
    def specific(self) -> set[str]:
        """The names of the options that are set and that only some engines accept."""
        return {name for name in ("device", "plan", "profiles") if getattr(self, name) is not None}


class Engine(abc.ABC):
    target: str  # A short description of the hardware or library that it runs on.

    @abc.abstractmethod
    def run(self, batch: Batch) -> Outputs:
        """Returns a batch's outputs in the manifest's order. The batch may be empty.

        It may leave out the outputs that the batch does not want. Several threads may call this
        at once.
        """

    def paths(self) -> Sequence[Run]:
        """Returns a function for each code path, so that the reference check covers them all."""
        return [self.run]

    def close(self) -> None:  # noqa: B027
        """Frees resources, such as GPU memory, that must not wait for garbage collection."""


class ArrayEngine(Engine):
    """An engine that can also take the graph's own padded arrays, from host memory."""

    @abc.abstractmethod
    def run_arrays(
        self, inputs: Mapping[str, Array], rows: int, steps: Steps, wanted: tuple[str, ...] | None
    ) -> dict[str, Array]:
        """Runs valid arrays of at most `max_batch` rows, padding and all, and copies nothing."""


def _device_index(device: int | str) -> int:
    match = re.fullmatch(r"(?:cuda:)?([0-9]{1,4})|cuda", str(device))
    if match is None:
        raise InputError(f"device must be a GPU's number, as in 0 or cuda:0, not {device!r}")
    return int(match[1] or 0)


def _thread_count(threads: int | None) -> int:
    if threads is None:
        return usable_cores()
    if not hasattr(threads, "__index__") or not 1 <= threads <= _MAX_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {_MAX_THREADS}, not {threads!r}"
        )
    return operator.index(threads)
