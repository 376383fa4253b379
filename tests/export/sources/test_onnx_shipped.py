"""ONNX files as they are shipped: with frozen axes, scalars, other types, or no batch axis."""

import runpy
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

import rnnx
from rnnx.export import export_model
from rnnx.runtime.bundle.reader import read_bundle

from support.onnx_files import GRU_WEIGHTS, assert_calls_match, graph_of, noise, plain_session
from support.shared_data import shared

LIMITS = {"max_batch": 4, "max_length": 30}
CONSTANTS = {**GRU_WEIGHTS, "zero": [0], "one": [1], "two": [2]}
TIME_MAJOR = "t = Transpose<perm=[1,0,2]>(x)"
LAST_STATE = f"{TIME_MAJOR}  s, h = GRU<hidden_size=6>(t, W, R)  y = Squeeze(h, zero)"


@dataclass
class Kind:
    signature: str
    body: str
    shapes: str  # The bundle's inputs and outputs.
    call: object  # A function of a seed, which gives the inputs of one call of the file.
    constants: dict = field(default_factory=dict)
    example: object = None
    opset: int = 17
    dtype: type = np.float32
    atol: float = 2e-5

    def model(self):
        weights = CONSTANTS | self.constants
        return graph_of(self.signature, self.body, self.opset, self.dtype, **weights)


def steps(*shape, dtype=np.float32):
    return lambda seed: {"x": noise(*shape, seed=seed).astype(dtype)}


BRANCHES = """is_high = Equal(rate, high)
    y, next = If(is_high) <
      then_branch = a () => (float[] y1, float[] next1) {
        frame = Slice(x, zero, five, one)  t = Unsqueeze(frame, zero)  W1 = Neg(W)
        s, next1 = GRU<hidden_size=6>(t, W1, R, , , state)
        y1 = ReduceMean<axes=[0, 1], keepdims=0>(s)
      },
      else_branch = b () => (float[] y2, float[] next2) { y2 = Identity(x)  next2 = Neg(state) }
    >"""
