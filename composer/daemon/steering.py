"""Carries out a client's commands: `steer`, `stop`, and the readings of a live drive.

A new steering command is a field of `Steer` in composer/protocol/control.py, and a step of `Steering.steer` here. Levels and
cues go straight to the renderer. A change of the music goes to the scheduler, since it has to be composed.
"""

from dataclasses import dataclass, field

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.daemon.scheduler import Scheduler
from composer.drive.event_feeds import Feed, LiveFeed
from composer.music.score import MusicTarget, ScoreSettings
from composer.protocol.control import Coming, Sense, Steer, Steered, Stop, Stopping
from composer.protocol.renderer import NOTICE_S, Controls, Cue, Duck

AT_ONCE_S = 0.05
RENDERER_CONTROLS = ("gain_db", "lowpass_hz", "paused")  # the fields that `Steer` and `Controls` share


@dataclass
class Steering:
  """Answers the commands that change a run. One that is refused raises BadInput, and changes nothing."""

  scheduler: Scheduler
  feed: Feed
  paced: bool
  _controls: Controls = field(default_factory=Controls)

  def answer(self, command: Steer | Stop | Sense, latency_s: float) -> Steered | Stopping:
    """`latency_s` is the output's, which counts in the time until a change is heard."""
    match command:
      case Steer():
        return self.steer(command, latency_s)
      case Stop(outro):
        return self.scheduler.stop() if outro else self.scheduler.stop_now()
      case Sense(reading):
        if not (self.paced and isinstance(self.feed, LiveFeed)):
          raise BadInput("Only a paced `play` takes a live drive. Play with --realtime, or to a speaker.")
        self.feed.put(reading)
        return Steered(None)

  def steer(self, steer: Steer, latency_s: float) -> Steered:
    scheduler = self.scheduler
    target, stinger = self._new_target(steer)
    sounds = [scheduler.config.score.stinger(name) for name in (stinger, steer.event) if name is not None]
    if target and scheduler.state.ending:
      raise BadInput("The music is ending, so it cannot be changed. Start `play` again.")
    if steer.paused is not None and not self.paced:
      raise BadInput("A run that is not paced cannot pause. Play with --realtime, or to a speaker.")

    slot_s = self._slot_s(steer)
    at_sample = None if slot_s is None else round(slot_s * SAMPLE_RATE)
    if controls := {name: value for name in RENDERER_CONTROLS if (value := getattr(steer, name)) is not None}:
      self._controls = msgspec.structs.replace(self._controls, **controls, at_sample=at_sample or 0)
      scheduler.state.paused = self._controls.paused
      scheduler.to_renderer(self._controls)
    if steer.duck_s is not None:
      scheduler.to_renderer(Duck(steer.duck_s))
    for pcm in sounds:
      scheduler.to_renderer(Cue(pcm, at_sample))

    if target:
      heard_in_s = self._change_music(target, steer.at == "bar", latency_s)
    else:
      heard_in_s = (AT_ONCE_S if slot_s is None else slot_s - scheduler.played_s) + latency_s
    scheduler.log.add(events.Commanded(steer, heard_in_s, events.TargetRecord.of(target) if target else None))
    return Steered(heard_in_s)

  def coming(self, latency_s: float) -> Coming | None:
    """The change of the music that has yet to be heard. While the run is paused, no time is promised."""
    coming = self.scheduler.coming()
    if not coming or coming.in_s is None:
      return coming
    return msgspec.structs.replace(coming, in_s=None if self.scheduler.state.paused else coming.in_s + latency_s)

  def _change_music(self, target: MusicTarget, on_bar: bool, latency_s: float) -> float | None:
    """Return the time until the change is heard."""
    self.scheduler.targets.steer(target, on_bar=on_bar)
    self.scheduler.act()
    if coming := self.coming(latency_s):
      return coming.in_s
    return latency_s if self.scheduler.state.playing and not self.scheduler.state.paused else None  # It is already playing.

  def _slot_s(self, steer: Steer) -> float | None:
    """The beat or bar that a command waits for. None is at once, which is also the answer when there is no beat."""
    beats = self.scheduler.beats
    earliest_s = self.scheduler.played_s + NOTICE_S
    if steer.at in (None, "now") or self.scheduler.state.paused or not beats.sure(earliest_s):
      return None
    return beats.next_bar(earliest_s) if steer.at == "bar" else beats.next_beat(earliest_s)

  def _new_target(self, steer: Steer) -> tuple[MusicTarget | None, str | None]:
    """The new target, if the command makes one, and the stinger of a state that it enters."""
    settings = ScoreSettings(caption=steer.caption, bpm=steer.bpm, key=steer.key)
    if steer.state is None and steer.role is None and settings == ScoreSettings():
      return None, None

    current = self.scheduler.targets.wanted
    base, stinger = (current, None) if steer.state is None else self.scheduler.config.score.state(steer.state)
    role = base.role if steer.role is None else self.scheduler.config.score.role(steer.role)
    state = base.state if steer.caption is None else None
    return MusicTarget(settings.over(base.prompt), role, state), stinger if base.state != current.state else None
