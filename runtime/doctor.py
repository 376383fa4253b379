"""What this machine has for each engine: `rnnx doctor`."""

import importlib.metadata
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rnnx.runtime.engines import ENGINES, GPU_ENGINES, probe
from rnnx.runtime.engines.base import Options
from rnnx.runtime.engines.gpu.driver import driver_cuda
from rnnx.runtime.engines.ort import clash
from rnnx.runtime.errors import EngineError

_PACKAGES = (
    *("torch", "onnxruntime", "onnxruntime-gpu", "cuda-bindings"),
    *("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "nvidia-cublas", "nvidia-cublas-cu12"),
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "tensorrt", "tensorrt-cu12", "tensorrt-cu13"),
    *("tensorrt-rtx", "tensorrt-rtx-cu12", "tensorrt-rtx-cu13"),
)
# These packages' own major version is CUDA's.
_VERSIONED_AS_CUDA = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cublas")
# The builds of each of these for CUDA 12 and 13 install files of the same names.
_OVERWRITING = ("nvidia-cudnn-cu{}", "tensorrt-cu{}-libs", "tensorrt-rtx-cu{}-libs")
_BOTH = (
    "rnnx and rnnx-runtime overwrite each other "
    "(run `pip uninstall -y rnnx rnnx-runtime`, then install one)"
)


@dataclass(frozen=True)
class Diagnosis:
    packages: dict[str, str]  # What `describe_machine` gives.
    engines: list[tuple[str, bool, str]]  # Each name, whether it works, and on what or why not.
    warnings: list[str]  # Mixed versions of CUDA, which leave the CPU engines working.
    faults: list[str]  # Signs of a broken installation.


def distributions(names: Iterable[str] = ("rnnx", "rnnx-runtime")) -> dict[str, str]:
    """Returns the version of each named package that is installed."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    return {name: package.version for name, package in found.items() if package is not None}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def describe_machine() -> dict[str, str]:
    """Returns what a bug report needs: the system, and each relevant package's version."""
    machine = {"python": f"{platform.python_version()} on {platform.machine()}"}
    machine |= {"system": platform.platform(), "processor": processor()}
    if cuda := driver_cuda():
        info = Path("/proc/driver/nvidia/version")
        release = re.search(r"\d{3}\.[\d.]+", info.read_text()) if info.exists() else None
        machine["NVIDIA driver"] = f"{release[0] if release else 'present'}, for CUDA {cuda}"
    return machine | distributions() | distributions(["numpy", "onnx", *_PACKAGES])


def diagnose(device: int | str | None = None) -> Diagnosis:
    options = Options.checked(device=device)
    engines = []
    for name in ENGINES:
        try:
            engines.append((name, True, probe(name, options)))
        except EngineError as error:
            engines.append((name, False, str(error)))
    faults = [_BOTH] if len(distributions()) > 1 else []
    faults += clash() + _overwritten_libraries()
    faults += [f"{name}: {why}" for name, ok, why in engines if not ok and name not in GPU_ENGINES]
    return Diagnosis(describe_machine(), engines, _cuda_mismatches(), faults)


def _overwritten_libraries() -> list[str]:
    """Names each library that is installed for both CUDA 12 and 13, which `pip check` accepts."""
    pairs = [(name.format(12), name.format(13)) for name in _OVERWRITING]
    return [
        f"{old} and {new} overwrite each other (run `pip uninstall -y {old} {new}`, then "
        "reinstall the packages for one version of CUDA, or use a fresh environment)"
        for old, new in pairs
        if len(distributions([old, new])) == 2
    ]


def _cuda_mismatches() -> list[str]:
    """Names the packages that are built for a later CUDA than the driver, or another than torch."""
    built_for = {name: cuda for name in distributions(_PACKAGES) if (cuda := _cuda_of(name))}
    driver, torch = driver_cuda(), built_for.get("torch")
    warnings = []
    if driver and (too_new := [name for name, cuda in built_for.items() if cuda > driver]):
        warnings.append(
            f"the NVIDIA driver is for CUDA {driver}, too old for {', '.join(too_new)} to use the "
            "GPU (update it to 580 or later, or use builds for CUDA 12, as in the -cu12 extras)"
        )
    if torch and (others := [name for name, cuda in built_for.items() if cuda != torch]):
        warnings.append(
            f"torch is built for CUDA {torch}, unlike {', '.join(others)}, and one process may "
            f"fail to use both on the GPU (use builds for CUDA {torch}, or install rnnx-runtime "
            "in an environment without torch)"
        )
    return warnings


def _cuda_of(name: str) -> int | None:
    """Returns the major version of CUDA that a package is built for, from its metadata alone."""
    package = importlib.metadata.distribution(name)
    if name in _VERSIONED_AS_CUDA:
        return int(package.version.partition(".")[0])
    # As in tensorrt-cu12, in torch 2.11.0+cu128, or in a requirement for nvidia-cudnn-cu13.
    cudnn = [each for each in package.requires or [] if each.startswith("nvidia-cudnn")]
    found = re.search(r"[-+]cu(1\d)", " ".join([name, package.version, *cudnn]))
    return int(found[1]) if found else None
