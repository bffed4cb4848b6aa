"""Loads a checkpoint in the hub's layout into diffusers' classes. Arrays go in and come out as NumPy, without a batch axis."""

import functools
import inspect
import json
import warnings
from itertools import pairwise
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import load_file

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.units import Floats

# From the checkpoint's keys to diffusers'.
RENAMES = {
  ".q_proj.": ".to_q.",
  ".k_proj.": ".to_k.",
  ".v_proj.": ".to_v.",
  ".o_proj.": ".to_out.0.",
  ".q_norm.": ".norm_q.",
  ".k_norm.": ".norm_k.",
  "proj_in.1.": "proj_in_conv.",
  "proj_out.1.": "proj_out_conv.",
}
STEPS = 8
SHIFT = 3
INJECTED_STEPS = 4  # after which a continuation's prefix is no longer held
BLEND_FRAMES = 12


def diffusers_key(key: str) -> str:
  """diffusers' name for a key of the checkpoint."""
  return functools.reduce(lambda name, rename: name.replace(*rename), RENAMES.items(), key)


class DiffusersModel:
  """The encoders, the DiT and the VAE in PyTorch. It shares no arithmetic with ace-tiny's model, which it judges."""

  def __init__(self, checkpoint: Checkpoint, dtype: Any = torch.float32, device: str = "cpu"):
    torch.set_grad_enabled(False)
    # If two threads make the first call of one of MKL's functions at once, one of them may get a kernel that is off by 1e-4
    # (pytorch/pytorch#188792). A single value is computed by a single thread.
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt):
      function(torch.ones(1))
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|diffusers")
    transformers.logging.disable_progress_bar()
    self.checkpoint, self.dtype, self.device = checkpoint, dtype, device
    self.config = json.loads((checkpoint.dit.folder / "config.json").read_bytes())

  def tensor(self, array: NDArray[Any]) -> Any:
    return torch.tensor(array[None], dtype=self.dtype, device=self.device)

  def load(self, kind: Any, prefix: str, changes: dict[str, Any], unused: tuple[str, ...] = ()) -> Any:
    """Loads a network. It is built without weights and then given the file's, so that the peak is one copy."""
    accepted = inspect.signature(kind.__init__).parameters
    with torch.device("meta"):
      network = kind(**{key: value for key, value in (self.config | changes).items() if key in accepted})
    state = {name: tensor for name, tensor in network.state_dict().items() if name in unused}
    wanted = set(network.state_dict())
    for key in self.checkpoint.dit.shapes:
      name = diffusers_key(key.removeprefix(prefix))
      if key.startswith(prefix) and name in wanted:
        # Through ace-tiny's reader, which widens a quantized checkpoint: the oracle then has the same rounded weights.
        state[name] = torch.from_numpy(self.checkpoint.dit.read(key).astype(np.float32)).to(self.device, self.dtype)
    network.load_state_dict(state, assign=True)
    return network.eval()

  @functools.cached_property
  def dit(self) -> Any:
    return self.load(diffusers.AceStepTransformer1DModel, "decoder.", {})

  @functools.cached_property
  def vae(self) -> Any:
    vae = diffusers.AutoencoderOobleck.from_config(diffusers.AutoencoderOobleck.load_config(self.checkpoint.vae.folder))
    vae.load_state_dict({name: tensor for path in self.checkpoint.vae.files for name, tensor in load_file(path).items()})
    for module in vae.modules():
      if hasattr(module, "weight_g"):
        torch.nn.utils.remove_weight_norm(module)  # Folded once in FP32, rather than at every call.
    return vae.to(self.device).type(self.dtype).eval()

  def condition(self, text_ids: NDArray[Any], lyric_ids: NDArray[Any], timbre_latents: Floats) -> dict[str, Floats]:
    """The encoders are loaded for this call alone. For XL the timbre row is not the official one: it lacks the special token."""
    text, lyric = (torch.tensor(ids[None], dtype=torch.long, device=self.device) for ids in (text_ids, lyric_ids))
    qwen = transformers.AutoModel.from_pretrained(self.checkpoint.text.folder, dtype=self.dtype).to(self.device)
    text_hidden = qwen(text).last_hidden_state
    lyric_hidden = qwen.embed_tokens(lyric)
    del qwen

    narrower = {key.removeprefix("encoder_"): value for key, value in self.config.items() if key.startswith("encoder_") and value}
    encoder = self.load(diffusers.AceStepConditionEncoder, "encoder.", narrower, ("null_condition_emb", "silence_latent"))
    order = torch.zeros(1, dtype=torch.long, device=self.device)
    condition, _ = encoder(
      text_hidden, torch.ones_like(text), lyric_hidden, torch.ones_like(lyric), self.tensor(timbre_latents), order
    )
    return {"text_hidden": _to_numpy(text_hidden), "lyric_hidden": _to_numpy(lyric_hidden), "condition": _to_numpy(condition)}

  def velocity(self, x: Floats, context: Floats, condition: Floats, t: float, r: float) -> Floats:
    return _to_numpy(self._velocity(self.tensor(x), self.tensor(context), self.tensor(condition), t, r))

  def _velocity(self, x: Any, context: Any, condition: Any, t: float, r: float) -> Any:
    times = self.tensor(np.array(t)), self.tensor(np.array(r))
    return self.dit(x, *times, condition, context, return_dict=False)[0]

  def sample(self, noise: Floats, context: Floats, condition: Floats, source: Floats | None = None) -> Floats:
    """The turbo sampler, which diffusers does not have apart from its pipeline. With `source`, a continuation of it."""
    start, context_, condition_ = self.tensor(noise), self.tensor(context), self.tensor(condition)
    kept = self.tensor(noise[:0] if source is None else source)
    n = kept.shape[1]

    x = start
    times = [SHIFT * s / (1 + (SHIFT - 1) * s) for s in np.linspace(1, 0, STEPS + 1).tolist()]
    for step, (t, t_next) in enumerate(pairwise(times)):
      x = x - (t - t_next) * self._velocity(x, context_, condition_, t, t)
      if step < INJECTED_STEPS:
        x[:, :n] = t_next * start[:, :n] + (1 - t_next) * kept

    generated = self.tensor(np.maximum(0, 1 - np.arange(n, 0, -1) / (BLEND_FRAMES + 1))[:, None])
    x[:, :n] = generated * x[:, :n] + (1 - generated) * kept
    return _to_numpy(x)

  def decode(self, latents: Floats) -> Floats:
    return _to_numpy(self.vae.decoder(self.tensor(latents.T))).T

  def moments(self, pcm: Floats) -> Floats:
    """The mean and the scale of the VAE's posterior, side by side."""
    return _to_numpy(self.vae.encoder(self.tensor(pcm.T))).T


def _to_numpy(tensor: Any) -> Floats:
  return np.asarray(tensor[0].float().cpu())
