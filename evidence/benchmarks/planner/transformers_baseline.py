"""Runs the planner benchmark in transformers' Qwen3."""

import json
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import linear

from ace_tiny.checkpoint.checkpoint import NetworkWeights
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.planner.prompts import PlannerTokenizer
from ace_tiny.units import Floats
from evidence.benchmarks.harness import TimedRun
from evidence.benchmarks.planner import workload

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class TransformersBaseline:
  """A bare loop over the model and its KV cache, which spares it the overhead of `generate`."""

  def __init__(self, weights: NetworkWeights[TextConfig], device: str, threads: int, setting: str):
    torch.set_num_threads(threads)
    self._tokens = PlannerTokenizer(weights)
    self._device = device
    self._network = _load_qwen3(weights, DTYPES[setting], device)

  def describe(self) -> dict[str, str]:
    return {name: version(name) for name in ("transformers", "torch")}

  def run(self, sequences: int, count: int, partial_head: bool) -> TimedRun:
    """Reads the prompts, and then times `count` tokens.

    Qwen3ForCausalLM multiplies by the whole table. `partial_head` lends it ace-tiny's saving, of using only the codes' rows.
    """
    codes = slice(self._tokens.codes.start, self._tokens.codes.stop)
    table = self._network.embed_tokens.weight
    cache = transformers.DynamicCache()

    def forward(ids: Any) -> Any:
      return self._network(ids.to(self._device), None, None, cache).last_hidden_state  # The cache's keyword varies by version.

    def step(token: int) -> Floats:
      hidden = forward(torch.full((sequences, 1), token))[:, 0]
      logits = linear(hidden, table[codes]) if partial_head else linear(hidden, table)[:, codes]
      return np.asarray(logits.float().cpu().numpy())

    with torch.inference_mode():
      forward(torch.tensor(workload.prompts(sequences, self._tokens.text)))
      return workload.time_decoding(step, self._tokens.codes[:count])


def _load_qwen3(weights: NetworkWeights[TextConfig], dtype: Any, device: str) -> Any:
  """Through ace-tiny's reader, so that a GGUF file will do. It is built without weights, so that the peak is one copy."""
  config = transformers.Qwen3Config(**json.loads(weights.store.config_json))
  with torch.device("meta"):
    network = transformers.Qwen3Model(config)
  state = {name: torch.from_numpy(weights.read(name).astype(np.float32)).to(device, dtype) for name in weights.shapes}
  network.load_state_dict(state, assign=True)
  network.rotary_emb = type(network.rotary_emb)(config).to(device)
  return network.eval()
