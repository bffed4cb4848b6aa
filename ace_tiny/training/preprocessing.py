"""Encodes and auto-tags the clips once, and caches the results. Training reads nothing else of the clips."""

import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.key import estimate_key
from ace_tiny.audio.files import read_audio
from ace_tiny.checkpoint.locate import locate_planner, names
from ace_tiny.checkpoint.published import PLANNER
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput, Failure, as_flag
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import Progress, no_progress
from ace_tiny.prompt import BPM_RANGE, INSTRUMENTAL, Prompt
from ace_tiny.request import Request
from ace_tiny.system.cache import cached, read_entry
from ace_tiny.system.cache_limits import held_folder
from ace_tiny.training.dataset import MIN_CLIP_S, Clip, Dataset
from ace_tiny.training.metadata import Tags
from ace_tiny.units import FRAME_RATE, SAMPLE_RATE, Floats

log = logging.getLogger(__name__)

VERSION = 1  # of what is cached, and so a part of every key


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
  """A clip's latents and condition, in the cache."""

  name: str
  audio: str  # a hash of its file
  prompt: Prompt
  latents: CachedTensor
  condition: CachedTensor

  @property
  def sung(self) -> bool:
    return self.prompt.lyrics.casefold() != INSTRUMENTAL.casefold()


def digest(*parts: object) -> str:
  """A cache key, or the identity of a data set."""
  return hashlib.sha256(msgspec.json.encode([VERSION, *parts])).hexdigest()[:32]


