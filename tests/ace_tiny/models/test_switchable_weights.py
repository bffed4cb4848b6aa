"""A matrix that is switched under a captured graph, against one that is loaded with that adapter."""

import numpy as np
import pytest

from ace_tiny.checkpoint.adapters import read_adapter
from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.models.switchable_weights import SwitchableWeights
from ace_tiny.models.weights import Weights
from tests.material import CASES, MINIATURE

DIT = open_folder(MINIATURE, "turbo").dit
PREFIX, LAYERS = "decoder.layers.1.self_attn.", ("q_proj", "k_proj", "v_proj")


@pytest.mark.parametrize(("precision", "kernels"), [("bf16", "tuned"), ("int8", "tuned"), ("int8-storage", "plain")])
def test_a_captured_graph_sees_the_new_adapter(precision, kernels):
  ops, adapter = open_kernels(precision, kernels), read_adapter(CASES / "lora", DIT.shapes)
  weights = SwitchableWeights(DIT, ops, PREFIX, adaptable=frozenset(adapter.deltas))
  matrix, x = weights.joined(*LAYERS), ops.floats(np.random.default_rng(0).normal(size=(8, 96)))
  graph = ops.capture(lambda x: ops.linear(x, matrix).realize())
  before = graph(x).numpy()

  weights.switch(adapter, lambda: None)
  want = ops.linear(x, Weights(DIT, ops, PREFIX, adapter=adapter).joined(*LAYERS)).numpy()
  assert np.array_equal(graph(x).numpy(), want) and not np.array_equal(want, before)
  weights.switch(None, lambda: None)
  assert np.array_equal(graph(x).numpy(), before)
