"""Stable Audio 3 as a back end, through diffusers' inpainting pipeline. It needs the `sa3` extra.

The pipeline takes its context as sound, and its latent frames are no whole number of 48 kHz samples. So the state is the
PCM itself. It also redraws the context, so each section is crossfaded from the last.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import soxr

from ace_tiny import __version__
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.kernels import devices
from ace_tiny.prompt import Prompt
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, SAMPLE_RATE, Floats
from composer.backends.base import GEOMETRY, Backend, BackendSpec, Progress
from composer.protocol.worker import Compose, Hello

INDEX = "model_index.json"
PACKAGES = ("torch", "diffusers", "transformers")
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
DEFAULT_PRECISIONS = {"cuda": "fp16", "cpu": "fp32"}
CROSSFADE_FRAMES = 12
HASHED_BYTES = 1 << 20


class StableAudioBackend(Backend):
  """Continues the music by inpainting all of a window that follows the kept audio."""

  geometry = msgspec.structs.replace(GEOMETRY, state_width=FRAME_SAMPLES * CHANNELS, lag_frames=CROSSFADE_FRAMES)

  def __init__(self, choice: ModelChoice):
    import torch
    from diffusers import StableAudio3InpaintPipeline

    self._folder = folder = Path(choice.model).expanduser()
    self._device = "cuda" if torch.cuda.is_available() else "cpu"
    self._precision = DEFAULT_PRECISIONS[self._device] if choice.precision == "auto" else choice.precision
    self._device_lock = devices.lock_device("CUDA") if self._device == "cuda" else None
    try:
      pipeline = StableAudio3InpaintPipeline.from_pretrained(
        folder, dtype=getattr(torch, DTYPES[self._precision]), use_safetensors=True, local_files_only=True
      )
    except (OSError, ValueError) as error:
      raise BadInput(f"Cannot load {folder} as Stable Audio 3: {error} Name a whole checkpoint in diffusers' layout.") from error
    self._pipeline: Any = pipeline.to(self._device)
    self._pipeline.set_progress_bar_config(disable=True)

  def prepare(self, hello: Hello, progress: Progress) -> None:
    if hello.reference is not None:
      raise BadInput("Stable Audio 3 takes no timbre. Leave out --ref-audio, or go on from the recording with --src-audio.")

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    given = request.source if request.prefix is None else request.prefix
    kept = np.zeros((0, CHANNELS), np.float32) if given is None else given.reshape(-1, CHANNELS)
    pcm = self._inpaint(kept, request, progress)

    # The two are nearly the same sound, so it is their amplitudes that must add up to one.
    old_share = np.minimum(np.arange(len(kept), 0, -1, dtype=np.float32) / (CROSSFADE_FRAMES * FRAME_SAMPLES), 1)[:, None]
    pcm[: len(kept)] = old_share * kept + (1 - old_share) * pcm[: len(kept)]
    start, stop = request.span(self.geometry)
    return pcm.reshape(request.window_frames, -1)[start : request.kept_frames], pcm[start * FRAME_SAMPLES : stop * FRAME_SAMPLES]

  def provenance(self) -> dict[str, str]:
    versions = {"ace_tiny": __version__} | {name: importlib.metadata.version(name) for name in PACKAGES}
    return {
      "backend": "sa3",
      "device": self._device.upper(),
      "precision": self._precision,
      "weights": _fingerprint(self._folder),
    } | versions

  def device_bytes(self) -> int:
    import torch

    return int(torch.cuda.memory_allocated()) if self._device == "cuda" else 0

  def _inpaint(self, kept: Floats, request: Compose, progress: Progress) -> Floats:
    import torch

    def on_step(*_: object) -> dict[str, Any]:
      progress("composing")
      return {}

    rate = self._pipeline.vae.config.sampling_rate
    samples = request.window_frames * FRAME_SAMPLES
    context = soxr.resample(np.pad(kept, ((0, samples - len(kept)), (0, 0))), SAMPLE_RATE, rate)
    progress("composing")
    (audio,) = self._pipeline(
      _text(request.prompt),
      duration=samples / SAMPLE_RATE,
      audio=torch.from_numpy(context.T.copy())[None],
      mask_start_seconds=len(kept) / SAMPLE_RATE,
      mask_end_seconds=samples / SAMPLE_RATE + 1,  # The pipeline rounds this down, and would keep the last frame silent.
      generator=torch.Generator().manual_seed(request.seed),
      callback_on_step_end=on_step,
      output_type="np",
    ).audios
    pcm: Floats = soxr.resample(audio.T, rate, SAMPLE_RATE)[:samples]
    return np.pad(pcm, ((0, samples - len(pcm)), (0, 0)), "edge")


def _text(prompt: Prompt) -> str:
  """The model has no inputs for tempo or key but its text, and none for lyrics."""
  return ", ".join(filter(None, (prompt.caption, f"{prompt.bpm} BPM" if prompt.bpm else None, prompt.keyscale)))


def _fingerprint(folder: Path) -> str:
  """A hash of the end of each weights file, which tells checkpoints apart without reading gigabytes."""
  digest = hashlib.sha256()
  for path in sorted(folder.rglob("*.safetensors")):
    with path.open("rb") as file:
      file.seek(max(0, path.stat().st_size - HASHED_BYTES))
      digest.update(file.read())
  return digest.hexdigest()[:32]


def fetch(spec: BackendSpec) -> str:
  """Refuse a choice that cannot load, and return the fingerprint of its weights."""
  spec.require_no_adapter()
  if not all(map(importlib.util.find_spec, PACKAGES)):
    raise BadInput("--composer sa3 needs PyTorch and diffusers. Install them with: pip install 'ace-tiny[sa3]'")
  if not os.path.isfile(Path(spec.choice.model).expanduser() / INDEX):  # noqa: PTH113 (pathlib raises for an overlong name)
    raise BadInput(
      f"--composer sa3 needs a folder with a {INDEX}, and {spec.choice.model} is not one. "
      "Convert Stable Audio 3 to diffusers' layout (see docs/how-to/play.md), and name the folder with --model."
    )
  if spec.choice.precision not in ("auto", *DTYPES):
    raise BadInput(f"--composer sa3 has no {spec.choice.precision}. Use one of: {', '.join(DTYPES)}.")
  try:
    return _fingerprint(Path(spec.choice.model).expanduser())
  except OSError as error:
    raise BadInput(f"Cannot read {error.filename}: {error.strerror}. Copy the checkpoint again.") from error


def load(spec: BackendSpec) -> StableAudioBackend:
  return StableAudioBackend(spec.choice)