KINDS = {
    "a batch frozen in a Reshape and a learned state": Kind(
        "(float[1, time, 5] x) => (float[1, time, 6] y)",
        "t = Reshape(x, major)  s = GRU<hidden_size=6>(t, W, R, , , H)  y = Reshape(s, minor)",
        "x [batch, time, 5], y [batch, time, 6]",
        steps(1, 11, 5),
        {"major": [-1, 1, 5], "minor": [1, -1, 6], "H": (1, 1, 6)},
    ),
    "no batch axis, beside a state that has one": Kind(
        "(float[time, 5] x, float[1, 1, 6] h) => (float[time, 6] y, float[1, 1, 6] next)",
        "t = Unsqueeze(x, one)  s, next = GRU<hidden_size=6>(t, W, R, , , h)  y = Reshape(s, flat)",
        "x [batch, time, 5], h [1, batch, 6], y [batch, time, 6], next [1, batch, 6]",
        lambda seed: {"x": noise(9, 5, seed=seed), "h": noise(1, 1, 6, seed=seed)},
        {"flat": [-1, 6]},
    ),
    "a scalar that picks a branch, and a window": Kind(
        "(float[b, n] x, float[1, b, 6] state, int64 rate) => (float[b, 6] y, float[1, b, 6] next)",
        BRANCHES,
        "x [batch, 8], state [1, batch, 6], y [batch, 6], next [1, batch, 6]",
        lambda seed: {
            "x": noise(1, 8, seed=seed),
            "state": noise(1, 1, 6, seed=seed),
            "rate": np.array(16000),
        },
        {"high": 16000, "five": [5]},
        example={"x": noise(1, 8), "rate": 16000},
    ),
    "a fixed window that the graph can lengthen": Kind(
        "(float[b, 7, 5] x) => (float[b, 6] y)",
        LAST_STATE,
        "x [batch, time, 5], y [batch, 6]",
        steps(1, 7, 5),
    ),
    "a fixed window whose last step is picked by number": Kind(
        "(float[1, 7, 5] x) => (float[1, 1, 6] y)",
        f"{TIME_MAJOR}  s = GRU<hidden_size=6>(t, W, R)  y = Gather(s, six)",
        "x [batch, 7, 5], y [1, batch, 6]",
        steps(1, 7, 5),
        {"six": 6},
    ),
    "a constant state of zeros, behind a dynamic batch": Kind(
        "(float[b, time, 5] x) => (float[b, 6] y)",
        f"{TIME_MAJOR}  s, h = GRU<hidden_size=6>(t, W, R, , , H)  y = Squeeze(h, zero)",
        "x [batch, time, 5], y [batch, 6]",
        steps(3, 9, 5),
        {"H": np.zeros((1, 3, 6)).tolist()},
    ),
    "a batch of 3 frozen in a Reshape": Kind(
        "(float[3, time, 5] x) => (float[3, 6] y)",
        f"{TIME_MAJOR}  s, h = GRU<hidden_size=6>(t, W, R)  y = Reshape(h, rows)",
        "x [batch, time, 5], y [batch, 6]",
        steps(3, 9, 5),
        {"rows": [3, 6]},
    ),
    "outputs with no batch axis": Kind(
        "(float[b, time, 5] x) => (float[n, 6] y, float mean)",
        f"{TIME_MAJOR}  s = GRU<hidden_size=6>(t, W, R)  y = Reshape(s, flat)"
        "  mean = ReduceMean<keepdims=0>(s)",
        "x [batch, time, 5], y [batch, time, 6], mean [batch]",
        steps(1, 9, 5),
        {"flat": [-1, 6]},
    ),
    "an input with no batch axis, beside a dynamic batch": Kind(
        "(float[b, time, 5] x, float[6] gain) => (float[b, 6] z)",
        f"{LAST_STATE}  z = Mul(y, gain)",
        "x [batch, time, 5], gain [batch, 6], z [batch, 6]",
        lambda seed: {"x": noise(1, 9, 5, seed=seed), "gain": noise(6, seed=seed)},
    ),
    "a Squeeze of every axis": Kind(
        "(float[b, time, 5] x) => (float[b, 6] y)",
        f"{TIME_MAJOR}  s, h = GRU<hidden_size=6>(t, W, R)  y = Squeeze(h)",
        "x [batch, time, 5], y [batch, 6]",
        steps(2, 9, 5),
    ),
    "one frame a call, where two frames would mix": Kind(
        "(float[1, 1, 5] x, float[1, 1, 6] h) => (float[1, 1, 6] next)",
        "m = ReduceMean<axes=[0]>(x)  t = Add(x, m)  s, next = GRU<hidden_size=6>(t, W, R, , , h)",
        "x [1, batch, 5], h [1, batch, 6], next [1, batch, 6]",
        lambda seed: {"x": noise(1, 1, 5, seed=seed), "h": noise(1, 1, 6, seed=seed)},
    ),
    "opset 8, with weights listed as inputs": Kind(
        "(float[1, time, 5] x, float[1, 18, 5] W, float[1, 18, 6] R) => (float[1, 6] y)",
        f"{TIME_MAJOR}  s, h = GRU<hidden_size=6>(t, W, R)  y = Squeeze<axes=[0]>(h)",
        "x [batch, time, 5], y [batch, 6]",
        steps(1, 9, 5),
        opset=8,
    ),
    "float16": Kind(
        "(float16[1, time, 5] x) => (float16[1, 6] y)",
        LAST_STATE,
        "x [batch, time, 5], y [batch, 6]",
        steps(1, 9, 5, dtype=np.float16),
        dtype=np.float16,
        atol=2e-3,
    ),
    "bytes in, and classes out as bytes": Kind(
        "(uint8[1, time, 5] x) => (uint8[1] y)",
        "f = Cast<to=1>(x)  g = Div(f, scale)  t = Transpose<perm=[1,0,2]>(g)"
        "  s, h = GRU<hidden_size=6>(t, W, R)  a = ArgMax<axis=2, keepdims=0>(h)"
        "  b = Squeeze(a, zero)  y = Cast<to=2>(b)",
        "x [batch, time, 5], y [batch]",
        lambda seed: {"x": np.random.default_rng(seed).integers(256, size=(1, 9, 5), dtype="u1")},
        {"scale": 255.0},
    ),
}


def exported(model, folder, **options):
    onnx.save(model, folder / "m.onnx")
    path = export_model(folder / "m.onnx", folder / "m.rnnx", **LIMITS | options)
    return rnnx.load(path), read_bundle(path).manifest


