"""A clip, which is one section of banked music, and the file that holds it.

The file is safetensors. Its metadata describes the clip, so that a bank opens without reading any sound. The description holds
a checksum of the tensors and the clip is named for a digest of the description, so damage anywhere is noticed.
"""

import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import CHROMA_RATE, Key, chroma
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.protocol.worker import Geometry

FORMAT, VERSION = "ace-tiny bank", "1"
FULL_SCALE = 32767  # The sound is stored in 16 bits, scaled to its peak: reading it must take only a small part of a beat.
BYTES_PER_S = 2 * CHANNELS * SAMPLE_RATE + 10_000  # the sound, and about what its latents add

# A beat is marked 15 ms after its attack, so a join fades over just before that: one attack is heard whole, the other not at all.
PRE_ROLL_SAMPLES = SAMPLE_RATE * 35 // 1000
FADE_SAMPLES = SAMPLE_RATE * 20 // 1000
FREE_FADE_SAMPLES = SAMPLE_RATE // 2  # Music with no beat has no attack to hide a join.
FREE_BAR_SAMPLES = 2 * SAMPLE_RATE  # how far apart the places are at which it may be joined


class Clip(msgspec.Struct, frozen=True, kw_only=True):
  """What is known of a clip without reading its sound. Times count from its first sample."""

  id: str = ""  # the digest of the other fields as they are stored
  role: str
  geometry: Geometry
  provenance: dict[str, str]
  frames: int  # of sound
  grid: BeatGrid
  key: Key
  gain_db: float
  bpm: int | None  # These two are what was asked for.
  keyscale: str | None
  bars: tuple[int, ...]  # the samples at which it may be entered or left
  harmony: bytes  # twelve pitch classes for what comes before the first bar, and then for each bar
  after: str  # the digest of the latents that it goes on from. It is the `before` of the clip that it follows with no seam.
  before: str
  peak: float = 1.0
  checksum: int = 0

  @property
  def samples(self) -> int:
    return self.frames * self.geometry.frame_samples

  @property
  def seconds(self) -> float:
    return self.samples / SAMPLE_RATE

  @property
  def fade_samples(self) -> int:
    """How long a join into it takes."""
    return FADE_SAMPLES if self.grid.sure else FREE_FADE_SAMPLES

  def harmony_before(self, bar: int) -> NDArray[np.float64]:
    """The pitch classes that lead up to a bar, as a unit vector. The bar may be one past the last."""
    return np.frombuffer(self.harmony, np.uint8, 12, 12 * bar) / 255


@dataclass(frozen=True)
class Sound:
  """A clip's content. Row 0 lies under the first frame of the PCM, and the rows run the back end's lag past its end."""

  pcm: Floats
  rows: Floats
  lead: Floats  # the rows before it, as far back as a prefix reaches

  def rows_before(self, frame: int, frames: int) -> Floats:
    """The last `frames` rows before `frame`, or as many as there are."""
    return np.concatenate([self.lead, self.rows[:frame]])[-frames:]


def shifted(grid: BeatGrid, by_s: float) -> BeatGrid:
  """The same beats on another clock."""
  return msgspec.structs.replace(grid, beats_s=tuple(round(t_s + by_s, 6) for t_s in grid.beats_s))


def bar_samples(grid: BeatGrid, samples: int) -> tuple[int, ...]:
  """The downbeats that have room for a join, or evenly spaced places if none was found. Even an unsure one is the best guess."""
  places = [round(t_s * SAMPLE_RATE) for t_s in grid.downbeats_s] or range(PRE_ROLL_SAMPLES, samples, FREE_BAR_SAMPLES)
  return tuple(place for place in places if PRE_ROLL_SAMPLES <= place <= samples)


def harmony_of(pcm: Floats, bars: tuple[int, ...]) -> bytes:
  """The `harmony` of a clip."""
  parts = np.split(chroma(pcm).whole, [bar * CHROMA_RATE // SAMPLE_RATE for bar in bars])
  classes = np.array([part.sum(axis=0) for part in parts])
  return bytes(np.rint(255 * classes / (np.linalg.norm(classes, axis=1, keepdims=True) + 1e-9)).astype(np.uint8).tobytes())


def digest(content: bytes) -> str:
  return hashlib.sha256(content).hexdigest()[:24]


def to_bytes(clip: Clip, sound: Sound) -> tuple[Clip, bytes]:
  """The clip with its id, and the content of its file."""
  peak = float(np.abs(sound.pcm).max(initial=1e-9))
  tensors = {
    "pcm": np.rint(sound.pcm * (FULL_SCALE / peak)).astype(np.int16),
    "rows": np.ascontiguousarray(sound.rows),
    "lead": np.ascontiguousarray(sound.lead),
  }
  clip = msgspec.structs.replace(clip, id="", peak=peak, checksum=_checksum(tensors))
  description = msgspec.json.encode(clip)
  content = safetensors.numpy.save(tensors, {"format": FORMAT, "version": VERSION, "clip": description.decode()})
  return msgspec.structs.replace(clip, id=digest(description)), content


def read_clip(path: Path) -> Clip | None:
  """A file's description, or None if it is gone, cut short, or of another version."""
  try:
    with safetensors.safe_open(path, "numpy") as file:
      metadata = file.metadata() or {}
    if (metadata.get("format"), metadata.get("version")) != (FORMAT, VERSION):
      return None
    description = metadata["clip"].encode()
    return msgspec.structs.replace(msgspec.json.decode(description, type=Clip), id=digest(description))
  except (OSError, KeyError, safetensors.SafetensorError, msgspec.DecodeError):
    return None


def read_sound(clip: Clip, content: bytes) -> Sound | None:
  """The sound in a file's content, or None if it is not what the clip describes."""
  try:
    tensors = safetensors.numpy.load(content)
  except (safetensors.SafetensorError, KeyError):
    return None
  if _checksum(tensors) != clip.checksum:
    return None
  return Sound(np.multiply(tensors["pcm"], clip.peak / FULL_SCALE, dtype=np.float32), tensors["rows"], tensors["lead"])


def _checksum(tensors: dict[str, NDArray[np.generic]]) -> int:
  checksum = 0
  for name, tensor in sorted(tensors.items()):
    checksum = zlib.crc32(tensor.data, zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), checksum))
  return checksum
