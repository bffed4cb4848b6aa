"""The one pass that runs the frozen encoders. Its results are cached, and training reads nothing else of the clips."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.audio.files import read_audio
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput, Failure
from ace_tiny.progress import Progress
from ace_tiny.prompt import INSTRUMENTAL, Prompt
from ace_tiny.system.cache import cached, read_entry
from ace_tiny.system.files import cache_folder
from ace_tiny.training.dataset import Clip, Dataset
from ace_tiny.training.metadata import Tags
from ace_tiny.units import FRAME_RATE, SAMPLE_RATE, Floats

VERSION = 1  # of what is cached, and so a part of every key
SHORTEST_S = 1


@dataclass(frozen=True)
class CachedTensor:
  """Rows on the disk, so that the size of a data set costs no memory."""

  path: Path
  rows: int

  def read(self, start: int = 0, stop: int | None = None) -> Floats:
    if (entry := read_entry(self.path)) is None:
      raise Failure(f"The cache in {self.path.parent} lost a prepared clip. Check that its disk has room, and train again.")
    return safetensors.numpy.load(entry)["rows"][start:stop]


@dataclass(frozen=True)
class PreprocessedClip:
  name: str
  audio: str  # a hash of its file
  prompt: Prompt
  latents: CachedTensor
  condition: CachedTensor

  @property
  def sung(self) -> bool:
    return self.prompt.lyrics.casefold() != INSTRUMENTAL.casefold()


def digest(*parts: object) -> str:
  return hashlib.sha256(msgspec.json.encode([VERSION, *parts])).hexdigest()[:32]


class Preprocessor:
  """Latents and conditions are cached apart, so that a new caption encodes no audio. Drop this to free the encoders."""

  def __init__(self, engine: Engine, progress: Progress, guess: Callable[[Clip, str, CachedTensor], Tags] | None = None):
    self._engine, self._progress, self._guess, self.computed = engine, progress, guess, 0

  def clips(self, dataset: Dataset, crop_frames: int, caption: str | None) -> list[PreprocessedClip]:
    """A clip that cannot be read is named and skipped. `caption` is for those that have none."""
    prepared = []
    for done, clip in enumerate(dataset.clips):
      self._progress("preparing", done, len(dataset.clips))
      try:
        audio = _file_digest(clip.path)
        latents = self._cached(["latents", audio, self._engine.ops.precision], functools.partial(self._encode, clip.path))
      except BadInput as error:
        dataset.skip(clip.name, error)
        continue
      prompt = clip.prompt(self._guess(clip, audio, latents) if self._guess else {}, caption)
      prepared.append(PreprocessedClip(clip.name, audio, prompt, latents, self.condition(prompt, min(latents.rows, crop_frames))))
    if not prepared:
      raise BadInput(f"None of the {len(dataset.clips)} clips can be used, for the reasons above. Give whole audio files.")
    return prepared

  def condition(self, prompt: Prompt, frames: int) -> CachedTensor:
    """What `generate` is given for this prompt and length."""
    duration_s, tokenizer = frames / FRAME_RATE, self._engine.tokenizer
    key = ["condition", tokenizer.caption_ids(prompt, "text2music", duration_s), tokenizer.lyric_ids(prompt)]
    return self._cached(key, lambda: self._engine.condition(prompt, "text2music", duration_s))

  def _encode(self, path: Path) -> Floats:
    if len(pcm := read_audio(path)) < SHORTEST_S * SAMPLE_RATE:
      raise BadInput(f"{path} is shorter than {SHORTEST_S} s. Use a longer clip.")
    if not np.isfinite(latents := self._engine.encode(pcm)).all():
      raise BadInput(f"{path} has latents that are not finite. Lower its level, or use --precision fp32.")
    return latents

  def _cached(self, key: Sequence[object], compute: Callable[[], Floats]) -> CachedTensor:
    """The fingerprint covers the weights and the configs of all the networks."""
    path = cache_folder("training") / digest(self._engine.checkpoint.fingerprint, *key)

    def encoded() -> bytes:
      rows = np.ascontiguousarray(compute(), np.float32)
      self.computed += 1
      return safetensors.numpy.save({"rows": rows})

    return CachedTensor(path, len(safetensors.numpy.load(cached(path, encoded))["rows"]))


def _file_digest(path: Path) -> str:
  try:
    with path.open("rb") as file:
      return hashlib.file_digest(file, "sha256").hexdigest()
  except OSError as error:
    raise BadInput(f"Cannot read {path}: {error.strerror}. Check the name and its permissions.") from error
