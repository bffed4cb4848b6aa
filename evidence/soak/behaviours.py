"""A back end with no model that misbehaves as ACE-Step is reported to, and an hour's soak against each behaviour."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Floats
from composer import events
from composer.backends.base import GEOMETRY, Backend, BackendSpec, Progress, unguarded
from composer.music.loudness import Doubles
from composer.music.roles import ROLES
from composer.protocol.worker import Compose
from evidence.soak.checks import report
from evidence.soak.plan import SoakPlan
from evidence.soak.run import run

Behaviour = Literal[
  "endings",  # Nine windows in ten close with a fade and a rest, of 2 to 6 s together and 57 dB deep.
  "long endings",  # One in ten begins its ending 10 to 13 s before the window's end.
  "silent prefix",  # A window goes on at the level at which its prefix stops.
  "gaps",  # 8% of the windows have a gap of 2 to 9 s.
  "stubborn gaps",  # Such a gap comes again in the next two attempts.
  "rests",  # Every window has a rest of 1.6 s.
  "silent outro",  # The first outro starts with 7.8 s of silence.
  "silent opening",  # The opening starts with 2 s of silence.
  "beat offset",  # New beats lie up to 160 ms off the prefix's.
  "tempo error",  # Each window is up to 2% off the tempo, and one in twenty is a third off.
  "peaks",  # They reach +4.6 dBFS.
  "level drift",  # Each window is up to 1 dB from its prefix.
]
BEHAVIOURS: tuple[Behaviour, ...] = get_args(Behaviour)
LEVEL = 0.2
ENDED = 10 ** (-57 / 20)  # the gain after an ending
BPM = 100
JUDGED = ("finished", "underruns", "dips", "warned", "whole", "silence", "loudness", "peak")
HOUR_S = 3600.0


@dataclass
class MisbehavingBackend(Backend):
  """Plays a note on every beat. A row of its state is a frame's level, its place in the beat, and its tempo."""

  behaviours: tuple[Behaviour, ...] = ()
  guarded: bool = True  # whether its windows have a guard tail
  _gap_attempts_left = 0
  _had_outro = False

  def __post_init__(self) -> None:
    self.geometry = msgspec.structs.replace(GEOMETRY if self.guarded else unguarded(GEOMETRY), state_width=3)

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    progress("composing")
    rng = np.random.default_rng(request.seed)
    kept = np.array([[LEVEL, 0, BPM]], np.float32) if request.prefix is None else request.prefix
    given = 0 if request.prefix is None else len(kept)
    times_s = np.arange(request.window_frames - given) / FRAME_RATE

    bpm = float(request.prompt.bpm or BPM)
    if "tempo error" in self.behaviours:
      bpm *= rng.uniform(0.98, 1.02) if rng.random() < 0.95 else 2 / 3
    offset_s = rng.uniform(-0.16, 0.16) if "beat offset" in self.behaviours else 0.0
    beats = kept[-1, 1] + (times_s + offset_s + 1 / FRAME_RATE) * bpm / 60
    levels = self._level(kept, rng) * self._envelope(request, times_s, rng)

    state = np.concatenate([kept[:given], np.stack([levels, beats % 1, np.full_like(beats, bpm)], axis=1)], dtype=np.float32)
    start, stop = request.span(self.geometry)
    return state[start : request.kept_frames], _sound(state[start:stop], rng)

  def provenance(self) -> dict[str, str]:
    return {"backend": "misbehaving", "untrained": "yes"}

  def _level(self, kept: Floats, rng: np.random.Generator) -> float:
    if "peaks" in self.behaviours:
      return float(10 ** (4.6 / 20))
    if "silent prefix" in self.behaviours:
      return float(kept[-FRAME_RATE // 2 :, 0].max())
    if "level drift" in self.behaviours:
      return float(np.median(kept[:, 0]) * 10 ** (rng.uniform(-1, 1) / 20))
    return LEVEL

  def _envelope(self, request: Compose, times_s: Doubles, rng: np.random.Generator) -> Doubles:
    """The gain of each new frame, with the window's ending and gaps."""
    does = self.behaviours.__contains__
    envelope = np.ones_like(times_s)
    end_s = times_s[-1]
    heard_s = end_s - request.guard_frames / FRAME_RATE

    def silence(start_s: float, length_s: float) -> None:
      envelope[(times_s >= start_s) & (times_s < start_s + length_s)] = 0

    ending_s = rng.uniform(2, 6) if does("endings") and rng.random() < 0.9 else 0.0
    ending_s = rng.uniform(10, 13) if does("long endings") and rng.random() < 0.1 else ending_s
    if ending_s:
      envelope *= np.interp(times_s, [end_s - ending_s, end_s - ending_s + min(2, ending_s / 2)], [1, ENDED])

    if not self._gap_attempts_left and (does("gaps") or does("stubborn gaps")) and rng.random() < 0.08:
      self._gap_attempts_left = 3 if does("stubborn gaps") else 1
    if self._gap_attempts_left:
      self._gap_attempts_left -= 1
      silence(rng.uniform(0, heard_s), rng.uniform(2, 9))

    if does("rests"):
      silence(rng.uniform(0, heard_s), 1.6)
    if does("silent opening") and request.opening:
      silence(0, 2)
    if does("silent outro") and ROLES["outro"] in request.prompt.caption and not self._had_outro:
      self._had_outro = True
      silence(0, 7.8)
    return envelope


def _sound(state: Floats, rng: np.random.Generator) -> Floats:
  level, beat, bpm = state.T[:, :, None]
  times_s = np.arange(FRAME_SAMPLES, dtype=np.float32) / SAMPLE_RATE
  wave = 0.97 * np.sin(2 * np.pi * 450 * times_s) + rng.random((len(state), FRAME_SAMPLES), np.float32) * 0.06 - 0.03
  notes = level * (0.4 + 0.6 * np.exp(-8 * ((beat + times_s * bpm / 60) % 1))) * wave
  return np.repeat(notes.reshape(-1, 1).astype(np.float32), CHANNELS, axis=1)


def fetch(spec: BackendSpec) -> None:
  load(spec)


def load(spec: BackendSpec) -> MisbehavingBackend:
  return msgspec.convert(spec.options, MisbehavingBackend)


def soaked(behaviours: tuple[Behaviour, ...], seconds: float, guarded: bool = True) -> dict[str, Any]:
  """Soak the back end with these behaviours, and sum up the checks that they bear on."""
  backend = BackendSpec(__name__, options={"behaviours": behaviours, "guarded": guarded})
  record = run(SoakPlan(backend=backend, seconds=seconds))
  result = report(record)
  verdicts = {check["name"]: check for check in result["checks"] if check["name"] in JUDGED}
  return {
    "behaviours": behaviours,
    "guarded": guarded,
    "failed": [name for name, check in verdicts.items() if check["status"] != "passed"],
    "dips": verdicts["dips"]["value"],
    "ran_dry": verdicts["warned"]["detail"]["ran_dry"],
    "unpredicted": verdicts["warned"]["value"],
    "outros": sum(spliced.role == "outro" for spliced in record.of(events.Spliced)),
    **{name: result[name] for name in ("seconds", "sections", "trimmed_sections", "rejected_sections", "buffer_slope")},
  }


def behaviours() -> dict[str, Any]:
  """Each comes on top of the endings, which the model always has. Without the guard tail, the endings alone must fail."""
  rows = [soaked(tuple(dict.fromkeys(("endings", behaviour))), HOUR_S) for behaviour in BEHAVIOURS]
  rows.append(soaked(("endings",), HOUR_S, guarded=False))
  return {"passed": all(bool(row["failed"]) != row["guarded"] for row in rows), "clock": "virtual", "runs": rows}
