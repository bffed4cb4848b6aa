"""Reference cases for any checkpoint, computed by diffusers in FP32.

`python -m evidence.gates.oracle FOLDER` makes the shipped training cases again, with PEFT on the miniature.
"""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import MINIATURE, ModelChoice
from ace_tiny.checkpoint.tokenizer import Tokenizer
from ace_tiny.kernels.quantization import Array
from ace_tiny.prompt import Prompt
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, Floats
from evidence.gates.cases import VERSION, require_own_cases, save_case
from evidence.seeded_inputs import (
  INSTRUMENTAL,
  SUNG,
  WINDOW_FRAMES,
  context_after,
  normal,
  seeded_example,
  seeded_latents,
  seeded_lora,
)
from evidence.subprocess_proxy import Proxy, isolated

log = logging.getLogger(__name__)

LORA_RANK, LORA_ALPHA = 4, 6
# Frames, rows of condition and t. One is longer than the sliding window reaches; the other ends in half a token, and is padded.
TRAINING_BATCH = (300, 37, 0.7), (41, 20, 0.25)

Tensors = dict[str, Array]


class Oracle:
  """Makes the tensors of each kind of case from seeded inputs, with the diffusers model that `reference` stands for."""

  def __init__(self, checkpoint: Checkpoint, reference: Proxy):
    self._checkpoint = checkpoint
    self._reference = reference
    self.condition = functools.cache(self._condition)

  def _condition(self, prompt: Prompt) -> Tensors:
    tokenizer = Tokenizer(self._checkpoint.text)
    text = np.array(tokenizer.caption_ids(prompt, "text2music", 15), np.int32)
    lyric = np.array(tokenizer.lyric_ids(prompt), np.int32)
    timbre = self._checkpoint.silence[: self._checkpoint.dit.config.timbre_fix_frame]
    return {**self._reference.condition(text, lyric, timbre), "text_ids": text, "lyric_ids": lyric, "timbre_latents": timbre}

  def _inputs(self, frames: int, source: Floats) -> tuple[Floats, Floats, Floats]:
    """Noise, a context that begins with `source`, and a condition."""
    return normal(frames, frames), context_after(source, frames, self._checkpoint), self.condition(INSTRUMENTAL)["condition"]

  def dit(self, frames: int, kept: int, t: float, r: float) -> Tensors:
    x, context, condition = self._inputs(frames, seeded_latents(kept))
    given = {"x": x, "context": context, "condition": condition, "t": np.array(t, np.float32), "t_r": np.array(r, np.float32)}
    return given | {"velocity": self._reference.velocity(x, context, condition, t, r)}

  def sample(self, frames: int, kept: int) -> Tensors:
    source = seeded_latents(kept)
    noise, context, condition = self._inputs(frames, source)
    latents = self._reference.sample(noise, context, condition, source)
    repaint = {"source": source, "repaint_mask": context[:, -1]} if kept else {}
    return {"noise": noise, "context": context, "condition": condition, "latents": latents} | repaint

  def decode(self) -> Tensors:
    latents = seeded_latents(WINDOW_FRAMES)
    return {"latents": latents, "pcm": self._reference.decode(latents).T}

  def encode(self) -> Tensors:
    pcm = 0.2 * normal(2, 16 * FRAME_SAMPLES, CHANNELS)
    mean, scale = np.hsplit(self._reference.moments(pcm), 2)
    return {"pcm": pcm.T, "mean": mean, "scale": scale}


# The encoders come first: they are gone again before the DiT is loaded.
CASE_MAKERS: dict[str, Callable[[Oracle], Tensors]] = {
  "condition_instrumental": lambda oracle: oracle.condition(INSTRUMENTAL),
  "condition_lyrics": lambda oracle: oracle.condition(SUNG),
  "dit_375": lambda oracle: oracle.dit(375, 0, 1.0, 1.0),
  "dit_1000": lambda oracle: oracle.dit(1000, 300, 0.75, 0.75),
  "dit_t_r": lambda oracle: oracle.dit(41, 0, 0.5, 0.25),
  "sample_text2music": lambda oracle: oracle.sample(150, 0),
  "sample_repaint": lambda oracle: oracle.sample(301, 100),
  "vae_encode": Oracle.encode,
  "vae_decode": Oracle.decode,
}


def case_names(checkpoint: Checkpoint) -> list[str]:
  """diffusers leaves out the token that XL puts before its timbre frames, so it cannot judge that condition."""
  return [name for name in CASE_MAKERS if not (checkpoint.dit.config.is_xl and name.startswith("condition"))]


def make_cases(checkpoint: Checkpoint, folder: Path, names: Sequence[str]) -> None:
  """Compute the named cases in a child process, and save them in `folder`."""
  require_own_cases(folder, checkpoint.fingerprint)
  with isolated("evidence.reference.diffusers_model:DiffusersModel", checkpoint) as reference:
    oracle = Oracle(checkpoint, reference)
    for name in names:
      log.info("diffusers is computing %s", name)
      save_case(folder, name, CASE_MAKERS[name](oracle), checkpoint.fingerprint)
  log.info("the cases are saved; on a machine without PyTorch, run them with --cases %s", folder)


def training_case(checkpoint: Checkpoint, mlp: bool) -> Tensors:
  """A batch, a LoRA, and PEFT's loss and gradients for them. Each tensor has its batch axis."""
  lora = seeded_lora(checkpoint, LORA_RANK, LORA_ALPHA, mlp)
  examples = [seeded_example(checkpoint, *sizes) for sizes in TRAINING_BATCH]
  with isolated("evidence.reference.peft_model:PeftModel", checkpoint, lora) as reference:
    loss = reference.differentiate(examples)
    gradients = {f"{key}.grad": value for key, value in reference.gradients().items()}
  given = {f"{key}_{i}": getattr(each, key) for i, each in enumerate(examples) for key in ("clean", "noise", "t", "condition")}
  tensors = given | lora.factors | {"alpha": LORA_ALPHA, "loss": loss} | gradients
  return {key: np.asarray(value, np.float32)[None] for key, value in tensors.items()}


if __name__ == "__main__":
  miniature = locate(ModelChoice(MINIATURE))
  metadata = {"version": str(VERSION), "weights": miniature.fingerprint}
  for name, mlp in {"train": False, "train_mlp": True}.items():
    save_file(training_case(miniature, mlp), Path(sys.argv[1], f"{name}.safetensors"), metadata)
