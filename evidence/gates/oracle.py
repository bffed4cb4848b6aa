"""Reference cases for any checkpoint, computed by diffusers in FP32."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.tokenizer import Tokenizer
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, Floats
from evidence import seeded_inputs
from evidence.gates.cases import read_cases, save_case
from evidence.gates.limits import Array
from evidence.seeded_inputs import INSTRUMENTAL, SUNG, WINDOW_FRAMES, context_after, normal
from evidence.subprocess_proxy import Proxy, isolated

log = logging.getLogger(__name__)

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
    x, context, condition = self._inputs(frames, seeded_inputs.latents(kept))
    given = {"x": x, "context": context, "condition": condition, "t": np.array(t, np.float32), "t_r": np.array(r, np.float32)}
    return given | {"velocity": self._reference.velocity(x, context, condition, t, r)}

  def sample(self, frames: int, kept: int) -> Tensors:
    source = seeded_inputs.latents(kept)
    noise, context, condition = self._inputs(frames, source)
    latents = self._reference.sample(noise, context, condition, source)
    repaint = {"source": source, "repaint_mask": context[:, -1]} if kept else {}
    return {"noise": noise, "context": context, "condition": condition, "latents": latents} | repaint

  def decode(self) -> Tensors:
    latents = seeded_inputs.latents(WINDOW_FRAMES)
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
  if any(case.weights != checkpoint.fingerprint for case in read_cases(folder)):
    raise BadInput(f"{folder} holds files that are not cases of these weights. Give --save-cases an empty folder.")
  with isolated("evidence.reference.diffusers_model:DiffusersModel", checkpoint) as reference:
    oracle = Oracle(checkpoint, reference)
    for name in names:
      log.info("diffusers is computing %s", name)
      save_case(folder, name, CASE_MAKERS[name](oracle), checkpoint.fingerprint)
  log.info("the cases are saved; on a machine without PyTorch, run them with --cases %s", folder)
