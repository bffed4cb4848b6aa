"""Mixes the buffered music with its cues, and applies levelling, ducking, the listener's controls and the fades.

It always works in the same blocks, so the audio does not depend on who asks for it when.
"""

import math

import numpy as np

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.music.loudness import BandPowers
from composer.music.moves import Move
from composer.protocol.renderer import (
  LATE_S,
  OPEN_HZ,
  Advance,
  Controls,
  Cue,
  Duck,
  Position,
  Release,
  Rest,
  Splice,
  Start,
  ToRenderer,
  Wake,
)
from composer.renderer.effects import COMMAND_SAMPLES, Fader, LowPass, amplitude, crossfade, silence
from composer.renderer.playback_buffer import PlaybackBuffer

BLOCK_SAMPLES = SAMPLE_RATE // 50
LEVELLING_DB = 1.0 * BLOCK_SAMPLES / SAMPLE_RATE  # a block, which is too slow to hear as a move
QUICK_LEVELLING_DB = 20 * LEVELLING_DB
MAX_EXCESS_DB = 2.0  # by which a section may come in too loud
DUCK_DB = -15.0
UNDUCK_DB = 30.0 * BLOCK_SAMPLES / SAMPLE_RATE
HANDOVER_SAMPLES = 2 * SAMPLE_RATE  # from the warm-up sound to the music
ENDING_SAMPLES = 2 * SAMPLE_RATE
WAKE_SAMPLES = SAMPLE_RATE
MAX_CUES = 16


def mixdown(stems: Floats) -> Floats:
  """Add up a block from `Mixer.stems`."""
  return stems if stems.shape[1] == CHANNELS else stems[:, :CHANNELS] + stems[:, CHANNELS:]


class CueTrack:
  """Plays short sounds over the music, each from its own sample, and counts those that start late."""

  def __init__(self) -> None:
    self._placed: list[tuple[int, Floats]] = []
    self.timed = self.late = self.max_delay_samples = 0

  def add(self, cue: Cue, played: int) -> None:
    """A cue whose time has passed starts at once. One that finds no room counts as late."""
    if cue.at_sample is not None:
      delay_samples = max(0, played - cue.at_sample)
      self.timed += 1
      self.late += delay_samples > LATE_S * SAMPLE_RATE or len(self._placed) >= MAX_CUES
      self.max_delay_samples = max(self.max_delay_samples, delay_samples)
    if len(self._placed) < MAX_CUES:
      self._placed.append((max(played, cue.at_sample or 0), cue.pcm))

  def read(self, played: int, samples: int) -> Floats | None:
    """The sum of the cues in the next block, or None if none sounds."""
    begun = [(start - played, pcm) for start, pcm in self._placed if start < played + samples]
    if not begun:
      return None
    out = silence(samples)
    for offset, pcm in begun:
      part = pcm[max(0, -offset) : samples - offset]
      out[max(0, offset) :][: len(part)] += part
    self._placed = [(start, pcm) for start, pcm in self._placed if start + len(pcm) > played + samples]
    return out


