import gzip
import json

import numpy as np
import pytest
import torch
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2
from tritonclient.http import InferenceServerClient, InferenceServerException, InferInput
from tritonclient.utils import np_to_triton_dtype

import rnnx
from rnnx.runtime.text.tokenizer import Tokenizer

from support import served, zoo
from support.served import one_row, through_tritonclient

INFER, PREDICT, INDEX = "/v2/models/m/infer", "/v2/models/text/predict", "/v2/repository/index"
CAUSE = "The <e1>fire</e1> was caused by a faulty <e2>cable</e2>."
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def server(bundle):
    names = {"m": "attbilstm-ids", "features": "bigru", "text": "default-attbilstm"}
    with served.in_thread({key: bundle(name) for key, name in names.items()}) as client:
        yield client


@pytest.fixture
def triton(server):
    with InferenceServerClient(server.url, concurrency=4) as client:
        yield client


def test_tritonclient_reads_health_and_metadata(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("m")
    assert triton.is_model_ready("m", "1")
    assert not triton.is_model_ready("m", "2")
    assert not triton.is_model_ready("absent")
    assert triton.get_server_metadata()["extensions"] == [
        "binary_tensor_data",
        "model_configuration",
        "sequence",
        "sequence(string_id)",
    ]
    metadata = triton.get_model_metadata("m")
    assert [tuple(each.values()) for each in metadata["inputs"] + metadata["outputs"]] == [
        ("ids", "INT32", [-1, -1]),
        ("lengths", "INT32", [-1]),
        ("scores", "FP32", [-1, 5]),
        ("attention", "FP32", [-1, -1]),
    ]
    with pytest.raises(InferenceServerException, match="the models are m, features, text"):
        triton.get_model_metadata("absent")


def test_the_config_is_tritons_own_message_and_describes_the_graph(triton, bundle):
    config = json_format.ParseDict(triton.get_model_config("m"), model_config_pb2.ModelConfig())
    assert config.name == "m"
    served.assert_describes(config, bundle("attbilstm-ids") / "model.onnx")
    assert triton.get_model_config("m", "1") == triton.get_model_config("m")


def test_the_index_lists_every_model_with_its_state(server, triton, monkeypatch):
    assert triton.get_model_repository_index() == [
        {"name": name, "version": "1", "state": "READY", "reason": ""}
        for name in ("m", "features", "text")
    ]
    monkeypatch.setattr(server.app.endpoints[0].health, "_broken", "the device is lost")
    first = server.call(INDEX, {"ready": False}).json[0]
    assert (first["state"], first["reason"]) == ("UNAVAILABLE", "the device is lost")
    assert [m["name"] for m in server.call(INDEX, {"ready": True}).json] == ["features", "text"]
    assert server.call(INDEX, {"ready": 1}).status == 400
    assert server.call(INDEX).headers["allow"] == "POST"


@pytest.mark.parametrize(
    ("path", "body"),
    [(INFER, one_row(1)), (PREDICT, {"text": CAUSE}), (INDEX, b""), ("/v2/models/m/config", None)],
)
def test_a_trailing_slash_changes_nothing(server, path, body):
    answer = server.call(f"{path}/", body)
    assert (answer.status, answer.body) == (200, server.call(path, body).body)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("shape", [[2], [2, 1]])
def test_text_may_be_a_bytes_input(triton, bundle, shape, binary):
    texts = [CAUSE, "A <e1>café</e1> in a <e2>town</e2>"]
    rows = Tokenizer((bundle("default-attbilstm") / "tokenizer.json").read_text()).encode(texts)
    wanted = rnnx.load(bundle("default-attbilstm"), "cpu").run(rows)
    sent = np.array([text.encode() for text in texts], object).reshape(shape)
    got = triton.infer(
        "text", [InferInput("text", shape, "BYTES").set_data_from_numpy(sent, binary)]
    )
    np.testing.assert_array_equal(got.as_numpy("scores"), wanted["scores"])
    longest = max(map(len, rows))
    attention = [np.pad(row, (0, longest - len(row))) for row in wanted["attention"]]
    np.testing.assert_array_equal(got.as_numpy("attention"), attention)


def test_a_bytes_input_gets_the_warnings_of_predict(triton):
    texts = InferInput("text", [2], "BYTES").set_data_from_numpy(np.array([CAUSE, "a b"], object))
    warning = triton.infer("text", [texts]).get_response()["parameters"]["warning"]
    assert warning.startswith("row 1: the text has no entity marks")


@pytest.mark.parametrize(
    ("model", "count", "data", "cause"),
    [
        ("m", 1, ["a"], "no tokenizer"),
        ("text", 2, ["a"], "has 1 values"),
        ("text", 1, [7], "holds 7, which is not BYTES"),
        ("text", 2, ["a", " "], "row 1"),
        ("text", 2, [CAUSE, "<e2>a</e2> in <e1>b</e1>"], "row 1: e2 stands before e1"),
        ("text", 1025, ["a"] * 1025, "at most 1024"),
        ("text", 1, ["a" * 2**20], "1048576 bytes"),
        ("text", 1, b"\2\0\0\0a", "are not 1 texts"),
        ("text", 1, b"\1\0\0\0ab", "are not 1 texts"),
        ("text", 2, b"\1\0\0\0a", "are not 2 texts"),
        ("text", 1, b"\1\0\0\0\xff", "not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_bytes_input_is_refused_with_its_cause(server, model, count, data, cause):
    binary = data if isinstance(data, bytes) else b""
    values = {"parameters": {"binary_data_size": len(data)}} if binary else {"data": data}
    entry = {"name": "text", "datatype": "BYTES", "shape": [count], **values}
    text = json.dumps({"inputs": [entry]}).encode()
    answer = server.call(f"/v2/models/{model}/infer", text + binary, {LENGTH: len(text)})
    assert answer.status in (400, 413)
    assert cause in answer.json["error"]


@pytest.mark.parametrize("binary", [True, False])
def test_numbers_may_come_in_another_width_if_they_fit(triton, binary):
    def infer(model, **arrays):
        inputs = [
            InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
                a, binary
            )
            for name, a in arrays.items()
        ]
        result = triton.infer(model, inputs)
        return result.as_numpy(result.get_response()["outputs"][0]["name"])

    ids, x, lengths = np.int32([[4, 18, 9]]), np.full((1, 3, 9), 0.1), np.int32([3])
    for dtype in np.int64, np.uint8, np.uint64:
        got = infer("m", ids=ids.astype(dtype), lengths=lengths.astype(dtype))
        np.testing.assert_array_equal(got, infer("m", ids=ids, lengths=lengths))
    wanted = infer("features", x=np.float32(x), lengths=lengths)
    np.testing.assert_array_equal(infer("features", x=x, lengths=lengths), wanted)
    for wraps_to_4 in 2**32 + 4, 4 - 2**32:
        with pytest.raises(InferenceServerException, match=f"{wraps_to_4}, too large for INT32"):
            infer("m", ids=np.int64([[wraps_to_4, 18, 9]]), lengths=lengths)
    with pytest.raises(InferenceServerException, match="step 0"):
        infer("features", x=x * 1e300, lengths=lengths)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    ("lengths", "time"), [([6], 6), ([2], 5), ([3, 9, 1], 9), ([250] * 9, 260)]
)
@pytest.mark.parametrize(("model", "name"), [("m", "attbilstm-ids"), ("features", "bigru")])
def test_tritonclient_gets_pytorchs_answers(triton, model, name, lengths, time, binary):
    module = zoo.module(name)
    padded = zoo.padded(zoo.rows_for(module, lengths), time, 0)
    key, sent = ("ids", padded.astype(np.int32)) if model == "m" else ("x", padded)
    got = through_tritonclient(triton, model, {key: sent, "lengths": np.int32(lengths)}, binary)
    with torch.no_grad():
        wanted = module(torch.from_numpy(padded), torch.tensor(lengths))
    first = wanted[0] if isinstance(wanted, tuple) else wanted
    if model == "features":  # The module carries its state into the padding; a bundle gives zeros.
        first = first * (torch.arange(time) < torch.tensor(lengths)[:, None])[..., None]
    np.testing.assert_allclose(next(iter(got.values())), first, atol=1e-5)


def test_tritonclient_may_compress_name_its_request_and_send_many_at_once(triton, bundle):
    model, pending = rnnx.load(bundle("attbilstm-ids"), "cpu"), []
    for length, packing in enumerate([None, "gzip", "deflate", None], 1):
        ids = np.arange(length, dtype=np.int32)[None]
        inputs = [
            InferInput("ids", [1, length], "INT32").set_data_from_numpy(ids),
            InferInput("lengths", [1], "INT32").set_data_from_numpy(np.int32([length]), False),
        ]
        options = {
            "request_compression_algorithm": packing,
            "response_compression_algorithm": packing,
        }
        call = triton.async_infer(
            "m", inputs, "1", request_id=f'"{length}', timeout=10**7, **options
        )
        pending.append((ids, call))
    for ids, call in pending:
        result = call.get_result()
        assert result.get_response()["id"] == f'"{ids.size}'
        np.testing.assert_array_equal(result.as_numpy("attention"), model.run(ids)["attention"])


def test_json_may_be_nested_and_may_choose_outputs(server):
    body = one_row(1, 2, 3)
    flat = server.call(INFER, body).outputs
    body["inputs"][0]["data"], body["outputs"] = [[1, 2, 3]], [{"name": "attention"}]
    nested = server.call(INFER, body).outputs
    assert list(nested) == ["attention"]
    np.testing.assert_array_equal(nested["attention"], flat["attention"])


def changed(index=0, **fields):
    body = one_row(1, 2, 3)
    body["inputs"][index] |= fields
    return body


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"inputs": [', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"inputs": [], "x": ' + b"[" * 500 + b"]" * 500 + b"}", "nested too deeply"),
        (b"[]", "JSON object"),
        ({}, '"inputs" must be a list'),
        ({"inputs": [3]}, "each input must be an object"),
        ({"inputs": one_row(1)["inputs"][:1]}, "lengths is missing"),
        ({"inputs": one_row(1)["inputs"] * 2}, "ids is given twice"),
        (changed(name="x"), "no input 'x'; the model has ids, lengths"),
        (changed(datatype="FP32"), "the model takes INT32"),
        (changed(shape=[3]), "shape [3], and the model takes [batch, time]"),
        (changed(shape=[-1, -3]), "shape [-1, -3]"),
        (changed(shape=[1.0, 3]), "shape [1.0, 3]"),
        (changed(shape=[True, 3]), "shape [True, 3]"),
        (changed(shape=[10**9, 0], data=[]), "is empty"),
        (changed(shape=[1, 10**15]), "has 3 values"),
        (changed(shape=[3, 1]), "batch is 3"),
        (changed(data=None), 'either "data" or'),
        (changed(data="123"), "must be a list"),
        (changed(data=[[1, 2], [3]]), "not nested as [1, 3]"),
        (changed(data=[1, 2.5, 3]), "holds 2.5"),
        (changed(data=[1, True, 3]), "holds True"),
        (changed(data=[1, None, "x" * 10**6]), "holds None"),
        (changed(data=[1, 2**32 + 1, 3]), "too large for INT32"),
        (changed(data=[1, 50, 3]), "token id 50 is outside the vocabulary"),
        (changed(data=[1, -1, 3]), "token id -1 is outside the vocabulary"),
        (changed(1, data=[4]), "length 4"),
        (changed(1, data=[0]), "empty"),
        (changed(1, data=[3.0]), "holds 3.0"),
        (changed(data=[1, 2]), "has 2 values"),
        (one_row(*[1] * 301), "limit of 300"),
        (one_row(1) | {"id": 7}, '"id" must be a string'),
        (one_row(1) | {"outputs": [{"name": "y"}]}, "no output 'y'"),
        (one_row(1) | {"outputs": [{"name": "scores"}] * 2}, "twice"),
        (one_row(1) | {"parameters": {"timeout": -1}}, "microseconds"),
        (one_row(1) | {"parameters": {"sequence_id": 4}}, "cannot stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_a_400_that_names_the_cause(server, body, cause):
    assert server.call(INFER, one_row(1, 2, 3)).status == 200  # This caches the layout.
    answer = server.call(INFER, body)
    assert answer.status == 400
    assert cause in answer.json["error"]
    assert len(answer.body) < 300


@pytest.mark.parametrize(
    ("size", "sent", "length", "cause"),
    [
        (8, 8, None, "binary_data_size 8, but shape [1, 3] of INT32 takes 12"),
        (-12, 12, None, "binary_data_size -12"),
        (12, 11, None, "add up to 12 bytes, but 11 follow"),
        (12, 13, None, "add up to 12 bytes, but 13 follow"),
        (12, 12, 10**6, LENGTH),
        (12, 12, -1, LENGTH),
        (12, 12, "9" * 5000, LENGTH),
        (12, 12, 5, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_declared_sizes_must_match(server, size, sent, length, cause):
    text = json.dumps(changed(data=None, parameters={"binary_data_size": size})).encode()
    answer = server.call(INFER, text + bytes(sent), {LENGTH: length or len(text)})
    assert answer.status == 400
    assert cause in answer.json["error"]


@pytest.mark.parametrize(
    ("ids", "length", "cause"), [([1, 50], 2, "id 50"), ([-1, 1], 2, "id -1"), ([1], 2, "length 2")]
)
def test_binary_values_are_checked_too(triton, ids, length, cause):
    with pytest.raises(InferenceServerException, match=cause):
        through_tritonclient(triton, "m", {"ids": np.int32([ids]), "lengths": np.int32([length])})


def test_nan_is_refused_in_a_real_step_only(triton):
    x = np.zeros((1, 3, 9), np.float32)
    x[0, 2, 0] = np.nan
    got = through_tritonclient(triton, "features", {"x": x, "lengths": np.int32([2])})
    assert np.isfinite(got["features"]).all()
    with pytest.raises(InferenceServerException, match="step 2 is NaN"):
        through_tritonclient(triton, "features", {"x": x, "lengths": np.int32([3])})


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "ids", "scores"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["name", "binary_data_size", "timeout", "parameters"]), inner
        )
    ),
    max_leaves=4,
)
FIELDS = ["name", "shape", "datatype", "data", "parameters", "inputs", "outputs", "id"]


@settings(max_examples=150)
@given(st.sampled_from(FIELDS), VALUES, st.booleans())
def test_no_value_in_any_field_is_a_server_error(server, field, value, outer):
    body = one_row(1, 2, 3) | {field: value} if outer else changed(**{field: value})
    assert server.call(INFER, body).status in (200, 400, 504)


def test_a_compressed_body_must_be_whole_and_of_a_known_kind(server):
    packed = gzip.compress(json.dumps(one_row(1)).encode())
    for body, encoding, status in [
        (packed[:-9], "gzip", 400),
        (b"x", "gzip", 400),
        (packed, "br", 415),
    ]:
        assert server.call(INFER, body, {"Content-Encoding": encoding}).status == status


def test_wrong_paths_and_methods_are_told_apart(server):
    assert server.call("/v2/models/absent/infer", one_row(1)).status == 404
    assert server.call(INFER).headers["allow"] == "POST"
    assert server.call("/v2/health/live", b"").status == 405
    with server.connect(b"POST / HTTP/1.1\r\nContent-Length: x\r\n\r\n") as connection:
        assert "Content-Length" in served.answer_on(connection).json["error"]


def test_text_gets_the_labels_of_predict(server, bundle):
    model = rnnx.load(bundle("default-attbilstm"), "cpu")
    (found,) = server.call(PREDICT, {"text": CAUSE}).json["predictions"]
    assert found["label"] == "Cause-Effect(e2,e1)"
    for texts in ([CAUSE, "é 漢 <b>"], [CAUSE] * 200, []):
        answer = server.call(PREDICT, {"texts": texts, "attention": True})
        assert answer.json["predictions"] == model.predict(texts, attention=True)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (PREDICT, {"texts": "a"}, 400, '{"texts": ['),
        (PREDICT, {"text": "a", "texts": []}, 400, '{"texts": ['),
        (PREDICT, {"text": "a", "attention": 1}, 400, "true or false"),
        (PREDICT, {"texts": ["a", 7]}, 400, "row 1"),
        (PREDICT, {"text": " "}, 400, "empty"),
        (PREDICT, {"text": "a " * 5000}, 400, "limit of 4096"),
        (PREDICT, {"texts": ["a"] * 1025}, 413, "at most 1024"),
        (PREDICT, {"text": "a" * 2**20}, 413, "1048576 bytes"),
        ("/v2/models/m/predict", {"text": "a"}, 400, "no tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_its_cause(server, path, body, status, cause):
    answer = server.call(path, body)
    assert answer.status == status
    assert cause in answer.json["error"]


def test_a_key_guards_all_but_the_probes_and_the_empty_page(bundle):
    with served.in_thread({"m": bundle("attbilstm-ids")}, api_key="s3cret") as server:
        for path in ("/", "/v2/health/live", "/v2/health/ready"):
            assert server.call(path).status == 200
        calls = [(INFER, one_row(1)), ("/metrics", None), ("/v2/models/m", None), ("/v2", None)]
        for call in [*calls, (INDEX, b"")]:
            for wrong in ({}, {"X-API-Key": "s3cre"}, {"Authorization": "Basic s3cret"}):
                assert server.call(*call, wrong).status == 401
            for right in ({"X-API-Key": "s3cret"}, {"Authorization": "Bearer s3cret"}):
                assert server.call(*call, right).status == 200
        assert server.call("/v2/models/absent").status == 401
        assert server.tap.runs == [[1], [1]]
