import subprocess
import sys

import pytest

import rnnx
import rnnx.benchmarks
import rnnx.export
import rnnx.models
from rnnx.runtime import native


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("package", "names"),
    [
        (
            rnnx,
            "Batcher BundleError DeadlineError EngineError Error InputError Model "
            "OverloadError Ragged Stream load",
        ),
        (rnnx.export, "ParityError export_model scan"),
        (rnnx.models, "AttBiLSTM Attention BiGRU Rnn load_model"),
        (rnnx.benchmarks, "benchmark"),
    ],
)
def test_the_public_names_are_these(package, names):
    assert package.__all__ == names.split()
    assert all(getattr(package, name) for name in package.__all__)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("rnnx.ray", "deployment map_bundle"),
        # `rnnx triton` writes an import of this name into users' model repositories.
        ("rnnx.runtime.serving.triton", "TritonPythonModel"),
    ],
)
def test_the_names_that_ray_and_triton_users_import_are_these(module, names):
    """Placeholders replace the hosts' packages, since only Triton's own process has its module.

    tests/runtime/serving runs the same names on a real Ray and a real Triton.
    """
    hosts = (
        "ray ray.data pyarrow starlette.requests starlette.responses triton_python_backend_utils"
    )
    done = python(
        "import sys, unittest.mock\n"
        f"sys.modules.update(dict.fromkeys({hosts.split()}, unittest.mock.Mock()))\n"
        f"import {module} as module\n"
        "print(*(getattr(module, name).__name__ for name in module.__all__))"
    )
    assert done.stdout.split() == names.split()


def test_the_library_exports_only_the_c_interface():
    listing = subprocess.check_output(["nm", "-D", "--defined-only", native.library()._name])
    assert sorted(line.split()[-1] for line in listing.decode().splitlines()) == [
        "RegisterCustomOps",
        "rnnx_bundle_file",
        "rnnx_bundle_free",
        "rnnx_bundle_open",
        "rnnx_last_error",
        "rnnx_model_create",
        "rnnx_model_create_from_bundle",
        "rnnx_model_free",
        "rnnx_model_get_info",
        "rnnx_model_open",
        "rnnx_session_create",
        "rnnx_session_enqueue",
        "rnnx_session_free",
        "rnnx_session_output_sizes",
        "rnnx_session_push",
        "rnnx_session_push_sizes",
        "rnnx_session_run",
        "rnnx_session_wait",
        "rnnx_stream_create",
        "rnnx_stream_free",
        "rnnx_stream_reset",
        "rnnx_stream_restore",
        "rnnx_stream_save",
        "rnnx_version",
    ]


def test_the_runtime_never_imports_pytorch(bundle):
    done = python(
        "import sys, rnnx\n"
        "for engine in 'cpu', 'ort':\n"
        f"    rnnx.load({str(bundle('default-attbilstm'))!r}, engine).predict(['a b'])\n"
        "print(sorted({'torch', 'onnx'} & set(sys.modules)))"
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_help_imports_nothing_heavy():
    done = python(
        "import sys, rnnx.cli\n"
        "rnnx.cli.main(['--help'], standalone_mode=False)\n"
        "print(sorted({'numpy', 'torch', 'onnxruntime', 'tokenizers'} & set(sys.modules)))"
    )
    assert done.stdout.endswith("\n[]\n")
