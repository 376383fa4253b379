"""The registry of engines. Each has an entry in `ENGINES`, and a module with two functions.

`probe(options)` briefly describes what the engine would run on, or raises `Unavailable`.
`open_engine(bundle, options)` returns an `Engine`.
"""

import contextlib
import importlib
from collections.abc import Set
from typing import NamedTuple

from rnnx.runtime.bundle.manifest import PRECISIONS, Manifest
from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.engines.base import Engine, Options
from rnnx.runtime.errors import EngineError, InputError, Unavailable


class Entry(NamedTuple):
    module: str
    takes: Set[str] = frozenset()  # The engine-specific options that it accepts.
    by_name_only: str = ""  # If set, the reason why `auto` never chooses it.
    precisions: Set[str] = frozenset({"fp32", "fp16"})
    fused: bool = False  # It runs the manifest's `network`, and not the graph.
    kernels: bool = False  # It runs the kernel graph, and so any precision of a bundle with one.

    def runs(self, manifest: Manifest) -> bool:
        """Returns whether the engine has the bundle's precision."""
        return manifest.precision in self.precisions or bool(self.kernels and manifest.kernels)


# `auto` tries them in this order, best first.
ENGINES = {
    "trt": Entry("rnnx.runtime.engines.trt", {"device", "plan", "profiles"}),
    "cuda": Entry(
        "rnnx.runtime.engines.cuda", {"device"}, "it has not yet run on a real GPU", fused=True
    ),
    "ort-cuda": Entry("rnnx.runtime.engines.ort_cuda", {"device"}),
    "cpu": Entry("rnnx.runtime.engines.cpu", precisions=frozenset(PRECISIONS), fused=True),
    "ort": Entry("rnnx.runtime.engines.ort", kernels=True),
}
GPU_ENGINES = [name for name, entry in ENGINES.items() if "device" in entry.takes]


def probe(name: str, options: Options) -> str:
    found: str = importlib.import_module(ENGINES[name].module).probe(options)
    return found


def open_engine(name: str, bundle: Bundle, options: Options) -> Engine:
    engine: Engine = importlib.import_module(ENGINES[name].module).open_engine(bundle, options)
    return engine


def candidates(options: Options) -> list[str]:
    """Returns the engines that accept these options. Naming a GPU thus rules out the CPU."""
    return [name for name, entry in ENGINES.items() if options.specific <= entry.takes]


def check_choice(name: str, options: Options) -> None:
    if name not in ENGINES:
        raise InputError(f"there is no engine {name!r}; choose one of auto, {', '.join(ENGINES)}")
    if extra := sorted(options.specific - ENGINES[name].takes):
        raise InputError(
            f"engine {name} takes no {extra[0]}; leave it out, "
            f"or choose {' or '.join(candidates(options))}"
        )


def why_unsupported(name: str, manifest: Manifest) -> str | None:
    """Returns why a fused engine cannot run this model, or None.

    A TensorRT failure that export recorded is ignored, since another version may succeed.
    """
    if ENGINES[name].fused and manifest.network is None:
        return manifest.obstacles.get("fused", "the bundle has no description for it")
    return None


def check_bundle(name: str, manifest: Manifest) -> None:
    if why := why_unsupported(name, manifest):
        able = ", ".join(other for other in ENGINES if not why_unsupported(other, manifest))
        raise Unavailable(f"engine {name} cannot run this model: {why}; use auto, {able}")
    if not ENGINES[name].runs(manifest):
        able = " or ".join(
            other
            for other, entry in ENGINES.items()
            if entry.runs(manifest) and not why_unsupported(other, manifest)
        )
        raise Unavailable(
            f"engine {name} cannot run {manifest.precision}; use {able}, or export in fp32"
        )


def check_available(name: str, options: Options) -> None:
    """Raises if an engine that was chosen by name cannot run on this machine."""
    if name not in ("auto", "all"):
        check_choice(name, options)
        try:
            probe(name, options)
        except Unavailable as error:
            raise unavailable(name, error) from error


def unavailable(name: str, cause: object) -> Unavailable:
    """Builds the error for an unavailable engine that was chosen by name."""
    return Unavailable(f"engine {name} is unavailable: {cause}\n{what_works(but=name)}")


def what_works(but: str = "") -> str:
    working = []
    for name in ENGINES:
        with contextlib.suppress(EngineError):
            if name != but and probe(name, Options.checked()):
                working.append(name)
    return f"engines that work here: {', '.join(working) or 'none'}; see `rnnx doctor`"