class Mixer:
  """Turns the daemon's messages into blocks of audio for the limiter. It has no thread or socket, and no clock but `Advance`."""

  def __init__(self, total_samples: int | None = None, warm_up: Floats | None = None, *, paced: bool = False):
    self.played = self._refused_revision = 0
    self._until_sample = math.inf if paced else 0  # A paced mixer is held back by its output alone.
    self._buffer = PlaybackBuffer()
    self._min_buffer: int | None = None
    self._cues = CueTrack()
    self._started = False
    self._endings = [] if total_samples is None else [(total_samples, min(ENDING_SAMPLES, total_samples / 4))]

    # The signal chain, in order.
    self._leveller = Fader(1.0)
    self._rest_fader = Fader(1.0)
    self._lowpass = LowPass()
    self._ducker = Fader(1.0, COMMAND_SAMPLES)
    self._volume = Fader(0.0, COMMAND_SAMPLES)

    # What drives it.
    self._level_db = self._duck_db = 0.0
    self._rest: Rest | None = None
    self._awake = 1.0  # falls to 0 as the music fades into a rest
    self._controls = self._next_controls = Controls()
    self._gain_db = Move(0.0, 0.0)
    self._cutoff_octaves = Move(0.0, 0.0)  # under OPEN_HZ
    self._ducked_until = self._warm_up_samples = self._handover_samples = 0

    self._warm_up = None if warm_up is None else _looping(warm_up)

  def take(self, message: ToRenderer) -> None:
    """Apply a message from the daemon."""
    match message:
      case Splice() if not self._buffer.splice(message):
        self._refused_revision = message.revision
      case Start():
        self._started = True
        self._level_db = self._buffer.gain_db
        self._leveller.level = amplitude(self._level_db)
      case Advance(until_sample):
        self._until_sample = max(self._until_sample, until_sample)
      case Controls():
        self._next_controls = message
        if message.at_sample <= self.played:
          self._set(message)
      case Duck(duration_s):
        self._ducked_until = self.played + round(duration_s * SAMPLE_RATE)
      case Cue() if self.sounding:
        self._cues.add(message, self.played)
      case Rest() | Wake():
        self._rest = message if isinstance(message, Rest) else None
      case Release(fade_s):
        fade_samples = round(fade_s * SAMPLE_RATE) if self.sounding else 0
        self._endings.append((self.played + fade_samples, fade_samples))
        self._until_sample = math.inf

  def play_out(self) -> None:
    """No more music will come: end with what is queued."""
    self._buffer.final = True
    self._until_sample = math.inf
    if not self._started or self._controls.paused or self._rest:
      self.take(Release(1.0))

  @property
  def sounding(self) -> bool:
    """Whether there is music or a warm-up sound to play."""
    return self._started or self._warm_up is not None

  @property
  def ended(self) -> bool:
    return any(stop <= self.played for stop, _ in self._all_endings())

  @property
  def is_due(self) -> bool:
    """Whether the next block may be mixed now."""
    return self.sounding and not self.ended and self.played < self._until_sample

  def position(self) -> Position:
    return Position(
      played=self.played,
      head=self._buffer.head,
      committed=self._buffer.committed,
      queued=self._buffer.end,
      accepted_revision=self._buffer.revision,
      refused_revision=self._refused_revision,
      min_buffer=self._min_buffer,
      warm_up=self._warm_up_samples,
      fallback_loops=self._buffer.loops,
      skipped=self._buffer.skipped,
      underruns=self._buffer.underruns,
      timed_cues=self._cues.timed,
      late_cues=self._cues.late,
      latest_cue=self._cues.max_delay_samples,
    )

  def block(self) -> Floats:
    """The next block, in stereo."""
    return mixdown(self.stems())

  def stems(self) -> Floats:
    """The next block's music and, if any sound, its cues, side by side: two columns or four."""
    endings = self._all_endings()
    samples = min([BLOCK_SAMPLES, *(stop - self.played for stop, _ in endings)])
    if self._next_controls.at_sample <= self.played + samples // 2:
      self._set(self._next_controls)
    now_s = self.played / SAMPLE_RATE

    cues = self._cues.read(self.played, samples)
    if self._controls.paused and self._volume.level == 0:
      pcm = silence(samples)
    else:
      self._duck_db = DUCK_DB if self.played < self._ducked_until else min(0.0, self._duck_db + UNDUCK_DB)
      pcm = self._lowpass(self._music_or_rest(samples), OPEN_HZ * 2 ** self._cutoff_octaves.at(now_s))
      pcm = self._ducker(pcm if cues is None else np.hstack([pcm, cues]), amplitude(self._duck_db))
      pcm = self._volume(pcm, 0.0 if self._controls.paused else amplitude(self._gain_db.at(now_s)))

    if fading := [(stop, fade) for stop, fade in endings if stop - self.played - samples < fade]:
      next_samples = self.played + 1 + np.arange(samples)[:, None]
      left = np.min([(stop - next_samples) / fade for stop, fade in fading], axis=0).clip(0, 1)
      pcm = pcm * np.square(np.sin(np.pi / 2 * left), dtype=np.float32)
    self.played += samples
    return pcm

  def _set(self, controls: Controls) -> None:
    now_s = self.played / SAMPLE_RATE
    self._controls = controls
    self._gain_db = self._gain_db.toward(controls.gain_db, now_s, controls.over_s)
    self._cutoff_octaves = self._cutoff_octaves.toward(math.log2(controls.lowpass_hz / OPEN_HZ), now_s, controls.over_s)

  def _all_endings(self) -> list[tuple[int, float]]:
    """Each as the output sample at which it is over, and the length of its fade."""
    if self._started and self._buffer.final:
      return [*self._endings, (self.played + self._buffer.end - self._buffer.head, ENDING_SAMPLES)]
    return self._endings

  def _music_or_rest(self, samples: int) -> Floats:
    """The music, faded into and out of a rest. While it rests, the buffer keeps its place."""
    if self._rest and self.played >= self._rest.at_sample:
      self._awake = max(0.0, self._awake - samples / (self._rest.fade_s * SAMPLE_RATE))
    elif not self._rest:
      self._awake = min(1.0, self._awake + samples / WAKE_SAMPLES)
    if not self._awake and not self._rest_fader.level:
      return silence(samples)
    return self._rest_fader(self._music(samples), math.sin(math.pi / 2 * self._awake) ** 2)

  def _music(self, samples: int) -> Floats:
    """The warm-up sound until the start, and then the levelled music, with a crossfade between the two."""
    if self._warm_up and not self._started:
      self._warm_up_samples += samples
      return self._warm_up.read(samples)

    self._level_db += min(max(self._buffer.gain_db - self._level_db, -LEVELLING_DB), LEVELLING_DB)
    excess_db = self._level_db - self._buffer.gain_db - MAX_EXCESS_DB
    if excess_db > 0:  # A soft section left the gain high. It falls quickly, but only as the louder music really comes.
      self._level_db -= min(max(excess_db - max(self._buffer.softer_db(), 0), 0), QUICK_LEVELLING_DB)
    pcm = self._leveller(self._buffer.read(samples), amplitude(self._level_db))

    buffered = self._buffer.end - self._buffer.committed
    if self._min_buffer is None or (buffered < self._min_buffer and not self._buffer.final):
      self._min_buffer = buffered

    if self._warm_up:
      start = self._handover_samples / HANDOVER_SAMPLES
      self._handover_samples += samples
      pcm = crossfade(self._warm_up.read(samples), pcm, start, self._handover_samples / HANDOVER_SAMPLES)
      if self._handover_samples >= HANDOVER_SAMPLES:
        self._warm_up = None
    return pcm


def _looping(pcm: Floats) -> PlaybackBuffer:
  """A buffer that repeats a sound at the target loudness."""
  buffer = PlaybackBuffer()
  levelled = pcm * np.float32(amplitude(BandPowers.of(pcm).gain_db))
  buffer.splice(Splice(at_sample=0, pcm=levelled, revision=1, loop_samples=len(pcm)))
  return buffer
