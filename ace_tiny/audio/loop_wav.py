"""Writes the WAV files that game engines and samplers take: 16 bits, with a loop in a `smpl` chunk and markers in a `cue ` chunk.

libsndfile's Python binding has no call for either chunk, so they are packed here and added to what it writes.
"""

import io
import struct
from collections.abc import Mapping

import numpy as np
import soundfile

from ace_tiny.units import SAMPLE_RATE, Floats

MIDDLE_C = 60  # the note at which a sampler plays the sound unchanged
FORWARD, FOR_EVER = 0, 0


def loop_wav(pcm: Floats, *, loops: bool, markers: Mapping[str, int] | None = None, for_godot: bool = False) -> bytes:
  """The content of a file. One that `loops` does so from its first sample to its last. `markers` are samples, by label.

  The format names the last sample of a loop. Godot takes that for the one after the last, plays it, and goes on from the second.
  A loop that is `for_godot` therefore ends with its first sample again.
  """
  if loops and for_godot:
    pcm = np.concatenate([pcm, pcm[:1]])
  with io.BytesIO() as file:
    soundfile.write(file, pcm, SAMPLE_RATE, "PCM_16", format="WAV")
    body = file.getvalue()[8:]
  if loops:
    sampler = struct.pack("<9I", 0, 0, round(1e9 / SAMPLE_RATE), MIDDLE_C, 0, 0, 0, 1, 0)
    body += _chunk(b"smpl", sampler + struct.pack("<6I", 0, FORWARD, 0, len(pcm) - 1, 0, FOR_EVER))
  if markers:
    points = [struct.pack("<2I4s3I", number, at, b"data", 0, 0, at) for number, at in enumerate(markers.values(), 1)]
    labels = [_chunk(b"labl", struct.pack("<I", number) + label.encode() + b"\0") for number, label in enumerate(markers, 1)]
    body += _chunk(b"cue ", struct.pack("<I", len(points)) + b"".join(points)) + _chunk(b"LIST", b"adtl" + b"".join(labels))
  return _chunk(b"RIFF", body)


def _chunk(name: bytes, content: bytes) -> bytes:
  return name + struct.pack("<I", len(content)) + content + b"\0" * (len(content) % 2)
