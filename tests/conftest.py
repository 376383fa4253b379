import ast
import contextlib
import functools
import gc
import os
import platform
import signal
import subprocess
import tempfile
import typing
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._export.utils
from hypothesis import settings

import rnnx
from rnnx.benchmarks import tuning
from rnnx.export import export_model
from rnnx.models import load_model
from rnnx.runtime.engines import ENGINES, GPU_ENGINES, probe
from rnnx.runtime.engines.base import Options
from rnnx.runtime.engines.gpu import profiles
from rnnx.runtime.errors import Unavailable

from support import c_api, cuda_emulator, gpu_double, store, zoo
from support.shared_data import ROOT
from support.tiers import slow_except
from support.user_models import KINDS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=15)
settings.load_profile("seeded")

ISA_FLAGS = {
    "avx512-vnni": "avx512_vnni",
    "avx512": "avx512bw",
    "avx2-vnni": "avx_vnni",
    "avx2": "avx2",
    "portable": "",
}
# Each plan takes a second to build. The tests of `trt` itself have the whole set, and the others
# have one fixed-time plan beside the dynamic one.
ONE_FIXED_LENGTH = (32,)
DOUBLES = [*(f"trt/double-{flavour}" for flavour in gpu_double.FLAVOURS), "ort-cuda/double"]
TARGETS = [
    *(f"cpu/{isa}" for isa in ISA_FLAGS),
    *(name for name in ENGINES if name != "cpu"),
    *slow_except(DOUBLES, "trt/double-tensorrt", "ort-cuda/double"),
    "cuda/emulated",
    # These use the C interface alone. `cuda` runs on the emulator, and `ort` needs its own library.
    *slow_except(["cpu/c-api", "ort/c-api", "cuda/c-api"], "cpu/c-api"),
]

# A test runs on a real GPU if one of these fixtures gives it a GPU engine.
GPU_FIXTURES = {"load", "real_gpu"}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests of real GPU engines")


def pytest_configure(config):
    torch.set_num_threads(1)  # Its idle threads would spin on the other worker's core.
    if not config.getoption("gpu"):  # With the GPUs hidden, the tests run alike on every machine.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif config.option.markexpr == "not slow":  # A real GPU gets the tests of both tiers.
        config.option.markexpr = ""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    if store.VARIABLE not in os.environ:  # The workers inherit it.
        folder = tempfile.TemporaryDirectory(prefix="rnnx-test-store-")
        config.add_cleanup(folder.cleanup)
        os.environ[store.VARIABLE] = folder.name
    speed_up_pytorchs_exporter()


def speed_up_pytorchs_exporter():
    """Removes work that PyTorch repeats, with the same result, for every export in a process."""
    utils = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    # An annotation there is evaluated thousands of times, and only typing's Callable caches it.
    torch._ops.Callable = typing.Callable
    # Tracing makes millions of short-lived objects, which the collector would scan again and again.
    gc.set_threshold(50_000)


def pytest_ignore_collect(collection_path, config):
    """With --gpu, leaves out modules that have no GPU test, whose imports may be missing there."""
    if not (config.getoption("gpu") and collection_path.match("test_*.py")):
        return None
    nodes = ast.walk(ast.parse(collection_path.read_bytes()))
    takes_a_gpu = any(isinstance(node, ast.arg) and node.arg in GPU_FIXTURES for node in nodes)
    return None if takes_a_gpu else True


def pytest_collection_finish():
    gc.freeze()  # The collector need never scan the imported modules and the collected tests.