@dataclass(eq=False)
class Preprocessor:
  """Runs the frozen encoders. Latents and conditions are cached apart, so that a new caption encodes no audio."""

  engine: Engine  # Drop this object to free its encoders.
  progress: Progress
  planner_name: str = ""  # of the one that guesses tags. "" is the default.
  computed: int = 0  # results that the cache lacked

  def clips(self, dataset: Dataset, crop_frames: int, caption: str | None, auto_tag: bool = False) -> list[PreprocessedClip]:
    """Preprocesses a data set. A clip that cannot be read is named and skipped. `caption` is for those that have none."""
    prepared = []
    for clip, audio, latents, report in self._encoded(dataset, "preparing"):
      guesses = self.guess_tags(clip, audio, latents, report) if auto_tag else {}
      prompt = clip.prompt(guesses, caption)
      condition = self.condition(prompt, min(latents.rows, crop_frames))
      prepared.append(PreprocessedClip(clip.name, audio, prompt, latents, condition))
    if not prepared:
      raise BadInput(f"None of the {len(dataset.clips)} clips can be used, for the reasons above. Give whole audio files.")
    return prepared

  def guesses(self, dataset: Dataset) -> Iterator[tuple[Clip, Tags]]:
    """What `clips` would guess of each clip, for someone to read and correct first."""
    for clip, audio, latents, report in self._encoded(dataset, "tagging"):
      yield clip, self.guess_tags(clip, audio, latents, report)

  def _encoded(self, dataset: Dataset, stage: str) -> Iterator[tuple[Clip, str, CachedTensor, Progress]]:
    """Each clip that can be read, with the hash of its file, its latents, and a `Progress` for further work on it."""
    for done, clip in enumerate(dataset.clips):

      def report(*_: object, done: int = done) -> None:
        self.progress(stage, done, len(dataset.clips))

      report()
      try:
        audio = _file_digest(clip.path)
        encode = functools.partial(self._encode, clip.path, report)
        latents = self._cached_tensor(["latents", audio, self.engine.ops.precision], encode)
      except BadInput as error:
        dataset.skip(clip.name, error.worded(as_flag))
        continue
      yield clip, audio, latents, report

  def condition(self, prompt: Prompt, frames: int) -> CachedTensor:
    """The condition that `generate` builds for this prompt and length."""
    duration_s = frames / FRAME_RATE
    tokenizer = self.engine.tokenizer
    key = ["condition", tokenizer.caption_ids(prompt, "text2music", duration_s), tokenizer.lyric_ids(prompt)]
    return self._cached_tensor(key, lambda: self.engine.condition(prompt, "text2music", duration_s))

  def guess_tags(self, clip: Clip, audio: str, latents: CachedTensor, progress: Progress = no_progress) -> Tags:
    """Guesses the tempo and the key by analysis, and the rest by the planner. `audio` is the hash of the clip's file.

    Each source is asked only if the clip lacks something that it could give.
    """
    guesses: Tags = {}
    if not {"caption", "lyrics"} <= clip.tags.keys() and self._has_planner:
      key = ["understood", audio, self.engine.checkpoint.fingerprint, self.planner_name]
      guesses |= self._cached_tags(key, lambda: self._understood(latents, progress))
    if not {"bpm", "keyscale"} <= clip.tags.keys():
      guesses |= self._cached_tags(["analysed", audio], lambda: _analysed(clip))
    log.info("%s is tagged %.300s", clip.name, {name: value for name, value in guesses.items() if name not in clip.tags})
    return guesses

  @functools.cached_property
  def _has_planner(self) -> bool:
    if not (found := bool(self.planner_name or names(self.engine.choice)[PLANNER.key])):
      log.warning("This model has no planner to write captions and lyrics, so only tempos and keys are guessed.")
    return found

  @functools.cached_property
  def _planner(self) -> Planner:
    return Planner(locate_planner(self.engine.choice, self.planner_name), self.engine.choice)

  def _understood(self, latents: CachedTensor, progress: Progress) -> Tags:
    """The planner's description, without its tempo and key: it always names some, and analysis can say that there are none."""
    described = self._planner.understand(self.engine.audio_codes.tokenize(latents.read(), progress), Request(seed=0), progress)
    tags = {
      "caption": described.caption,
      "lyrics": described.lyrics,
      "language": described.vocal_language,
      "timesignature": described.timesignature,
    }
    return {name: value for name, value in tags.items() if value.strip()}

  def _encode(self, path: Path, progress: Progress) -> Floats:
    pcm = read_audio(path)
    if len(pcm) < MIN_CLIP_S * SAMPLE_RATE:
      raise BadInput(f"{path} is shorter than {MIN_CLIP_S} s. Use a longer clip.")
    latents = self.engine.encode(pcm, progress)
    if not np.isfinite(latents).all():
      raise BadInput(f"{path} has latents that are not finite. Lower its level, or use --precision fp32.")
    return latents

  def _cached_tensor(self, key: Sequence[object], compute: Callable[[], Floats]) -> CachedTensor:
    """The fingerprint covers the weights and the configs of all the networks."""
    path = held_folder("training") / digest(self.engine.checkpoint.fingerprint, *key)
    entry = self._cached(path, lambda: safetensors.numpy.save({"rows": np.ascontiguousarray(compute(), np.float32)}))
    return CachedTensor(path, len(safetensors.numpy.load(entry)["rows"]))

  def _cached_tags(self, key: Sequence[object], compute: Callable[[], Tags]) -> Tags:
    entry = self._cached(held_folder("training") / digest(*key), lambda: msgspec.json.encode(compute()))
    return msgspec.json.decode(entry, type=Tags)

  def _cached(self, path: Path, compute: Callable[[], bytes]) -> bytes:
    def counted() -> bytes:
      entry = compute()
      self.computed += 1
      return entry

    return cached(path, counted)


def _file_digest(path: Path) -> str:
  try:
    with path.open("rb") as file:
      return hashlib.file_digest(file, "sha256").hexdigest()
  except OSError as error:
    raise BadInput(f"Cannot read {path}: {error.strerror}. Check the name and its permissions.") from error


def _analysed(clip: Clip) -> Tags:
  """The tempo and the key, but only those that the analysis is sure of."""
  pcm = read_audio(clip.path)
  grid = track_beats(pcm)
  key = estimate_key(pcm)
  bpm = round(grid.bpm or 0)
  tempo = {"bpm": bpm} if grid.sure and BPM_RANGE[0] <= bpm <= BPM_RANGE[1] else {}
  return {**tempo, "keyscale": key.name} if key.sure else tempo
