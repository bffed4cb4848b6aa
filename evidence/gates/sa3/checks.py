"""Runs Stable Audio 3's cases through the calls that playing and `generate` make."""

import functools
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from ace_tiny.engine.sa3.denoiser import Condition, build_context
from ace_tiny.engine.sa3.engine import StableAudioEngine
from ace_tiny.sampling.sa3 import Schedule, schedule
from ace_tiny.units import Floats
from evidence.gates.cases import Case
from evidence.gates.checks import Output, judged, kind_of
from evidence.gates.outcome import CaseResult
from evidence.gates.sa3.oracle import PCM_STEP, seeded_pcm


def _condition(engine: StableAudioEngine, case: Case) -> Iterator[Output]:
  """The text's rows are also judged alone, since padding is most of the whole."""
  text, want, tokens = case["text"].tobytes().decode(), case["condition"], len(case["ids"])
  yield Output("ids", "ids", np.array(engine.conditioner.tokenizer.encode(text)), case["ids"])
  rows = engine.condition(text, float(case["duration"])).rows
  yield Output("text", "encoder", rows[:tokens], want[:tokens])
  yield Output("condition", "encoder", rows, want)


def _schedule(engine: StableAudioEngine, case: Case) -> Iterator[Output]:
  kinds = msgspec.json.decode(case["options"].tobytes(), type=list[Schedule])
  for options, want in zip(kinds, case["times"], strict=True):
    times = schedule(options, len(want) - 1, engine.config.frames_in(float(case["duration"])))
    yield Output(type(options).__name__, "encoder", np.array(times), want)


def _dit(engine: StableAudioEngine, case: Case) -> Iterator[Output]:
  rows = case["condition"]
  [velocity] = engine.denoiser.velocities(build_context(case["source"], case["kept"]), [Condition(rows, rows[-1], 0)])
  yield Output("velocity", "dit", velocity(case["x"], float(case["t"])), case["velocity"])


def _encode(engine: StableAudioEngine, case: Case) -> Iterator[Output]:
  yield Output("latents", "vae", engine.codec.encode(seeded_pcm(int(case["seed"]), int(case["samples"]))), case["latents"])


def _audio(engine: StableAudioEngine, case: Case, latents: Floats) -> Iterator[Output]:
  yield Output("pcm", "vae", np.concatenate(list(engine.codec.decode(latents)))[::PCM_STEP], case["pcm"])


def _end_to_end(engine: StableAudioEngine, case: Case) -> Iterator[Output]:
  seed, kept, frames = int(case["seed"]), int(case["kept"]), len(case["latents"])
  frame_samples = engine.config.autoencoder.frame_samples
  source = np.pad(seeded_pcm(seed, kept * frame_samples), ((0, (frames - kept) * frame_samples), (0, 0)))
  window = engine.window(frames, engine.codec.encode(source)[:kept] if kept else None)
  condition = engine.condition(case["text"].tobytes().decode(), float(case["duration"]))
  sampling = replace(engine.config.sampling, steps=int(case["steps"]))
  latents = engine.compose(condition, window, engine.noise(seed), sampling=sampling)
  yield Output("latents", "dit", latents[kept:], case["latents"][kept:])
  yield from _audio(engine, case, latents)


# By how a case's name begins, from the model's first stage to its last.
CHECKS: dict[str, Callable[[StableAudioEngine, Case], Iterator[Output]]] = {
  "condition": _condition,
  "schedule": _schedule,
  "dit": _dit,
  "vae_encode": _encode,
  "vae_decode": lambda engine, case: _audio(engine, case, case["latents"]),
  "e2e": _end_to_end,
}


def run_cases(engine: StableAudioEngine, cases: Sequence[Case], chosen: Sequence[str]) -> Iterator[CaseResult]:
  """Judge the chosen cases."""
  order = [*CHECKS, None]
  for case in sorted((case for case in cases if case.name in chosen), key=lambda case: order.index(kind_of(case, CHECKS))):
    if (kind := kind_of(case, CHECKS)) is None:
      yield CaseResult(case.name, "not run", "ace-tiny does not know this kind of case")
    elif case.weights != engine.checkpoint.fingerprint:
      yield CaseResult(case.name, "failed", "made on other weights")
    else:
      yield judged(case, functools.partial(CHECKS[kind], engine, case), engine.ops.precision)
