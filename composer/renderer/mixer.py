"""From the tape to the limiter's input. It always works in the same blocks, so the sound does not depend on who asks when.

Sounds laid over the music, each from its own sample.
"""

import math

import numpy as np

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.music.loudness import BandPowers
from composer.protocol.renderer import LATE_S, Controls, Cue, Duck, Position, Release, Rest, Splice, Start, Wake
from composer.renderer.effects import COMMAND_SAMPLES, Fader, LowPass
from composer.renderer.playback_buffer import PlaybackBuffer, crossfade, silence

MAX_CUES = 16


class Cues:
  def __init__(self) -> None:
    self._placed: list[tuple[int, Floats]] = []
    self.timed = self.late = self.latest = 0

  def add(self, cue: Cue, played: int) -> None:
    """One whose time has passed starts at once. One that finds no room counts as late."""
    if cue.at_sample is not None:
      behind = max(0, played - cue.at_sample)
      self.timed, self.latest = self.timed + 1, max(self.latest, behind)
      self.late += behind > LATE_S * SAMPLE_RATE or len(self._placed) >= MAX_CUES
    if len(self._placed) < MAX_CUES:
      self._placed.append((max(played, cue.at_sample or 0), cue.pcm))

  def read(self, played: int, samples: int) -> Floats | None:
    """None if nothing sounds."""
    if not (begun := [(at - played, pcm) for at, pcm in self._placed if at < played + samples]):
      return None
    out = silence(samples)
    for offset, pcm in begun:
      part = pcm[max(0, -offset) : samples - offset]
      out[max(0, offset) :][: len(part)] += part
    self._placed = [(at, pcm) for at, pcm in self._placed if at + len(pcm) > played + samples]
    return out


BLOCK_SAMPLES = SAMPLE_RATE // 50
LEVELLING_DB = 1.0 * BLOCK_SAMPLES / SAMPLE_RATE  # a block, which is too slow to hear as a move
QUICK_LEVELLING_DB = 20 * LEVELLING_DB
MOST_EXCESS_DB = 2.0  # by which a section may come in too loud
DUCK_DB = -15.0
UNDUCK_DB = 30.0 * BLOCK_SAMPLES / SAMPLE_RATE
HANDOVER_SAMPLES = 2 * SAMPLE_RATE  # from the warm-up sound to the music
ENDING_SAMPLES = 2 * SAMPLE_RATE
WAKE_SAMPLES = SAMPLE_RATE


def amplitude(level_db: float) -> float:
  return float(10 ** (level_db / 20))


def mixed(stems: Floats) -> Floats:
  return stems if stems.shape[1] == CHANNELS else stems[:, :CHANNELS] + stems[:, CHANNELS:]


