"""A client's commands, split in two: what the renderer does at once, and what has to be composed."""

from collections.abc import Callable

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.daemon.scheduler import Scheduler
from composer.music.score import MusicTarget, Score, ScoreSettings
from composer.protocol.control import Coming, Steer, Steered, Stop, Stopping
from composer.protocol.renderer import NOTICE_S, Controls, Cue, Duck, ToRenderer

AT_ONCE_S = 0.05
LEVELS = ("gain_db", "lowpass_hz", "paused")


class Steering:
  def __init__(
    self, score: Score, conductor: Scheduler, log: events.EventLog, to_renderer: Callable[[ToRenderer], None], paced: bool
  ):
    self._score, self._conductor, self._log, self._to_renderer, self._paced = score, conductor, log, to_renderer, paced
    self._controls = Controls()

  def steer(self, steer: Steer, latency_s: float) -> Steered:
    """A command that is refused changes nothing."""
    wish, stinger = self._wished(steer)
    now_s, slot_s = self._conductor.played_s, self._slot_s(steer)
    at_sample = None if slot_s is None else round(slot_s * SAMPLE_RATE)
    cues = [Cue(self._score.stinger(name), at_sample) for name in (stinger, steer.event) if name is not None]
    if wish and self._conductor.stopping:
      raise BadInput("The music is ending, so it cannot be changed. Start `play` again.")
    if steer.paused is not None and not self._paced:
      raise BadInput("A run that is not paced cannot pause. Play with --realtime, or to a speaker.")
    if levels := {name: value for name in LEVELS if (value := getattr(steer, name)) is not None}:
      self._controls = msgspec.structs.replace(self._controls, **levels, at_sample=at_sample or 0)
      self._to_renderer(self._controls)
    if steer.duck_s is not None:
      self._to_renderer(Duck(steer.duck_s))
    for cue in cues:
      self._to_renderer(cue)
    heard_in_s: float | None = (AT_ONCE_S if slot_s is None else slot_s - now_s) + latency_s
    if wish:
      self._conductor.steer(wish, on_bar=steer.at == "bar")
      if coming := self.coming(latency_s):
        heard_in_s = coming.in_s
      else:  # It is the wish that the music already follows.
        heard_in_s = latency_s if self._conductor.playing and not self._controls.paused else None
    self._log.add(events.Commanded(steer, heard_in_s, events.TargetRecord.of(wish) if wish else None))
    return Steered(heard_in_s)

  def coming(self, latency_s: float) -> Coming | None:
    if not (coming := self._conductor.coming()) or coming.in_s is None:
      return coming
    return msgspec.structs.replace(coming, in_s=None if self._controls.paused else coming.in_s + latency_s)

  def stop(self, stop: Stop) -> Stopping:
    return self._conductor.stop(stop.outro and not self._controls.paused)

  def _slot_s(self, steer: Steer) -> float | None:
    """None is at once, which is also the answer when there is no beat to wait for."""
    pulse, from_s = self._conductor.pulse, self._conductor.played_s + NOTICE_S
    if steer.at in (None, "now") or self._controls.paused or not pulse.sure(from_s):
      return None
    return pulse.next_bar(from_s) if steer.at == "bar" else pulse.next_beat(from_s)

  def _wished(self, steer: Steer) -> tuple[MusicTarget | None, str | None]:
    """The new wish, if the command makes one, and the stinger of a state that it enters."""
    now = self._conductor.wish
    wish, stinger = (now, None) if steer.state is None else self._score.state(steer.state)
    settings = ScoreSettings(caption=steer.caption, bpm=steer.bpm, key=steer.key)
    if steer.state is None and steer.role is None and settings == ScoreSettings():
      return None, None
    role = wish.role if steer.role is None else self._score.role(steer.role)
    state = wish.state if steer.caption is None else None
    return MusicTarget(settings.over(wish.prompt), role, state), stinger if wish.state != now.state else None
