"""A matrix that is switched under a captured graph, against one that is loaded with that adapter."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from ace_tiny.checkpoint.adapters import read_adapter
from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.errors import BadInput
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.models.ace.dit import Dit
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


def test_each_weight_of_the_dit_is_either_switched_or_refused_in_an_adapter(tmp_path):
  """The patch convolutions, the norms and the tables are not loaded as linear layers, so no switch would reach them."""
  accepted, file = set(), tmp_path / "one.safetensors"
  for name, shape in DIT.shapes.items():
    if name.startswith("decoder.") and not name.endswith(".bias"):
      factors = {"A": np.ones((1, int(np.prod(shape[1:]))), np.float32), "B": np.ones((shape[0], 1), np.float32)}
      save_file({f"{name.removesuffix('.weight')}.lora_{part}.weight": x for part, x in factors.items()}, file)
      try:
        accepted |= read_adapter(file, DIT.shapes).deltas.keys()
      except BadInput as error:
        assert "matches no linear layer" in str(error)

  weights = SwitchableWeights(DIT, open_kernels("fp32", "plain"), "decoder.", adaptable=frozenset(accepted))
  Dit(weights, DIT.config)
  assert {name for each in weights.loaded for name in each.names} == accepted
  assert {"decoder.condition_embedder.weight", "decoder.time_embed_r.time_proj.weight"} < accepted
  assert accepted.isdisjoint({"decoder.proj_in.1.weight", "decoder.proj_out.1.weight"})
