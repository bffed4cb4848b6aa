"""Judges a continuation against diffusers in FP32, since two sides that both round cannot judge each other."""

import functools
from importlib.metadata import version

import numpy as np
import safetensors.numpy
import torch

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.engine.tolerances import Stage, distance
from ace_tiny.system.cache import FileCache
from ace_tiny.units import FRAME_SAMPLES
from evidence.benchmarks.continuation.workload import DECODED, KEPT_FRAMES, Continuation, ContinuationInputs
from evidence.reference.diffusers_model import DiffusersModel
from evidence.seeded_inputs import CONTEXT_FRAMES

EXCERPT = range(440, 464)  # It spans the first join of each side's windows.


class Fp32Reference:
  """The continuation's latents in FP32, which are cached, and a decoder in FP32."""

  def __init__(self, checkpoint: Checkpoint):
    model = functools.partial(DiffusersModel, checkpoint, torch.float32, "cpu")
    inputs = ContinuationInputs(checkpoint)
    arrays = inputs.noise, inputs.context, inputs.condition, inputs.source
    cache, key = FileCache("references"), (checkpoint.fingerprint, version("diffusers"), arrays)
    if not (stored := cache.find(key)):
      stored = safetensors.numpy.save({"latents": np.ascontiguousarray(model().sample(*arrays))})
      cache.keep(key, stored)
    self._latents = safetensors.numpy.load(stored)["latents"]
    self._decoder = model()

  def errors(self, got: Continuation) -> dict[Stage, float]:
    """The relative RMSE of the new latents, and of their sound.

    The sound is held to a decode of the same latents, whose error an untrained decoder would multiply until it hid its own.
    """
    margin = CONTEXT_FRAMES * FRAME_SAMPLES
    want = self._decoder.decode(got.latents[EXCERPT.start - CONTEXT_FRAMES : EXCERPT.stop + CONTEXT_FRAMES])[margin:-margin]
    pcm = got.pcm[(EXCERPT.start - DECODED.start) * FRAME_SAMPLES :][: len(want)]
    return {"dit": distance(got.latents[KEPT_FRAMES:], self._latents[KEPT_FRAMES:]).rel_rmse, "vae": distance(pcm, want).rel_rmse}
