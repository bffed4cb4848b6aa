"""Reads and writes latent files: acestep.cpp's three formats, byte for byte, and safetensors.

Raw is frames of 64 little-endian floats. NAC8 and NAC4 are their magic and a uint32 count, then for each frame a float16 scale
and 64 integers up to ±127 or ±7. NAC4 packs two to a byte, the even channel in the low nibble.
"""

import json
import struct
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy

from ace_tiny.errors import BadInput, Failure, Setting, TooLong
from ace_tiny.system.files import writing
from ace_tiny.units import FRAME_RATE, LATENT_CHANNELS, Floats

LatentFormat = Literal["vae", "nac8", "nac4", "safetensors"]

SUFFIXES: dict[str, LatentFormat] = {
  ".vae": "vae",
  ".latent": "vae",
  ".nac8": "nac8",
  ".nac4": "nac4",
  ".safetensors": "safetensors",
}
MAX_FRAMES = 600 * FRAME_RATE
MAX_VALUE = 65504.0  # The largest float16. Real latents are within a few tens, so more is a file of something else.
RAW_FRAME_BYTES = 4 * LATENT_CHANNELS
MAX_HEADER_BYTES = 1 << 16
NAC_HEADER = struct.Struct("<4sI")
NAC_STEPS = {b"NAC8": 127, b"NAC4": 7}
NAC_FRAMES = {
  b"NAC8": np.dtype([("scale", "<f2"), ("steps", "i1", LATENT_CHANNELS)]),
  b"NAC4": np.dtype([("scale", "<f2"), ("steps", "i1", LATENT_CHANNELS // 2)]),
}
METADATA = {"format": "ace-tiny latents", "version": "1"}
CURE = "Use a whole .vae, .nac8, .nac4 or .safetensors file of latents."


def is_latent_file(path: Path) -> bool:
  return path.suffix.lower() in SUFFIXES


def require_latent_output(path: Path) -> None:
  """Refuse an output whose extension names no format, before the long work that would fill it."""
  if not is_latent_file(path):
    raise BadInput(f"Cannot tell the format of {path} from its extension. End it with one of {', '.join(SUFFIXES)}.")


def write_latents(latents: Floats, path: Path) -> None:
  """In the format that the extension names, or else as safetensors."""
  with writing(path) as scratch:
    scratch.write_bytes(latent_bytes(latents, SUFFIXES.get(path.suffix.lower(), "safetensors")))


def latent_bytes(latents: Floats, format: LatentFormat) -> bytes:
  latents = np.ascontiguousarray(latents, "<f4")
  if not _in_range(latents):
    raise Failure("The model gave latents that are not finite, or far out of range. Try ", Setting("precision", "fp32"), ".")
  match format:
    case "vae":
      return latents.tobytes()
    case "safetensors":
      return safetensors.numpy.save({"latents": latents}, METADATA)
  return _to_nac(latents, format.upper().encode())


def read_latents(source: Path | bytes, *, max_frames: int = MAX_FRAMES, name: str | None = None) -> Floats:
  """[frames, 64]. The content tells the format, whatever the extension."""
  name = name or (str(source) if isinstance(source, Path) else "the latent file")
  too_long = TooLong(f"{name} is longer than the limit of {max_frames / FRAME_RATE:g} s. Use a shorter piece.")
  max_bytes = max_frames * RAW_FRAME_BYTES + MAX_HEADER_BYTES
  try:
    data = _first_bytes(source, max_bytes + 1) if isinstance(source, Path) else source
    if len(data) > max_bytes:
      raise too_long
    latents = _parse(data)
  except OSError as error:
    raise BadInput(f"Cannot read {name}: {error.strerror}. Check the name and its permissions.") from error
  except (ValueError, safetensors.SafetensorError) as error:
    raise BadInput(f"Cannot read {name} as latents: {error}. {CURE}") from error
  if len(latents) > max_frames:
    raise too_long
  return latents


def _first_bytes(path: Path, count: int) -> bytes:
  with path.open("rb") as file:
    return file.read(count)


def _parse(data: bytes) -> Floats:
  with np.errstate(all="ignore"):
    if data[:4] in NAC_STEPS:
      latents = _from_nac(data)
    elif data[4:10] == b'\0\0\0\0{"':  # the high half of the header's length, and its first characters
      latents = _from_safetensors(data)
    elif len(data) % RAW_FRAME_BYTES:
      raise ValueError(f"it has no known header, and {len(data)} bytes are not whole frames of {RAW_FRAME_BYTES}")
    else:
      latents = np.frombuffer(data, "<f4").reshape(-1, LATENT_CHANNELS).astype(np.float32)
  if not len(latents):
    raise ValueError("it holds no frames")
  if not _in_range(latents):
    raise ValueError("some values are not finite, or far out of range")
  return latents


def _in_range(latents: Floats) -> bool:
  return bool((np.abs(latents) <= MAX_VALUE).all())


def _to_nac(latents: Floats, magic: bytes) -> bytes:
  # Each operation is acestep.cpp's, in float32, since another order would round some steps the other way.
  max_step, peak = np.float32(NAC_STEPS[magic]), np.abs(latents).max(axis=1, keepdims=True)
  with np.errstate(all="ignore"):
    scaled = np.nan_to_num(latents * (max_step / peak), posinf=0, neginf=0).astype(np.float64)
  steps = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int8)  # Halves go away from zero.
  frames = np.empty(len(latents), NAC_FRAMES[magic])
  frames["scale"] = peak[:, 0] / max_step
  frames["steps"] = steps if magic == b"NAC8" else steps[:, ::2] & 0xF | steps[:, 1::2] << 4
  return NAC_HEADER.pack(magic, len(frames)) + frames.tobytes()


def _from_nac(data: bytes) -> Floats:
  if len(data) < NAC_HEADER.size:
    raise ValueError("its header is cut short")
  magic, count = NAC_HEADER.unpack_from(data)
  if len(data) != (size := NAC_HEADER.size + count * NAC_FRAMES[magic].itemsize):
    raise ValueError(f"its header counts {count} frames, which take {size} bytes, and it has {len(data)}")
  frames = np.frombuffer(data, NAC_FRAMES[magic], offset=NAC_HEADER.size)
  steps = frames["steps"]
  if magic == b"NAC4":
    steps = np.stack([steps << 4 >> 4, steps >> 4], axis=2).reshape(-1, LATENT_CHANNELS)
  return np.asarray(steps * frames["scale"].astype(np.float32)[:, None])


def _from_safetensors(data: bytes) -> Floats:
  tensor = dict(safetensors.deserialize(data)).get("latents")
  metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
  if metadata.get("format") == METADATA["format"] and (version := metadata.get("version")) != METADATA["version"]:
    raise BadInput(f"These are latents of version {version!r:.20}, and this reads {METADATA['version']}. Upgrade ace-tiny.")
  if tensor is None or tensor["dtype"] != "F32" or tensor["shape"][1:] != [LATENT_CHANNELS]:
    raise ValueError(f"it has no F32 tensor `latents` of shape [frames, {LATENT_CHANNELS}]")
  return np.frombuffer(tensor["data"], "<f4").reshape(-1, LATENT_CHANNELS).astype(np.float32)
