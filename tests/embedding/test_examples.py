"""examples/, built outside the source tree against the installed package."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from rnnx.models import load_model

from support import stream_models
from support.reference import run_row
from support.shared_data import ROOT

pytestmark = pytest.mark.slow
STRICT = "-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror"
TEXTS = (ROOT / "examples/sentences.txt").read_text()


def run(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def folder(prefix, tmp_path_factory):
    """The examples and their programs, beside a prefix that has been moved."""
    folder = shutil.copytree(ROOT / "examples", tmp_path_factory.mktemp("user") / "app")
    moved = shutil.copytree(prefix, folder / "prefix", symlinks=True)
    flags = [f"-DCMAKE_{language}_FLAGS={STRICT}" for language in ("C", "CXX")]
    # Otherwise CMake treats rnnx's headers as system headers, and hides their warnings.
    flags += ["-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON", f"-DCMAKE_PREFIX_PATH={moved}"]
    run("cmake", "-S", folder, "-B", folder / "out", *flags)
    run("cmake", "--build", folder / "out")
    return folder


@pytest.fixture(scope="module")
def case(bundle, folder):
    """The bundle, the sentences' ids, and their labels and best scores by the equations."""
    path, module = bundle("default-attbilstm"), load_model("attbilstm")
    ids = run(sys.executable, folder / "token_ids.py", path, input=TEXTS).stdout
    scores = [run_row(module, list(map(int, row.split())))["scores"] for row in ids.splitlines()]
    labels = [module.labels[row.argmax()] for row in scores]
    assert len(labels) == len(TEXTS.splitlines())
    assert len(set(labels)) > 3
    return path, ids, labels, [row.max() for row in scores]


def test_the_c_program_labels_a_row(folder, case):
    path, ids, labels, scores = case
    for row, label, score in zip(ids.splitlines(), labels, scores, strict=True):
        done = run(folder / "out/classify", path, *row.split())
        got, number = done.stdout.split("\t")
        assert (got, float(number), done.stderr) == (label, pytest.approx(score, abs=1e-4), "")
    assert "token id -1 is outside" in run(folder / "out/classify", path, -1, code=1).stderr
    assert "no such folder" in run(folder / "out/classify", "absent", 1, code=1).stderr


@pytest.mark.parametrize("engine", ["cpu", "ort"])
def test_the_threaded_program_labels_every_line(engine, folder, case):
    path, ids, labels, _ = case
    done = run(folder / "out/threads", path, engine, input=ids * 25)
    assert (done.stdout.splitlines(), done.stderr) == (labels * 25, "")


def test_a_gpu_engine_is_never_replaced_by_a_cpu_one(folder, case):
    assert "NVIDIA driver" in run(folder / "out/threads", case[0], "cuda", code=1).stderr


def test_the_python_program_labels_texts(folder, case):
    path, _, labels, _ = case
    done = run(sys.executable, folder / "classify.py", path, *TEXTS.splitlines())
    assert done.stdout.splitlines() == labels


def test_pkg_config_finds_the_library_and_programs_need_its_soname(folder, case):
    path, ids, labels, _ = case
    (libraries,) = (folder / "prefix").glob("lib*")
    env = os.environ | {"PKG_CONFIG_PATH": libraries / "pkgconfig", "LD_LIBRARY_PATH": libraries}
    flags = run("pkg-config", "--cflags", "--libs", "rnnx", env=env).stdout.split()
    run("cc", "-std=c99", folder / "classify.c", *flags, "-o", folder / "plain")
    assert "[librnnx.so.1]" in run("readelf", "-d", folder / "plain").stdout
    done = run(folder / "plain", path, *ids.partition("\n")[0].split(), env=env)
    assert done.stdout.startswith(labels[0])


