"""One core's peak rate of fp32 multiply-adds, from a loop that touches no memory."""

import ctypes
import platform
import subprocess
from pathlib import Path

from rnnx.benchmarks.timing import wall_seconds
from rnnx.runtime.errors import Unavailable, first_line

# Each sum is a variable of its own: compilers leave a long array of them in memory.
_SOURCE = """
typedef float Vec __attribute__((vector_size(4 * LANES)));
#define START(i) Vec sum##i = factor + (float)i;
#define STEP(i) sum##i = sum##i * factor + term;
#define FINISH(i) term += sum##i;
float spin(long rounds, float seed) {
  Vec factor = seed - (Vec){0}, term = factor + 1;
  EACH(START)
  while (rounds--) { EACH(STEP) }
  EACH(FINISH)
  for (int i = 0; i < LANES; ++i) seed += term[i];
  return seed;
}
"""
# Lanes, chains and flags. The chains cover the latency of the FMA units, and fit the registers.
_TARGETS: dict[str, tuple[int, int, list[str]]] = {
    "avx512": (16, 24, ["-mavx512f"]),
    "avx2": (8, 12, ["-mavx2", "-mfma"]),
    "aarch64": (4, 24, []),
}
_ROUNDS, _BURSTS = 1_000_000, 12


class Peak:
    def __init__(self, target: str, folder: Path) -> None:
        """`target` is the engine's, which names its instruction set."""
        isa = next((isa for isa in _TARGETS if isa in target or isa == platform.machine()), None)
        if isa is None:
            raise Unavailable(f"the instruction set '{target}' has no FMA")
        lanes, chains, flags = _TARGETS[isa]
        library = folder / f"peak-{isa}.so"
        each = " ".join(f"DO({chain})" for chain in range(chains))
        command = ["cc", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *flags]
        command += [f"-DLANES={lanes}", f"-DEACH(DO)={each}", "-o", str(library), "-xc", "-"]
        try:
            subprocess.run(command, input=_SOURCE, text=True, capture_output=True, check=True)
            self._spin = ctypes.CDLL(str(library)).spin
        except (OSError, subprocess.CalledProcessError) as error:
            cause = first_line(Exception(getattr(error, "stderr", None) or error))
            raise Unavailable(f"`cc` did not work ({cause}); install a C compiler") from error
        self._spin.argtypes = ctypes.c_long, ctypes.c_float
        self._work = _ROUNDS * lanes * chains

    def measure(self) -> float:
        """The best of a few bursts, so that a disturbance cannot flatter our share."""
        bursts = [wall_seconds(lambda: self._spin(_ROUNDS, 0.5)) for _ in range(_BURSTS)]
        return self._work / min(bursts)