def shapes_of(manifest):
    return ", ".join(f"{s.name} {s.shape_text}" for s in (*manifest.inputs, *manifest.outputs))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if i < 3 else pytest.mark.slow) for i, n in enumerate(KINDS)],
)
def test_a_batch_gives_each_row_what_the_file_gives_it(name, tmp_path):
    kind = KINDS[name]
    model, manifest = exported(kind.model(), tmp_path, example=kind.example)
    assert shapes_of(manifest) == kind.shapes
    assert manifest.limits.max_batch == 4
    calls = [kind.call(seed) for seed in range(5)]
    assert_calls_match(model, manifest, plain_session(kind.model()), calls, kind.atol)
    # The recurrent node stands at the top, with constant weights.
    graph = onnx.load(tmp_path / "m.rnnx" / "model.onnx").graph
    (node,) = (node for node in graph.node if node.op_type in ("GRU", "If"))
    assert set(node.input[1:3]) <= {weight.name for weight in graph.initializer}


@pytest.mark.parametrize(
    ("name", "example", "shapes"),
    [
        ("onnx_batch_one", None, "x [batch, time, 5], y [batch, time, 6]"),
        ("onnx_scalar_input", {"rate": 3}, "x [batch, time, 5], y [batch, 6]"),
    ],
)
@pytest.mark.slow
def test_a_shared_case_exports(name, example, shapes, tmp_path):
    runpy.run_path(shared(f"{name}.py", "cases"))["write"](tmp_path / "case.onnx")
    model, manifest = exported(onnx.load(tmp_path / "case.onnx"), tmp_path, example=example)
    assert (shapes_of(manifest), manifest.constants) == (shapes, example or {})
    scalars = {name: np.array(value) for name, value in manifest.constants.items()}
    calls = [{"x": noise(1, 13, 5, seed=seed), **scalars} for seed in range(3)]
    assert_calls_match(model, manifest, plain_session(tmp_path / "case.onnx"), calls)


def test_a_file_of_one_frame_a_call_takes_many_frames_of_many_rows(tmp_path):
    runpy.run_path(shared("onnx_frame_and_cache.py", "cases"))["write"](tmp_path / "case.onnx")
    model, _ = exported(onnx.load(tmp_path / "case.onnx"), tmp_path)
    original, frames, caches = plain_session(tmp_path / "case.onnx"), noise(4, 3, 5), noise(1, 3, 6)
    got = model.run_padded(frame=frames, cache=caches)
    for row in range(3):
        cache = caches[:, [row]]
        for step in range(4):
            y, cache = original({"frame": frames[[step]][:, [row]], "cache": cache}).values()
            np.testing.assert_allclose(got["y"][step, row], y[0, 0], atol=1e-5)
        np.testing.assert_allclose(got["next"][:, [row]], cache, atol=1e-5)


def test_a_graph_that_cannot_take_several_rows_runs_one_at_a_time(tmp_path, caplog):
    body = f"c = CumSum(x, zero)  r = Reshape(c, row)  {LAST_STATE.replace('(x)', '(r)')}"
    file = graph_of("(float[1, time, 5] x) => (float[1, 6] y)", body, **CONSTANTS, row=[1, -1, 5])
    model, manifest = exported(file, tmp_path)
    assert manifest.limits.max_batch == 1
    assert "its CumSum node" in manifest.obstacles["batch"]
    assert "one row at a time" in caplog.text
    calls = [{"x": noise(1, 9, 5, seed=seed)} for seed in range(3)]
    assert_calls_match(model, manifest, plain_session(file), calls)


@pytest.mark.slow
def test_a_batch_that_fails_only_in_the_gate_falls_back_to_one_row(tmp_path):
    """Rows mix only where they have over 20 steps, which the search for the batch never tries."""
    body = (
        "late = Slice(x, twenty, far, one)  leak = ReduceSum(late)  r = Add(x, leak)"
        f"  {LAST_STATE.replace('(x)', '(r)')}"
    )
    signature = "(float[1, time, 5] x) => (float[1, 6] y)"
    file = graph_of(signature, body, **CONSTANTS, twenty=[20], far=[1 << 30])
    model, manifest = exported(file, tmp_path)
    assert manifest.limits.max_batch == 1
    calls = [{"x": noise(1, 25, 5, seed=seed)} for seed in range(3)]
    assert_calls_match(model, manifest, plain_session(file), calls)


@pytest.mark.slow
def test_an_output_that_is_cut_to_its_rows_length_keeps_that_length(tmp_path):
    body = (
        f"{TIME_MAJOR}  cut = Slice(t, zero, lengths)  s = GRU<hidden_size=6>(cut, W, R)"
        "  y = Squeeze(s, one)"
    )
    signature = "(float[1, time, 5] x, int64[1] lengths) => (float[steps, 1, 6] y)"
    file = graph_of(signature, body, **CONSTANTS)
    model, _ = exported(file, tmp_path)
    rows = [noise(length, 5) for length in (4, 9, 1)]
    for row, got in zip(rows, model.run(rows)["y"], strict=True):
        wanted = plain_session(file)({"x": row[None], "lengths": np.array([len(row)])})["y"]
        np.testing.assert_allclose(got, wanted[:, 0], atol=1e-5)