class Mixer:
  def __init__(self, total_samples: int | None = None, warm_up: Floats | None = None):
    self._tape, self._controls, self._lowpass = PlaybackBuffer(), Controls(), LowPass()
    self._leveller, self._ducker, self._volume = Fader(1.0), Fader(1.0, COMMAND_SAMPLES), Fader(0.0, COMMAND_SAMPLES)
    self._level_db = self._duck_db = 0.0
    self._cues, self._coming = Cues(), self._controls
    self._rest: Rest | None = None
    self._rester, self._presence = Fader(1.0), 1.0
    self._endings = [] if total_samples is None else [(total_samples, min(ENDING_SAMPLES, total_samples / 4))]
    self._started = False
    self._min_buffer: int | None = None
    self._played = self._ducked_until = self._refused_revision = self._warm_up_samples = self._handed_over = 0
    self._warm_up = None
    if warm_up is not None:
      self._warm_up = PlaybackBuffer()
      levelled = warm_up * np.float32(amplitude(BandPowers.of(warm_up).gain_db))
      self._warm_up.splice(Splice(at_sample=0, pcm=levelled, revision=1, loop_samples=len(warm_up)))

  def take(self, message: Splice | Start | Controls | Duck | Cue | Rest | Wake | Release) -> None:
    match message:
      case Splice() if not self._tape.splice(message):
        self._refused_revision = message.revision
      case Start():
        self._started, self._level_db = True, self._tape.gain_db
        self._leveller.level = amplitude(self._level_db)
      case Controls():
        self._coming = message
        self._controls = message if message.at_sample <= self._played else self._controls
      case Duck(duration_s):
        self._ducked_until = self._played + round(duration_s * SAMPLE_RATE)
      case Cue() if self.sounding:
        self._cues.add(message, self._played)
      case Rest() | Wake():
        self._rest = message if isinstance(message, Rest) else None
      case Release(fade_s):
        fade_samples = round(fade_s * SAMPLE_RATE) if self.sounding else 0
        self._endings.append((self._played + fade_samples, fade_samples))

  def play_out(self) -> None:
    """No more music will come: end with what is queued."""
    self._tape.final = True
    if not self._started or self._controls.paused or self._rest:
      self.take(Release(1.0))

  @property
  def sounding(self) -> bool:
    return self._started or self._warm_up is not None

  @property
  def played(self) -> int:
    return self._played

  @property
  def ended(self) -> bool:
    return any(stop <= self._played for stop, _ in self._all_endings())

  def position(self) -> Position:
    tape = self._tape
    return Position(
      played=self._played,
      head=tape.head,
      committed=tape.committed,
      queued=tape.end,
      accepted_revision=tape.revision,
      refused_revision=self._refused_revision,
      min_buffer=self._min_buffer,
      warm_up=self._warm_up_samples,
      fallback_loops=tape.loops,
      underruns=tape.underruns,
      timed_cues=self._cues.timed,
      late_cues=self._cues.late,
      latest_cue=self._cues.latest,
    )

  def block(self) -> Floats:
    return mixed(self.stems())

  def stems(self) -> Floats:
    """The next block's music and, if any sound, its cues, side by side: two columns or four."""
    endings = self._all_endings()
    samples = min([BLOCK_SAMPLES, *(stop - self._played for stop, _ in endings)])
    if self._coming.at_sample <= self._played + samples // 2:
      self._controls = self._coming
    cues = self._cues.read(self._played, samples)
    if self._controls.paused and self._volume.level == 0:
      pcm = silence(samples)
    else:
      ducked = self._played < self._ducked_until
      self._duck_db = DUCK_DB if ducked else min(0.0, self._duck_db + UNDUCK_DB)
      pcm = self._lowpass(self._rested(samples), self._controls.lowpass_hz)
      pcm = self._ducker(pcm if cues is None else np.hstack([pcm, cues]), amplitude(self._duck_db))
      pcm = self._volume(pcm, 0.0 if self._controls.paused else amplitude(self._controls.gain_db))
    if fading := [(stop, fade) for stop, fade in endings if stop - self._played - samples < fade]:
      next_samples = self._played + 1 + np.arange(samples)[:, None]
      left = np.min([(stop - next_samples) / fade for stop, fade in fading], axis=0).clip(0, 1)
      pcm = pcm * np.square(np.sin(np.pi / 2 * left), dtype=np.float32)
    self._played += samples
    return pcm

  def _all_endings(self) -> list[tuple[int, float]]:
    """Each as the output sample at which it is over, and the length of its fade."""
    if self._started and self._tape.final:
      return [*self._endings, (self._played + self._tape.end - self._tape.head, ENDING_SAMPLES)]
    return self._endings

  def _rested(self, samples: int) -> Floats:
    if self._rest and self._played >= self._rest.at_sample:
      self._presence = max(0.0, self._presence - samples / (self._rest.fade_s * SAMPLE_RATE))
    elif not self._rest:
      self._presence = min(1.0, self._presence + samples / WAKE_SAMPLES)
    if not self._presence and not self._rester.level:
      return silence(samples)
    return self._rester(self._music(samples), math.sin(math.pi / 2 * self._presence) ** 2)

  def _music(self, samples: int) -> Floats:
    if self._warm_up and not self._started:
      self._warm_up_samples += samples
      return self._warm_up.read(samples)
    self._level_db += min(max(self._tape.gain_db - self._level_db, -LEVELLING_DB), LEVELLING_DB)
    excess_db = self._level_db - self._tape.gain_db - MOST_EXCESS_DB
    if excess_db > 0:  # A soft section left the gain high. It falls quickly, but only as the louder music really comes.
      self._level_db -= min(max(excess_db - max(self._tape.softer_db(), 0), 0), QUICK_LEVELLING_DB)
    pcm = self._leveller(self._tape.read(samples), amplitude(self._level_db))
    if self._min_buffer is None or not self._tape.final:
      buffer = self._tape.end - self._tape.committed
      self._min_buffer = buffer if self._min_buffer is None else min(buffer, self._min_buffer)
    if self._warm_up:
      before, self._handed_over = self._handed_over, self._handed_over + samples
      pcm = crossfade(self._warm_up.read(samples), pcm, before / HANDOVER_SAMPLES, self._handed_over / HANDOVER_SAMPLES)
      if self._handed_over >= HANDOVER_SAMPLES:
        self._warm_up = None
    return pcm