@pytest.mark.parametrize(
    ("source", "pattern", "compiler"),
    [
        ("native/include/rnnx/rnnx.h", r"(?m)^ \*   (.*\n)", "cc -xc -std=c99"),
        ("native/include/rnnx/rnnx.hpp", r"(?m)^//   (.*\n)", "c++ -xc++ -std=c++17"),
        ("docs/embedding.md", r"(?s)\A.*?```cpp\n(.*?)```", "c++ -xc++ -std=c++17"),
    ],
)
def test_the_opening_example_runs(source, pattern, compiler, prefix, bundle, tmp_path):
    path, (libraries,) = bundle("default-attbilstm"), prefix.glob("lib*")
    (tmp_path / "attbilstm.rnnx").symlink_to(path)
    code = f"""#include <rnnx/rnnx.{"hpp" if "++" in compiler else "h"}>
        #include <stdio.h>
        int main(void) {{ {"".join(re.findall(pattern, (ROOT / source).read_text()))}
        printf("%f", scores[19]); }}"""
    flags = f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lrnnx"
    run(*compiler.split(), "-", *flags, input=code, cwd=tmp_path)
    expected = run_row(load_model("attbilstm"), [7, 2])["scores"][0]
    assert float(run("./a.out", cwd=tmp_path).stdout) == pytest.approx(expected, abs=1e-4)


def test_the_example_of_streams_runs(prefix, exported, tmp_path):
    _, example = re.findall(r"(?s)```cpp\n(.*?)```", (ROOT / "docs/embedding.md").read_text())
    for theirs, ours in {"3 * 8": "3 * 5", '"scores"': '"y"'}.items():
        example = example.replace(theirs, ours)
    (tmp_path / "detector.rnnx").symlink_to(stream_models.bundle(exported, "tagger"))
    code = f"""#include <rnnx/rnnx.hpp>
        #include <cstdio>
        static size_t allocations = 0;
        void* operator new(size_t size) {{ return ++allocations, malloc(size); }}
        void operator delete(void* block) noexcept {{ free(block); }}
        void operator delete(void* block, size_t) noexcept {{ free(block); }}
        int main() {{ {example}
        std::printf("%f ", double(scores[8]));
        std::vector<rnnx::Stream> all;
        while (all.size() < 3) all.emplace_back(model);
        const std::vector<int64_t> each{{0, 1, 2, 3}};
        rnnx::Session fresh(model);
        rnnx::Outputs room;
        fresh.reserve(all, {{{{"x", x, each}}}}, room);
        const size_t before = allocations;
        fresh.push(all, {{{{"x", x, each}}}}, room);
        fresh.push(left, {{{{"x", x, one}}}}, room);
        std::printf("%zu", allocations - before); }}"""
    (libraries,) = prefix.glob("lib*")
    flags = f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lrnnx"
    run("c++", "-xc++", "-std=c++17", *STRICT.split(), "-", *flags, input=code, cwd=tmp_path)
    score, allocations = run("./a.out", cwd=tmp_path).stdout.split()
    expected = stream_models.whole("tagger", np.full((5, 5), 0.5, np.float32))["y"][-1, -1]
    assert (float(score), allocations) == (pytest.approx(expected, abs=1e-5), "0")


def test_the_example_of_weights_in_memory_makes_a_model(prefix, tmp_path):
    (example,) = re.findall(r"(?s)```c\n(.*?)```", (ROOT / "docs/native.md").read_text())
    code = f"""#include <rnnx/rnnx.h>
        #include <stdio.h>
        int main(void) {{ {example} puts(rnnx_model_get_info(model)->outputs[0]->name); }}"""
    (libraries,) = prefix.glob("lib*")
    flags = f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lrnnx"
    run("cc", "-xc", "-std=c99", "-", *flags, input=code, cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path).stdout == "y\n"


def test_with_onnx_runtime_the_library_still_exports_only_its_own_symbols(prefix):
    listing = run("nm", "-D", "--defined-only", *prefix.glob("lib*/librnnx.so.1")).stdout
    assert {line.split()[-1][:5] for line in listing.splitlines()} == {"rnnx_", "Regis"}
