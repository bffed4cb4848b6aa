"""Cuts banked music into loops of whole bars, and makes the transitions between them.

A loop starts on a downbeat's attack. Its end fades into the sound that came just before that, so the step from its last sample
to its first is one that the recording itself makes, and cannot click.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ace_tiny.analysis.beats import ATTACK_S
from ace_tiny.analysis.key import Key
from ace_tiny.analysis.spectra import TICK_RATE, onsets
from ace_tiny.audio.levels import limited
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.bank.clip import FADE_SAMPLES, FREE_FADE_SAMPLES, Clip, Sound
from composer.bank.selection import join_cost
from composer.bank.store import Bank
from composer.music.score import MusicTarget
from composer.renderer.effects import amplitude

ATTACK_SAMPLES = round(ATTACK_S * SAMPLE_RATE)
SEAM_SAMPLES = 3 * FADE_SAMPLES
PHRASE_BARS = 4
MAX_TEMPO_STEP = 0.1  # A bar that differs by more from the loop's mean has a beat too many or too few.

# The costs of a loop, beside that of its join.
LENGTH_COST = 0.5  # for each halving or doubling of the length that was asked for
ODD_PHRASE_COST = 0.3
WANDER_COST = 2.0  # for each second by which a bar lies off an even grid
TEMPO_STEP_COST = 5.0  # for a last bar whose length is not that of the others
UNSURE_COST = 0.5
BROKEN_BAR_COST = 10.0

MAX_TRIES = 40  # The best so many candidates are searched for one whose last beat is of the usual length,
MAX_SLIP_SAMPLES = SAMPLE_RATE * 6 // 1000  # to within this much.
ENVELOPE_HOP = SAMPLE_RATE // 1000
BEAT_REACH_HOPS = 30  # how far the seam may move to put the attacks on both sides of it in step
ATTACK_HOPS = 80  # each way from a downbeat
PHASE_REACH_SAMPLES = SAMPLE_RATE // 500  # and then the waveforms


@dataclass(frozen=True)
class Bar:
  """A downbeat in a chain of clips."""

  clip: Clip
  index: int  # in the clip's bars
  origin: int  # the clip's first sample in the chain

  @property
  def sample(self) -> int:
    return self.origin + self.clip.bars[self.index] - ATTACK_SAMPLES


@dataclass(frozen=True)
class Seam:
  """Where a loop starts and ends in the sound of its clips."""

  bars: list[Bar]
  pcm: Floats
  start: int
  end: int
  fade_samples: int
  has_beat: bool
  slip_samples: int  # by which its last beat differs from the mean


@dataclass(frozen=True)
class Loop:
  """A loop at playing level."""

  pcm: Floats
  lead_in: Floats  # the bar that comes before it in the recording
  bars: tuple[int, ...]  # the samples at which they begin
  beats_per_bar: int
  has_beat: bool  # If not, its bars are only a guess.
  key: Key

  @property
  def bpm(self) -> float:
    """The tempo at which it is a whole number of bars long."""
    return 60 * SAMPLE_RATE * len(self.bars) * self.beats_per_bar / len(self.pcm)


def chains(clips: Sequence[Clip]) -> Iterator[list[Clip]]:
  """The clips in runs that were composed to follow one another. Each clip is in one."""
  left = {clip.id: clip for clip in clips}
  ends = {clip.before for clip in clips}
  for first in sorted(clips, key=lambda clip: clip.after in ends):
    chain, clip = [], left.get(first.id)
    while clip:
      chain.append(left.pop(clip.id))
      clip = next((later for later in left.values() if later.after == clip.before), None)
    if chain:
      yield chain


def loops_of(bank: Bank, target: MusicTarget, wanted_s: float, count: int) -> list[Loop]:
  """The best loops of about `wanted_s`, of which no two share a bar. There are fewer if the bank runs out."""
  clips = {clip.id: clip for clip in bank.clips(target)}
  candidates = [each for chain in chains([*clips.values()]) for each in _candidates(chain, wanted_s)]
  left = [bars for _, bars in sorted(candidates, key=lambda candidate: candidate[0])]
  read = functools.lru_cache(maxsize=8)(lambda clip_id: bank.read(clips[clip_id]))
  loops: list[Loop] = []
  while left and len(loops) < count:
    tried, best = left[:MAX_TRIES], None
    for seam in filter(None, (_seam(read, bars) for bars in tried)):
      best = seam if best is None or seam.slip_samples < best.slip_samples else best
      if seam.slip_samples <= MAX_SLIP_SAMPLES:
        break
    if best is None:
      left = left[MAX_TRIES:]
      continue
    loops.append(_cut(best))
    taken = _places(best.bars)
    left = [bars for bars in left if bars[-2].sample - bars[1].sample >= len(loops[0].pcm) / 2 and not _places(bars) & taken]
  return loops


def _places(bars: list[Bar]) -> set[tuple[str, int]]:
  return {(bar.clip.id, bar.index) for bar in bars[1:-2]}


def _candidates(chain: list[Clip], wanted_s: float) -> Iterator[tuple[float, list[Bar]]]:
  """Each is a cost, and the downbeats from the one before the loop to the one after its end."""
  origins = itertools.accumulate((clip.samples for clip in chain), initial=0)
  bars = [Bar(clip, index, origin) for clip, origin in zip(chain, origins, strict=False) for index in range(len(clip.bars))]
  samples = np.array([bar.sample for bar in bars])
  unsure = np.array([not bar.clip.grid.sure for bar in bars])
  for first in range(1, len(bars)):
    for end in range(first + 2, len(bars) - 1, 2):
      length_s, start, stop = (samples[end] - samples[first]) / SAMPLE_RATE, bars[first], bars[end]
      if length_s > 2 * wanted_s and end > first + 2:
        break
      even = np.linspace(samples[first], samples[end], end - first + 1)
      steps = np.diff(samples[first - 1 : end + 1]) / (even[1] - even[0])
      cost = (
        join_cost(stop.clip, stop.index, start.clip, start.index)
        + LENGTH_COST * abs(np.log2(length_s / wanted_s))
        + ODD_PHRASE_COST * bool((end - first) % PHRASE_BARS)
        + WANDER_COST * np.abs(samples[first : end + 1] - even).max() / SAMPLE_RATE
        + TEMPO_STEP_COST * (abs(steps[-1] - steps[0]) + abs(steps[-1] - 1))
        + UNSURE_COST * unsure[first : end + 1].mean()
        + BROKEN_BAR_COST * (np.abs(steps - 1).max() > MAX_TEMPO_STEP)
      )
      yield cost, bars[first - 1 : end + 2]


def _seam(read: Callable[[str], Sound | None], bars: list[Bar]) -> Seam | None:
  """Place a candidate's seam to the sample. The answer is None if it has no room, or if a clip turns out to be damaged."""
  parts = []
  for clip_id in dict.fromkeys(bar.clip.id for bar in bars):
    if not (sound := read(clip_id)):
      return None
    parts.append(sound.pcm)
  pcm = np.concatenate(parts)
  before, start, *_, end, after = (bar.sample - bars[0].origin for bar in bars)
  has_beat = bars[1].clip.grid.sure and bars[-2].clip.grid.sure
  room = min(start - before, after - end) // 2
  if room < (ATTACK_HOPS + 4 * BEAT_REACH_HOPS + 3) * ENVELOPE_HOP + FADE_SAMPLES:
    return None

  fade = min(SEAM_SAMPLES if has_beat else FREE_FADE_SAMPLES, room)
  early = start - _stillest(pcm, start)
  start, end = start - early, end - early
  end = _in_phase(pcm, start, _in_step(pcm, start, end, BEAT_REACH_HOPS), fade)
  beat = (end - start) // ((len(bars) - 3) * bars[1].clip.grid.beats_per_bar)
  return Seam(bars, pcm, start, end, fade, has_beat, _slip_samples(pcm, start, end, beat))


