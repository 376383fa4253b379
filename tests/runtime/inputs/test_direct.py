"""Padded arrays that reach the graph as they are, beside those that take the full checks."""

import numpy as np
import pytest
import torch

import rnnx

from support.user_models import KINDS

SPOILERS = [0, 1, -1, 2, 8, 50, 0.5, np.nan, 1e33]


def outcome(model, inputs):
    try:
        return model.run_padded(inputs)
    except rnnx.InputError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LanguageModel", "ProjectedWithStates", "Masked", "CountsItsIds"])
def test_arrays_get_the_answer_or_the_error_that_nested_lists_get(users_bundle, name):
    model, rng = rnnx.load(users_bundle(name), "ort"), np.random.default_rng(0)
    specs = model.executor.manifest.inputs
    given = torch.utils._pytree.tree_leaves(KINDS[name].arguments(3, 5))
    valid = {spec.name: x.numpy().astype(spec.dtype) for spec, x in zip(specs, given, strict=True)}
    assert model.executor._direct.sizes(valid) == (3, 5, 5)
    for _ in range(100):
        inputs = {key: values.copy() for key, values in valid.items()}
        spoiled = inputs[rng.choice(list(inputs))]
        with np.errstate(invalid="ignore"):
            spoiled.flat[rng.integers(spoiled.size)] = rng.choice(SPOILERS).astype(spoiled.dtype)
        got = outcome(model, inputs)
        np.testing.assert_equal(got, outcome(model, {k: v.tolist() for k, v in inputs.items()}))