def scaled(rate="int64 rate"):
    body = f"f = Cast<to=1>(rate)  r = Div(x, f)  {LAST_STATE.replace('(x)', '(r)')}"
    return graph_of(f"(float[b, time, 5] x, {rate}) => (float[b, 6] y)", body, **CONSTANTS)


@pytest.mark.slow
def test_an_example_function_and_samples_may_hold_the_scalar(tmp_path):
    def example(batch, time):
        return {"x": noise(batch, time, 5), "rate": np.array([4])}

    file, samples = scaled("int64[1] rate"), [example(2, 9), (noise(1, 3, 5), 4)]
    model, manifest = exported(file, tmp_path, example=example, samples=samples)
    assert (manifest.constants, manifest.samples) == ({"rate": 4}, 3)
    call = example(2, 5)
    np.testing.assert_allclose(
        model.run_padded(**call)["y"], plain_session(file)(call)["y"], atol=1e-5
    )
    with pytest.raises(rnnx.InputError, match="its rate is 5, and the bundle fixes that at 4"):
        exported(file, tmp_path, example=example, samples=[(noise(1, 3, 5), 5)])


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (None, r'scalar input rate .* give example=\{"rate": VALUE\}'),
        ({"sr": 1}, "names sr, and the file takes x, rate"),
        ({"rate": 0.5}, "rate holds a value that is no finite int64"),
        ({"rate": "high"}, "rate is not an array of numbers"),
        ({"rate": [1, 2]}, r"rate has the shape \[2\], and the file takes \[\]"),
        ({"rate": 1, "x": noise(2, 3, 4)}, r"x has the shape \[2, 3, 4\].* takes \[\?, \?, 5\]"),
        ({"rate": 1, "x": np.full((1, 2, 5), np.nan)}, "x holds a value that is no finite"),
        ((noise(1, 2, 5), 1, 2), "has 3 arguments, and the file takes x, rate"),
        (lambda: None, "must return a dict"),
        (lambda: 1 / 0, "the example function failed with ZeroDivisionError"),
    ],
)
def test_a_bad_example_is_refused_with_its_fault(example, cause, tmp_path):
    with pytest.raises(rnnx.InputError, match=cause):
        exported(scaled(), tmp_path, example=example)
    assert not (tmp_path / "m.rnnx").exists()


@pytest.mark.parametrize(
    ("signature", "body", "options", "cause"),
    [
        ("(string[b] x) => (string[b] y)", "y = Identity(x)", {}, "x is a tensor of type string"),
        ("(float[b, 5] x) => (seq(float[5]) y)", "y = SplitToSequence(x)", {}, "y is not a tensor"),
        ("(float[] x) => (float[] y)", LAST_STATE, {}, r'no shape for x; give example=\{"x"'),
        ("(float[b, t, f] x) => (float[] y)", LAST_STATE, {}, "every input that export made up"),
        (
            "(float[b, t, f] x) => (float[] y)",
            LAST_STATE,
            {"example": noise(1, 3, 4)},
            "the file fails on the example",
        ),
        ("(float[b, 5] x) => (float[] y)", "y = RandomNormalLike(x)", {}, "another y on each run"),
        ("(float[b, 5] x) => (float[] y)", "y = Unheard(x)", {}, "cannot load the graph"),
        ("(float[b, 5] x) => (float[] y)", "y = Neg(lost)", {}, "not a whole, valid ONNX model"),
        (
            "(float[1, t, 5] x) => (float[] y)",
            f"{TIME_MAJOR}  s = GRU<hidden_size=6>(t, W, R)  r = Relu(s)  n = NonZero(r)"
            "  y = Cast<to=1>(n)",
            {},
            "size of the output y depends on the input's values",
        ),
        ("(float x) => (float y)", "y = Neg(x)", {"example": 1}, "so it takes no rows"),
        ("(float[b, t, 5] x) => (float[] y)", LAST_STATE, {"state": {"h": "y"}}, "takes x and"),
    ],
)
def test_a_file_that_cannot_export_is_refused_with_its_cause(
    signature, body, options, cause, tmp_path
):
    with pytest.raises(rnnx.InputError, match=cause):
        exported(graph_of(signature, body, **CONSTANTS), tmp_path, **options)