def _slip_samples(pcm: Floats, start: int, end: int, beat: int) -> int:
  """How far a loop's last beat differs from `beat`, by its sharpest attacks or by its strongest onsets, whichever is worse."""
  tick = SAMPLE_RATE // TICK_RATE

  def onset_after(sample: int) -> float:
    first = max(0, sample - SAMPLE_RATE // 2)
    strength = np.maximum(onsets(pcm[first : sample + SAMPLE_RATE // 2]).sum(axis=1), 0)
    ticks = (sample - first) // tick + np.arange(-3, 10)
    return first + tick * float(np.average(ticks, weights=strength.take(ticks, mode="clip") ** 4 + 1e-12)) - sample

  by_attacks = _in_step(pcm, start, end - beat, 3 * BEAT_REACH_HOPS) - (end - beat)
  return round(max(abs(by_attacks), abs(onset_after(end - beat) - onset_after(start))))


def _cut(seam: Seam) -> Loop:
  first = seam.bars[1].clip
  pcm, start, end, fade = seam.pcm * np.float32(amplitude(first.gain_db)), seam.start, seam.end, seam.fade_samples
  before, *bars, _, _ = (bar.sample - seam.bars[1].sample for bar in seam.bars)
  body = np.concatenate([pcm[start : end - fade], _blend(pcm[end - fade : end], pcm[start - fade : start])])
  body = _limited(body, np.tile(body, (2, 1))[-2 * SAMPLE_RATE :], body[:SAMPLE_RATE])
  lead_in = _limited(pcm[max(0, start + before) : start], body[:0], pcm[start : start + SAMPLE_RATE])
  lead_in[-FADE_SAMPLES:] = _blend(lead_in[-FADE_SAMPLES:], body[-FADE_SAMPLES:])  # The limiter's gain may differ.
  return Loop(body, lead_in, tuple(bars), first.grid.beats_per_bar, seam.has_beat, first.key)


def transition(leaving: Loop, coming: Loop) -> Floats:
  """One bar that leads into `coming` with no seam. Over its first beat, the downbeat of `leaving` dies away."""
  beat = len(coming.lead_in) // coming.beats_per_bar
  pcm = coming.lead_in.copy()
  pcm[:beat] = _blend(np.resize(leaving.pcm, (beat, pcm.shape[1])), pcm[:beat])
  pcm[:beat] /= np.maximum(1, np.abs(pcm[:beat]))
  return pcm


def _stillest(pcm: Floats, mark: int) -> int:
  """The sample shortly before a downbeat's mark at which the waveform moves least, which is before its attack."""
  steps = np.square(np.diff(pcm[mark - FADE_SAMPLES : mark + 1], axis=0)).sum(axis=1)
  return mark - FADE_SAMPLES + ENVELOPE_HOP // 2 + int(np.argmin(np.convolve(steps, np.ones(ENVELOPE_HOP), "valid")))


def _in_step(pcm: Floats, start: int, end: int, reach_hops: int) -> int:
  """Move `end` so that its attack falls as the one at `start` does. The last beat is then as long as it was played."""

  def attacks(centre: int, hops: int) -> Floats:
    around = np.diff(pcm[centre - hops * ENVELOPE_HOP : centre + hops * ENVELOPE_HOP + 1], axis=0)
    levels = np.sqrt(np.convolve(np.square(around).reshape(2 * hops, -1).mean(axis=1), np.hanning(15), "same"))
    return np.asarray(np.maximum(np.diff(levels), 0), np.float32)

  fits = np.correlate(attacks(end, ATTACK_HOPS + reach_hops), attacks(start, ATTACK_HOPS) * np.hanning(2 * ATTACK_HOPS - 1))
  nearness = np.hanning(4 * reach_hops + 1)[reach_hops:-reach_hops]
  return end + ENVELOPE_HOP * (int(np.argmax((fits + 1e-12) * nearness)) - reach_hops)


def _in_phase(pcm: Floats, start: int, end: int, fade: int) -> int:
  """Move `end` a little, so that the waveforms do not cancel in the seam."""
  leaving = pcm[end - fade - PHASE_REACH_SAMPLES : end + PHASE_REACH_SAMPLES].sum(axis=1)
  return end + int(np.argmax(np.correlate(leaving, pcm[start - fade : start].sum(axis=1)))) - PHASE_REACH_SAMPLES


def _blend(leaving: Floats, coming: Floats) -> Floats:
  """A crossfade that keeps the level, whether the two sounds are alike or unrelated."""
  alike = max(0.0, float(np.vdot(leaving, coming) / (np.linalg.norm(leaving) * np.linalg.norm(coming) + 1e-12)))
  rise = np.sin(np.linspace(0, np.pi / 2, len(leaving)))[:, None] ** 2
  power = (1 - rise) ** 2 + rise**2 + 2 * alike * rise * (1 - rise)
  return np.asarray((leaving * (1 - rise) + coming * rise) / np.sqrt(power), np.float32)


def _limited(pcm: Floats, before: Floats, after: Floats) -> Floats:
  """Some sound as the limiter leaves it between two others."""
  return np.concatenate([*limited([before, pcm, after])])[len(before) :][: len(pcm)]
