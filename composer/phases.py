"""The state machine of a run: its phases, and the table of transitions between them.

    WARMING --ready--> BUFFERING --start--> PLAYING --outro--> OUTRO
       '-------------------'-------------------'-----------------'--fade--> FADING

Banked music starts a run that is still warming. Every phase may also end, since a run of fixed length simply finishes,
and any run may fail.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum


class Phase(StrEnum):
  """How far a run has come. It never goes back."""

  WARMING = "warming"  # The first worker is loading.
  BUFFERING = "buffering"  # The first sections are being composed.
  PLAYING = "playing"
  OUTRO = "outro"  # A `stop` has asked for an outro, and nothing else will be composed.
  FADING = "fading"  # The renderer is fading out, and the worker is no longer needed.
  ENDED = "ended"


class Trigger(Enum):
  """What moves a run from one phase to the next."""

  READY = "a worker is ready"
  START = "enough is buffered"
  OUTRO = "an outro is requested"
  FADE = "a fade is requested"
  END = "the sound is over"


# A replacement worker changes no phase, and neither does a second fade, which only sets a new length.
TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
  Phase.WARMING: {
    Trigger.READY: Phase.BUFFERING,
    Trigger.START: Phase.PLAYING,
    Trigger.FADE: Phase.FADING,
    Trigger.END: Phase.ENDED,
  },
  Phase.BUFFERING: {
    Trigger.READY: Phase.BUFFERING,
    Trigger.START: Phase.PLAYING,
    Trigger.FADE: Phase.FADING,
    Trigger.END: Phase.ENDED,
  },
  Phase.PLAYING: {
    Trigger.READY: Phase.PLAYING,
    Trigger.OUTRO: Phase.OUTRO,
    Trigger.FADE: Phase.FADING,
    Trigger.END: Phase.ENDED,
  },
  Phase.OUTRO: {
    Trigger.READY: Phase.OUTRO,
    Trigger.FADE: Phase.FADING,
    Trigger.END: Phase.ENDED,
  },
  Phase.FADING: {
    Trigger.READY: Phase.FADING,
    Trigger.FADE: Phase.FADING,
    Trigger.END: Phase.ENDED,
  },
  Phase.ENDED: {},
}


@dataclass
class RunState:
  """A run's phase, and the two holds on its sound.

  A hold is not a phase of its own. Either may begin and end in any phase, both may apply at once, and composing goes on
  under them.
  """

  phase: Phase = Phase.WARMING
  paused: bool = False  # by the listener
  parked: bool = False  # by a drive, between two trips

  def fire(self, trigger: Trigger) -> None:
    """Take a transition. One that the table lacks is a bug in the caller, and raises KeyError."""
    self.phase = TRANSITIONS[self.phase][trigger]

  @property
  def playing(self) -> bool:
    """Whether composed music is being played, so that a section can come too late."""
    return self.phase in (Phase.PLAYING, Phase.OUTRO)

  @property
  def ending(self) -> bool:
    return self.phase in (Phase.OUTRO, Phase.FADING)

  @property
  def fading(self) -> bool:
    return self.phase is Phase.FADING

  @property
  def label(self) -> str:
    """The `phase` of the status: warming, buffering, playing, paused, parked, ending or ended."""
    if self.ending:
      return "ending"
    if self.phase is not Phase.ENDED and (self.paused or self.parked):
      return "paused" if self.paused else "parked"
    return self.phase.value
