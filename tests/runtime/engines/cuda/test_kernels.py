"""The kernels through the real NVRTC, for each generation of GPU. They are compiled, not run."""

import re
import subprocess

import numpy as np
import pytest

from rnnx.runtime import native
from rnnx.runtime.engines.fused import create_model, model_target

from support.cuda_emulator import REAL_CHIPS, TOOLKIT
from support.packages import installed

LAYERS = [("lstm", 100), ("gru", 100), ("lstm", 256), ("gru", 256), ("lstm", 700)]


@pytest.fixture
def compiled(emulator, cache, tmp_path, monkeypatch):
    """Loads a layer with the real NVRTC, on the emulated driver. Gives the logs so far."""
    for name in ("libcuda.so.1", "libcublas.so.13"):
        (tmp_path / name).symlink_to(emulator / name)
    (tmp_path / "libnvrtc.so.13").symlink_to(TOOLKIT / "lib/libnvrtc.so.13")
    monkeypatch.setenv("RNNX_CUDA_LIBRARIES", str(tmp_path))

    def compile_layer(device, cell, hidden, precision):
        layer = {"cell": cell, "hidden": hidden, "directions": 1, "merge": "concat"}
        network = {"input": "x", "output": "y", "input_size": 1, "layers": [layer], "head": "final"}
        gates = hidden * {"lstm": 4, "gru": 3}[cell]
        sizes = {
            "input.weight": 1,
            "recurrent.weight": hidden,
            "input.bias": 1,
            "recurrent.bias": 1,
        }
        weights = {f"layers.0.forward.{k}": np.zeros(gates * n, "f") for k, n in sizes.items()}
        options = native.Options(engine=b"cuda", device=device)
        weights["embedding"] = np.zeros(1, "f")
        target = model_target(
            create_model(network | {"vocabulary": 1}, precision, weights, options)
        )
        return target, [path.read_text() for path in cache.glob("*.log")]

    return compile_layer


@pytest.mark.parametrize(
    "chip", [pytest.param(c, marks=[] if c == 90 else pytest.mark.slow) for c in REAL_CHIPS]
)
def test_every_kernel_compiles_with_no_warning_and_no_spill(chip, compiled):
    for precision in ("fp32", "fp16"):
        for cell, hidden in LAYERS:
            target, logs = compiled(REAL_CHIPS[chip], cell, hidden, precision)
            if hidden == 100 or (hidden == 256 and chip >= 90):
                assert target.startswith("persistent"), (cell, hidden, precision)
    kernels = set()
    for log in logs:
        assert re.match(rf"NVRTC 13\.0 .*=sm_{chip} ", log)
        found = re.findall(
            r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill", log
        )
        assert found
        assert "warning" not in log
        assert {(stack, spill) for _, stack, spill in found} == {("0", "0")}, log
        kernels |= {name for name, *_ in found}
    assert kernels == {"embed", "head", "pack", "recur_rows", "recur_tiles", "step"}


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "precision"), [(300, "fp32"), (256, "fp16")])
def test_a_clusters_step_fences_no_memory_and_clears_no_cache(hidden, precision, compiled, cache):
    assert "in clusters" in compiled(REAL_CHIPS[90], "lstm", hidden, precision)[0]
    (log,) = [path for path in cache.glob("*.log") if "persistent.cu" in path.read_text()]
    cubin = log.with_suffix(".cubin")
    cubin.write_bytes(log.with_suffix(".cuda").read_bytes().partition(b"\n")[2])
    nvdisasm = installed("nvidia-cuda-nvdisasm==13.4.92") / "nvidia/cu13/bin/nvdisasm"
    listing = subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)
    kernels = re.findall(r"^\.text\.recur_\w+:(.*?)(?=^//-|\Z)", listing, re.M | re.S)
    assert len(kernels) == (2 if precision == "fp32" else 1)
    for kernel in kernels:
        # The loop over tiles, and so every step, lies between the cluster's first and last barrier.
        _, steps, _ = re.split(r"UCGABAR_WAIT.*\n.*CCTL.IVALL", kernel)
        assert all(name in steps for name in ("STAS", "SYNCS.PHASECHK", "MUFU"))
        assert not re.search("MEMBAR|CCTL", steps)
