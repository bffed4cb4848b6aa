"""transformers' Qwen3 on a planner's weights."""

import json
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
import transformers

from ace_tiny.checkpoint.checkpoint import NetworkWeights
from ace_tiny.checkpoint.config import TextConfig
from ace_tiny.planner.prompts import Tokens
from ace_tiny.units import Floats
from evidence.benchmarks.planner import workload


def qwen3(part: NetworkWeights[TextConfig], dtype: Any, device: str = "cpu") -> Any:
  """Through our reader, so that a GGUF file will do. It is built without weights, so that the peak is one copy."""
  config = transformers.Qwen3Config(**json.loads(part.store.config_json))
  with torch.device("meta"):
    network = transformers.Qwen3Model(config)
  state = {name: torch.from_numpy(part.read(name).astype(np.float32)).to(device, dtype) for name in part.shapes}
  network.load_state_dict(state, assign=True)
  network.rotary_emb = type(network.rotary_emb)(config).to(device)
  return network.eval()


class TransformersBaseline:
  """A bare loop over the model and its KV cache, which spares it the overhead of `generate`."""

  def __init__(self, part: NetworkWeights[TextConfig], device: str, threads: int, dtype: str):
    torch.set_num_threads(threads)
    self._tokens, self._device = Tokens(part), device
    self._network = qwen3(part, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype], device)

  def describe(self) -> dict[str, str]:
    return {name: version(name) for name in ("transformers", "torch")}

  def run(self, rows: int, count: int, partial_head: bool) -> workload.Run:
    """`partial_head` lends it our saving: Qwen3ForCausalLM multiplies by the whole table."""
    codes, table = self._tokens.codes, self._network.embed_tokens.weight
    only_codes, cache = slice(codes.start, codes.stop), transformers.DynamicCache()

    def forward(ids: Any) -> Any:
      return self._network(ids.to(self._device), None, None, cache).last_hidden_state  # The cache's keyword varies by version.

    def step(token: int) -> Floats:
      hidden = forward(torch.full((rows, 1), token))[:, 0]
      linear = torch.nn.functional.linear
      logits = linear(hidden, table[only_codes]) if partial_head else linear(hidden, table)[:, only_codes]
      return np.asarray(logits.float().cpu().numpy())

    with torch.inference_mode():
      forward(torch.tensor(workload.prompts(rows, self._tokens.text)))
      return workload.timed(step, codes, count)
