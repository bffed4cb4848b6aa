"""Stability's own `stable_audio_3` package on the same checkpoint. Arrays go in and come out as NumPy, with time first."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from stable_audio_3 import StableAudioModel
from stable_audio_3.factory import create_diffusion_cond_from_config
from stable_audio_3.inference.sampling import build_schedule, sample_diffusion
from stable_audio_3.models.conditioners import T5GemmaConditioner

from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.kernels.quantization import Array
from ace_tiny.units import Floats


class OfficialModel:
  """The official model in FP32, with its autoencoder's unseeded noise turned off and the sampler's noise given to it."""

  def __init__(self, checkpoint: StableAudioCheckpoint, device: str = "cpu", *, with_text: bool = True):
    torch.set_grad_enabled(False)
    config = json.loads(checkpoint.model.store.config_json)
    autoencoder = config["model"]["pretransform"]["config"]
    autoencoder["bottleneck"]["config"]["noise_regularize"] = False
    for side in "encoder", "decoder":
      autoencoder[side]["config"]["mask_noise"] = 0
    config["model"]["pretransform"]["chunked"] = False
    config["model"]["conditioning"]["configs"][0]["config"] |= {"model_path": str(checkpoint.text.folder), "subfolder": None}

    widths = T5GemmaConditioner.T5GEMMA_MODEL_DIMS  # It knows only the published width.
    with mock.patch.dict(widths, dict.fromkeys(widths, checkpoint.text_config.hidden_size)):
      self.model = create_diffusion_cond_from_config(config)
    self.model.load_state_dict(safetensors.torch.load_file(checkpoint.model.files[0]))  # Strictly, unlike its own loader.
    self.model.to(device).eval().requires_grad_(False)
    self._prompt = self.model.conditioner.conditioners["prompt"]
    vars(self._prompt)["model"] = self._prompt.model.float() if with_text else None
    self._pipeline = StableAudioModel(self.model, config, device, model_half=False)
    self._config, self._device = checkpoint.config, device

  def token_ids(self, text: str) -> Array:
    return np.array(self._prompt.tokenizer(text)["input_ids"], np.int32)

  def condition(self, text: str, duration_s: float) -> Floats:
    parts = self.model.conditioner([{"prompt": text, "seconds_total": duration_s}], self._device)
    return _array(torch.cat([parts["prompt"][0], parts["seconds_total"][0]], dim=1)[0])

  def schedule(self, options: dict[str, Any], steps: int, frames: int) -> Floats:
    return _array(build_schedule(steps, dist_shift=self.model._create_dist_shift(options), effective_seq_len=frames))

  def velocity(self, x: Floats, context: Floats, condition: Floats, t: float) -> Floats:
    time = torch.tensor([t], device=self._device)
    return _array(self.model.model(self._channels_first(x), time, **self._inputs(context, condition))[0].T)

  def sample(self, noises: Sequence[Floats], context: Floats, condition: Floats, duration_s: float) -> Floats:
    """By the variant's usual sampling, from latents, so that nothing is encoded."""
    sampling = self._config.sampling
    with self._drawing(noises):
      latents = sample_diffusion(
        *(self.model.model, torch.randn(), self._inputs(context, condition), self.model.diffusion_objective),
        *(sampling.steps, sampling.guidance, [{"seconds_total": duration_s}], self.model.sample_rate, self.model.pretransform),
        use_effective_length_for_schedule=True,
        dist_shift=self.model.sampling_dist_shift,
        disable_tqdm=True,
        decode=False,
      )
    return _array(latents[0].T)

  def generate(self, text: str, duration_s: float, noises: Sequence[Floats], steps: int, source: Floats | None = None) -> Floats:
    """The latents from the public `generate`, for a window no longer than the noise. It goes on from the PCM `source`."""
    rate, samples = self._config.sample_rate, len(noises[0]) * self._config.autoencoder.frame_samples
    inpainting = {}
    if source is not None:
      mask = (torch.arange(samples, device=self._device) < len(source))[None]
      inpainting = {"inpaint_audio": (rate, self._channels_first(source)[0]), "inpaint_mask": mask}
    settings = {"steps": steps, "cfg_scale": self._config.sampling.guidance, "seed": 0, "disable_tqdm": True}
    with self._drawing(noises):
      latents = self._pipeline.generate(
        text, None, duration_s, sample_size=samples, return_latents=True, **settings, **inpainting
      )
    return _array(latents[0].T)

  def encode(self, pcm: Floats) -> Floats:
    return _array(self.model.pretransform.encode(self._channels_first(pcm))[0].T)

  def decode(self, latents: Floats) -> Floats:
    """All at once."""
    dtype = next(self.model.pretransform.parameters()).dtype
    return _array(self.model.pretransform.decode(self._channels_first(latents).to(dtype))[0].T)

  def _inputs(self, context: Floats, condition: Floats) -> dict[str, Any]:
    rows = torch.tensor(condition, device=self._device)[None]
    return {"cross_attn_cond": rows, "global_cond": rows[:, -1], "local_add_cond": self._channels_first(context)}

  def _channels_first(self, array: Floats) -> Any:
    return torch.tensor(array.T, device=self._device)[None]

  @contextlib.contextmanager
  def _drawing(self, noises: Sequence[Floats]) -> Iterator[None]:
    draws = map(self._channels_first, noises)
    with mock.patch.multiple(torch, randn=lambda *_, **__: next(draws), randn_like=lambda _: next(draws)):
      yield


def _array(tensor: Any) -> Floats:
  return np.asarray(tensor.float().cpu().numpy())
