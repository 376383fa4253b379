"""The cuda engine on a caller's stream and memory. For a real GPU."""

import numpy as np
import pytest
import torch

import rnnx
from rnnx.benchmarks import benchmark
from rnnx.runtime.engines.gpu.dlpack import DeviceArray

from support import zoo
from support.reference import assert_close, run_row

pytestmark = pytest.mark.parametrize("real_gpu", ["cuda"], indirect=True)
both_inputs = pytest.mark.parametrize("name", ["attbilstm-ids", "bigru"])


def on_device(model, values):
    with model.executor.engine.device_session() as device:
        return DeviceArray.from_host(model.executor.engine.pool, values, device.stream)


@both_inputs
@pytest.mark.parametrize("wide", [False, True])
def test_run_padded_keeps_arrays_on_the_device(name, wide, real_gpu, bundle):
    module, model, lengths = zoo.module(name), rnnx.load(bundle(name), "cuda"), [4, 1, 6] * 3
    rows, spec = zoo.rows_for(module, lengths), model.executor.manifest.sequence
    x = zoo.poisoned(rows, 7).astype(spec.dtype.replace("32", "64" if wide else "32"))
    inputs = {spec.name: on_device(model, x)}
    for output, array in model.run_padded(**inputs, lengths=lengths).items():
        assert isinstance(array, DeviceArray)
        values = [run_row(module, row)[output] for row in rows]
        assert_close(np.asarray(array), values if output == "scores" else zoo.padded(values, 7, 0))
    with pytest.raises(rnnx.InputError, match=r"row 7: .*(token id -7|nan at step 1)"):
        model.run_padded(**inputs, lengths=[4, 1, 6, 4, 1, 6, 4, 2, 7])


@both_inputs
def test_the_c_interface_takes_ragged_rows_on_a_stream(name, real_gpu, bundle):
    module, model, lengths = zoo.module(name), rnnx.load(bundle(name), "cuda"), np.array([3, 9, 1])
    rows = zoo.rows_for(module, lengths)
    values = np.concatenate(rows).astype(model.executor.manifest.sequence.dtype)
    expected = [
        np.concatenate([run_row(module, row)[spec.name] for row in rows])
        for spec in model.executor.manifest.outputs
    ]
    arrays = [on_device(model, a) for a in (values, *(np.zeros_like(e, "f") for e in expected))]
    addresses = [array.address for array in arrays]
    with model.executor.engine.device_session() as device:
        device.session.enqueue(addresses, lengths, 0, device.stream)
        model.executor.engine.gpu.call("cuStreamSynchronize", device.stream)
        for array, wanted in zip(arrays[1:], expected, strict=True):
            assert_close(np.asarray(array), wanted)

        with pytest.raises(rnnx.InputError, match="not in this GPU's memory"):
            device.session.enqueue([8, *addresses[1:]], lengths, 0, device.stream)
        with pytest.raises(rnnx.InputError, match="row 1: its length is past padded_length"):
            device.session.enqueue(addresses, lengths, 4, device.stream)

        values[11] = np.inf if values.ndim == 2 else 1 << 30
        bad = on_device(model, values)
        device.session.enqueue([bad.address, *addresses[1:]], lengths, 0, device.stream)
        with pytest.raises(rnnx.InputError, match=r"row 1: .*(vocabulary|infinity)"):
            device.session.wait()


def test_run_padded_makes_no_stream_and_allocates_nothing_once_it_is_warm(
    real_gpu, bundle, monkeypatch
):
    model = rnnx.load(bundle("attbilstm-ids"), "cuda")
    ids, gpu, calls = on_device(model, np.ones((3, 2), "i4")), model.executor.engine.gpu, []
    model.run_padded(ids=ids)
    call = gpu.call
    monkeypatch.setattr(gpu, "call", lambda name, *rest: calls.append(name) or call(name, *rest))
    model.run_padded(ids=ids)
    assert set(calls) == {"cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxSynchronize"}


def test_the_benchmark_times_it_on_the_device_too(real_gpu, bundle):
    report = benchmark(bundle("bigru-tagger-ids"), "cuda", batch_sizes=[16], seconds=0)
    assert report["results"][0]["device_p50_ms"] is not None
    assert not (torch.cuda.is_available() and report["absent_peers"])  # Every method of cuDNN ran.