def pytest_collection_modifyitems(config, items):
    def gpu_engines(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return [parameters[name] for name in GPU_FIXTURES if parameters.get(name) in GPU_ENGINES]

    def is_chosen(item):
        """With --gpu, only the tests of the GPU engines that work here run. Otherwise none does."""
        engines = gpu_engines(item)
        return any(map(is_available, engines)) if config.getoption("gpu") else not engines

    def is_beyond_the_c_api(item):
        return "/c-api" in item.name and "conformance" not in item.path.name

    items[:] = [item for item in items if not is_beyond_the_c_api(item)]
    items[:] = [item for item in items if is_chosen(item)]
    # An idle worker takes tests from the end of the other's queue. Ray's go first, so that one
    # worker runs them all and starts Ray once.
    items.sort(key=lambda item: "ray" not in item.fixturenames)


@functools.cache
def is_available(engine):
    try:
        probe(engine, Options.checked())
    except Unavailable:
        return False
    return True


@pytest.fixture(scope="session", params=GPU_ENGINES)
def real_gpu(request):
    """Gives the name of each GPU engine that works on this machine's own hardware."""
    return request.param


@pytest.fixture
def flavour():
    """Names the TensorRT package that `machine` imitates. A test may parametrize it."""
    return "tensorrt"


@pytest.fixture
def fixed_lengths():
    """Gives the lengths that get a plan of their own on `machine`. None means all of them."""
    return ONE_FIXED_LENGTH


@pytest.fixture
def machine(flavour, fixed_lengths, monkeypatch):
    """Installs the GPU double with two devices, and fails a test that breaks one of its rules."""
    monkeypatch.setattr(profiles, "_FIXED_LENGTHS", fixed_lengths or profiles._FIXED_LENGTHS)
    gpus = [("Test double", (8, 9)), ("Second test double", (8, 6))]
    with gpu_double.installed(gpu_double.Machine(gpus), flavour) as double:
        yield double
    assert not double.violations
    assert not double.contexts


@pytest.fixture(scope="session")
def emulator():
    """Builds the CUDA emulator, and gives the folder of its libraries."""
    return store.made_once("emulator", cuda_emulator.build)


@pytest.fixture(scope="session")
def prefix():
    """Installs rnnx with CMake alone, with the engine `ort`, and gives the install prefix."""
    return Path(subprocess.check_output(["bash", ROOT / ".ci/prefix"], text=True).strip())


@pytest.fixture
def brief_tuning(monkeypatch):
    """Makes a benchmark try fewer settings for each peer. `make demo` runs the whole search."""
    monkeypatch.setattr(tuning, "_SIZES", (64,))
    monkeypatch.setattr(tuning, "_SHORTEST_SHARES", (0.8, 0.65))
    monkeypatch.setattr(tuning, "_FINALISTS", 2)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Gives the test an empty cache folder for rnnx's plans and kernels."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/rnnx"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, pytestconfig):
    # Time on a GPU is short, so the processes of its check compile each kernel and plan once.
    shared = pytestconfig.getoption("gpu")
    folder = store.path_for("GPU cache") if shared else tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield


@pytest.fixture(scope="session")
def exported():
    """Gives a function that exports a module once for each key. Tests must not edit its bundle."""

    def export(key, module, **options):
        def make(folder):
            export_model(module, folder / "m.rnnx", **options)

        return store.made_once(("bundle", key), make) / "m.rnnx"

    return export


@pytest.fixture(scope="session")
def bundle(exported):
    """Gives a function from a name to a bundle: a zoo model's, or `default-` and a built-in's."""

    @functools.cache
    def get(name, precision="fp32"):
        key = f"{name} {precision}"
        if name.startswith("default-"):
            return exported(key, load_model(name.removeprefix("default-")), precision=precision)
        return exported(key, zoo.module(name), precision=precision, max_batch=16, max_length=300)

    return get


@pytest.fixture(scope="session")
def users_bundle(exported):
    """Gives a function from a name in `KINDS` to that model's bundle, made from one example."""

    def get(name, kinds=KINDS):
        kind = kinds[name]
        example = kind.arguments(3, 7)
        return exported(name, kind.module(), example=example, max_batch=16, max_length=300)

    return get


@pytest.fixture(scope="session", params=TARGETS)
def load(request):
    """Gives `rnnx.load` for each engine, each instruction set of `cpu`, and each GPU double."""
    engine, _, variant = request.param.partition("/")
    flag = ISA_FLAGS.get(variant)
    if flag and not (platform.machine() == "x86_64" and flag in Path("/proc/cpuinfo").read_text()):
        pytest.skip(f"this processor lacks {variant}")
    double, package = gpu_double.Machine(), variant.partition("-")[2] or "tensorrt"
    environment = {"RNNX_CPU_ISA": variant} if variant else {}
    if request.param in ("cuda/emulated", "cuda/c-api"):
        environment = cuda_emulator.environment(request.getfixturevalue("emulator"))

    opener = rnnx.load
    if variant == "c-api":
        built = request.getfixturevalue("prefix") if engine == "ort" else None
        opener = functools.partial(c_api.CModel, library=c_api.library(built))

    def open_on_engine(path, threads=1):
        with contextlib.ExitStack() as stack:
            if request.param in DOUBLES:
                stack.enter_context(gpu_double.installed(double, package))
                stack.enter_context(mock.patch.object(profiles, "_FIXED_LENGTHS", ONE_FIXED_LENGTH))
            else:
                stack.enter_context(mock.patch.dict(os.environ, environment))
            model = opener(path, engine, threads=threads)
        assert model.engine == engine
        assert variant == "c-api" or variant.partition("-")[0] in repr(model)
        return model

    open_on_engine.engine = engine
    yield open_on_engine
    assert not double.violations
