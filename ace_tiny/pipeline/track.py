"""One result of a request: its latents, and their forms as sound, files, timed lyrics and a notebook's player."""

import base64
import contextlib
import html
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ace_tiny.audio.files import AudioWriter, audio_bytes
from ace_tiny.audio.formats import AudioFormat, format_name_of
from ace_tiny.audio.levels import limited, normalized
from ace_tiny.engine.dit_input import DitInput
from ace_tiny.errors import BadInput, Failure, Setting
from ace_tiny.pipeline import sa3
from ace_tiny.pipeline.lrc import timed_lyrics
from ace_tiny.pipeline.source_audio import SourceLayout, is_pcm
from ace_tiny.progress import Progress
from ace_tiny.request import Request
from ace_tiny.request_files import request_json
from ace_tiny.sampling.repaint import crossfade_region
from ace_tiny.system.files import move_aside, require_writable, sidecar_path, writing
from ace_tiny.units import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine


CROSSFADE_S = 0.05  # at a repaint strength of 0
NOTEBOOK_FORMAT = AudioFormat("mp3", 192)  # Every browser plays it, and it adds only 2 MB a minute to the notebook.


def file_format(request: Request, path: Path | None = None, bitrate_kbps: int | None = None) -> AudioFormat:
  """A file's extension picks the format. The request then gives the depth of a WAV, or the bitrate of an MP3."""
  name = format_name_of(path) if path else request.output_format
  if name == "wav24" and request.output_format != "mp3":
    name = request.output_format
  return AudioFormat(name, bitrate_kbps or (request.mp3_bitrate if name == "mp3" else None))


def lrc_path(path: Path) -> Path:
  """Where players look for the lyrics of an audio file."""
  return path.with_suffix(".lrc")


def _has_timed_lyrics(path: Path) -> bool:
  """Whether the track that is there now was saved with its LRC. Any other such file is the user's own."""
  try:
    return msgspec.json.decode(sidecar_path(path).read_bytes(), type=dict).get("lrc") is True
  except (OSError, msgspec.DecodeError):
    return False


class Track:
  """One result of a request. Each method decodes the latents afresh."""

  request: Request  # resolved, with this track's own seed
  latents: Floats  # [frames, 64], or Stable Audio 3's own [latents, 256]

  def __init__(
    self,
    request: Request,
    latents: Floats,
    engine: "Engine | sa3.WindowDecoder",
    layout: SourceLayout,
    source: Floats | None,
    progress: Progress,
    inputs: DitInput | None = None,
  ):
    self.request = request
    self.latents = latents
    self._engine = engine
    self._layout = layout
    self._progress = progress
    self._inputs = inputs  # None for latents that were not sampled here
    self._original = source if layout.region and source is not None and is_pcm(source) else None

  @property
  def seconds(self) -> float:
    return self._layout.frames / FRAME_RATE

  def __repr__(self) -> str:
    return f"<Track of {self.seconds:g} s, seed {self.request.seed}: {self.request.caption!r:.80}>"

  def _repr_html_(self) -> str:
    """A player, which a notebook shows for a track. The sound is inside it, so it is saved with the notebook."""
    sound = base64.b64encode(audio_bytes(self._blocks(raw=False), NOTEBOOK_FORMAT)).decode()
    label = html.escape(f"{self.request.caption} (seed {self.request.seed})")
    return f'<figure><audio controls src="data:audio/mpeg;base64,{sound}"></audio><figcaption>{label}</figcaption></figure>'

  def pcm(self) -> Floats:
    """48 kHz stereo, as [samples, 2]."""
    return np.concatenate(list(self._blocks(raw=self.request.output_format == "wav32")))

  def encoded(self) -> bytes:
    """A file in the request's `output_format`."""
    return audio_bytes(self._blocks(raw=self.request.output_format == "wav32"), file_format(self.request))

  def lrc(self) -> str:
    """The lyrics as LRC, with the time at which each line begins."""
    if isinstance(self._engine, sa3.WindowDecoder):
      raise BadInput(sa3.NO_LYRICS)
    assert self._inputs
    self._progress("timing the lyrics", 0, 0)
    return timed_lyrics(self._engine, self.request, self._inputs, self.latents)

  def save(self, path: str | os.PathLike[str], *, bitrate_kbps: int | None = None) -> None:
    """Write the audio, and the request beside it with `.json` added to the name. If that asks for `lrc`, also `song.lrc`.

    An earlier pair is moved aside, as `song.old-1.flac` and `song.old-1.flac.json`. A failure leaves it as it was.
    """
    path = Path(path)
    audio_format = file_format(self.request, path, bitrate_kbps)
    writer = AudioWriter(path, audio_format, keep_earlier=True)
    require_writable(sidecar_path(path))
    outdates_lrc = not self.request.lrc and _has_timed_lyrics(path)
    with contextlib.ExitStack() as outputs:
      if self.request.lrc:
        require_writable(lrc_path(path))
        outputs.enter_context(writing(lrc_path(path))).write_bytes(self.lrc().encode())
      outputs.enter_context(writing(sidecar_path(path))).write_bytes(request_json(self.request))
      with writer:
        for block in self._blocks(raw=audio_format.name == "wav32"):
          writer.write(block)
    if outdates_lrc:
      move_aside(lrc_path(path))

  def _blocks(self, raw: bool) -> Iterator[Floats]:
    """Floats cannot clip, so a file of them is `raw`."""
    peak_clip = None if raw else self.request.peak_clip
    limit = not raw and peak_clip is None
    blocks = self._decoded(0, self._layout.frames, limit) if self._original is None else self._spliced(self._original, limit)
    return blocks if peak_clip is None else normalized(blocks, peak_clip)

  def _decoded(self, start: int, stop: int, limit: bool) -> Iterator[Floats]:
    blocks = self._checked_blocks(start, stop)
    return limited(blocks) if limit else blocks

  def _checked_blocks(self, start: int, stop: int) -> Iterator[Floats]:
    samples = 0
    self._progress("decoding", 0, stop - start)
    for block in self._engine.decode(self.latents, start, stop):
      if not np.isfinite(block).all():
        used, cure = Setting("precision", self._engine.ops.precision), Setting("precision", "fp32")
        raise Failure("The model gave non-finite audio at ", used, ". Try ", cure, ".")
      samples += len(block)
      self._progress("decoding", samples // FRAME_SAMPLES, stop - start)
      yield block

  def _spliced(self, source: Floats, limit: bool) -> Iterator[Floats]:
    """Only the region and its crossfades are decoded. All else is the source's own samples, which no limiter touches."""
    original = self._layout.placed_pcm(source)
    start, stop = self._layout.region or (0, self._layout.frames)
    fade = round(CROSSFADE_S * (1 - self.request.repaint_strength) * SAMPLE_RATE)
    margin = -(-fade // FRAME_SAMPLES)
    first, last = max(0, start - margin), min(self._layout.frames, stop + margin)

    at = first * FRAME_SAMPLES
    yield original[:at]
    for block in self._decoded(first, last, limit):
      old = original[at : at + len(block)]
      yield crossfade_region(
        block, old, start * FRAME_SAMPLES, stop * FRAME_SAMPLES, fade, at, self._layout.frames * FRAME_SAMPLES
      )
      at += len(block)
    yield original[at:]
