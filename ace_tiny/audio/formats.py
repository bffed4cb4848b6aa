"""The audio formats that can be written, and the rates, channels and bitrates that each allows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from ace_tiny.errors import BadInput
from ace_tiny.units import CHANNELS, SAMPLE_RATE

FormatName = Literal["wav16", "wav24", "wav32", "flac", "ogg", "opus", "mp3"]

ANY_RATE = range(1000, 768_001)
MP3_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)

# What is taken for audio in a folder. A file that is named is read whatever its extension.
INPUT_SUFFIXES = (
  *(".aac", ".aif", ".aifc", ".aiff", ".ape", ".caf", ".flac", ".m4a", ".m4b", ".mka", ".mp2", ".mp3", ".mp4"),
  *(".oga", ".ogg", ".opus", ".w64", ".wav", ".weba", ".webm", ".wma", ".wv"),
)

MP3_DEFAULT_KBPS = 128  # as acestep.cpp
MPEG_1_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
MPEG_2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
OPUS_KBPS = (6, 256)  # for each channel
VORBIS_KBPS = (48, 60, 70, 80, 86, 96, 110, 120, 140, 160, 240)  # nominal, for each channel, at qualities 0 to 10
VORBIS_STEREO_KBPS = (64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 500)


class FileType(NamedTuple):
  """The fixed properties of one format."""

  suffix: str
  container: str  # this and the next in libsndfile's words
  subtype: str
  max_channels: int
  rates: range | tuple[int, ...]


FILE_TYPES: dict[FormatName, FileType] = {  # The first with a suffix is what that suffix means.
  "flac": FileType(".flac", "FLAC", "PCM_24", 8, range(1000, 655_351)),
  "wav24": FileType(".wav", "RF64", "PCM_24", 1024, ANY_RATE),
  "wav16": FileType(".wav", "WAV", "PCM_16", 1024, ANY_RATE),  # the classic header, which every reader knows
  "wav32": FileType(".wav", "RF64", "FLOAT", 1024, ANY_RATE),
  "ogg": FileType(".ogg", "OGG", "VORBIS", 255, range(8000, 192_001)),
  "opus": FileType(".opus", "OGG", "OPUS", 255, (8000, 12_000, 16_000, 24_000, 48_000)),
  "mp3": FileType(".mp3", "MP3", "MPEG_LAYER_III", 2, MP3_RATES),
}


@dataclass(frozen=True)
class AudioFormat:
  """A format with its settings. Making one that is not allowed raises BadInput."""

  name: FormatName
  bitrate_kbps: int | None = None
  rate: int = SAMPLE_RATE
  channels: int = CHANNELS

  def __post_init__(self) -> None:
    if self.name not in FILE_TYPES:
      raise BadInput(f"There is no audio format {self.name!r}. Use one of {', '.join(FILE_TYPES)}.")
    if self.rate not in self.kind.rates:
      raise BadInput(f"{self.name} cannot hold {self.rate} samples a second. Use {_choices(self.kind.rates)}.")
    if self.name == "flac" and self.rate > 65_535 and self.rate % 10:
      raise BadInput(f"flac cannot hold {self.rate} samples a second. Above 65535, use a multiple of 10.")
    if not 1 <= self.channels <= self.kind.max_channels:
      raise BadInput(f"{self.name} cannot hold {self.channels} channels. Use 1 to {self.kind.max_channels}.")

    if self.bitrate_kbps is None:
      return
    if not (scale := self._bitrates_kbps()):
      cause = "has a bitrate only at 44100 or 48000 Hz" if self.name == "ogg" else "is lossless, and has no bitrate to choose"
      raise BadInput(f"{self.name} {cause}. Leave the bitrate out, or write MP3 or Opus.")
    allowed = scale if self.name == "mp3" else range(scale[0], scale[-1] + 1)
    if self.bitrate_kbps not in allowed:
      raise BadInput(f"{self.name} at {self.rate} Hz has no bitrate of {self.bitrate_kbps} kbit/s. Use {_choices(allowed)}.")

  @classmethod
  def of(cls, path: Path, name: FormatName | None = None, bitrate_kbps: int | None = None) -> Self:
    """The format for a path, by its extension."""
    return cls(format_name_of(path, name), bitrate_kbps)

  @property
  def kind(self) -> FileType:
    return FILE_TYPES[self.name]

  @property
  def suffix(self) -> str:
    return self.kind.suffix

  @property
  def compression(self) -> float | None:
    """The bitrate as libsndfile's compression level, which runs from 0 for a codec's highest to 1 for its lowest."""
    scale, kbps = self._bitrates_kbps(), self.bitrate_kbps
    if self.name == "mp3":  # The level is truncated to whole kbit/s, and refuses its own end.
      return max(0.0, (scale[-1] - (kbps or MP3_DEFAULT_KBPS) - 0.5) / (scale[-1] - scale[0]))
    return None if kbps is None else float(np.interp(kbps, scale, np.linspace(1, 0, len(scale))))

  def _bitrates_kbps(self) -> tuple[int, ...]:
    match self.name:
      case "mp3":
        return MPEG_1_KBPS if self.rate >= 32_000 else MPEG_2_KBPS if self.rate >= 16_000 else MPEG_2_KBPS[:8]
      case "opus":
        return tuple(kbps * self.channels for kbps in OPUS_KBPS)
      case "ogg" if self.rate in (44_100, 48_000):
        return VORBIS_STEREO_KBPS if self.channels == 2 else tuple(kbps * self.channels for kbps in VORBIS_KBPS)
    return ()


def format_name_of(path: Path, name: FormatName | None = None) -> FormatName:
  """What the extension of `path` stands for. A `name` chooses among the formats with that extension."""
  fitting = [known for known, kind in FILE_TYPES.items() if kind.suffix == path.suffix.lower()]
  if not fitting:
    suffixes = dict.fromkeys(kind.suffix for kind in FILE_TYPES.values())
    raise BadInput(f"Cannot tell the format of {path} from its extension. End it with one of {', '.join(suffixes)}.")
  if name is not None and name not in fitting:
    raise BadInput(f"The format {name} does not go with the extension of {path}. Change one of them.")
  return name or fitting[0]


def _choices(values: range | tuple[int, ...]) -> str:
  return f"{values[0]} to {values[-1]}" if isinstance(values, range) else f"one of {', '.join(map(str, values))}"
