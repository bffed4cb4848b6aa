"""The messages between the daemon and the renderer. Positions are in samples."""

from ace_tiny.units import Floats
from composer.protocol.wire import Message, Refused

OPEN_HZ = 20_000.0  # a low-pass filter set this high is off
NOTICE_S = 0.12  # for a timed message: the last position may be 50 ms old, and the daemon has to send it
LATE_S = 0.05  # A cue that starts later than this after its sample counts as late.


class Splice(Message, frozen=True, kw_only=True):
  """Put `pcm` on the timeline and drop all that was queued after `at_sample`. Sending it again changes nothing."""

  at_sample: int
  pcm: Floats
  revision: int  # rises with each splice
  gain_db: float = 0.0  # what brings this music to the target loudness
  loop_samples: int  # how much of it to repeat if nothing follows in time
  final: bool = False
  fade_samples: int = 0  # It fades in over what was queued. Such a splice is never late: what the listener has passed is skipped.
  keeps_rest: bool = False  # It also fades out, and what was queued goes on after it.


class Start(Message, frozen=True):
  """Begin playback: the prebuffer is full."""


class Advance(Message, frozen=True):
  """Move the virtual clock."""

  until_sample: int


class Controls(Message, frozen=True, kw_only=True):
  """Set the gain, the low-pass filter and the pause."""

  gain_db: float = 0.0
  lowpass_hz: float = OPEN_HZ
  paused: bool = False
  at_sample: int = 0  # on the output's clock. Until then the last ones hold.
  over_s: float = 0.0  # how long the gain and the filter take to get there


class Duck(Message, frozen=True):
  """Turn the music down for a while."""

  duration_s: float


class Cue(Message, frozen=True):
  """Play a short sound over the music."""

  pcm: Floats
  at_sample: int | None = None  # on the output's clock; None is at once


class Rest(Message, frozen=True):
  """Fade the music out, but not the cues, and then keep its place."""

  at_sample: int  # on the output's clock
  fade_s: float


class Wake(Message, frozen=True):
  """End a rest."""


class Release(Message, frozen=True):
  """Fade out and end."""

  fade_s: float


class Position(Message, frozen=True, kw_only=True):
  """The renderer's whole state, so that a lost message is made good by the next."""

  played: int = 0  # on the output's clock, which also counts warm-up sound, loops and pauses
  head: int = 0  # where the timeline is being read, which goes back in a fallback loop
  committed: int = 0  # the furthest it has been read; nothing before this can change
  queued: int = 0  # where its PCM ends
  accepted_revision: int = 0
  refused_revision: int = 0
  min_buffer: int | None = None
  warm_up: int = 0
  fallback_loops: int = 0
  skipped: int = 0  # of loops that a splice with a fade has cut short
  underruns: int = 0
  timed_cues: int = 0
  late_cues: int = 0
  latest_cue: int = 0  # how far behind its sample one has started
  latency_s: float = 0.0
  marked_sha256: str = ""  # of the sound before the destination's mark, once that is written
  pcm_sha256: str = ""
  ended: bool = False
  error: str | None = None  # Before `ended`, it tells of a recording that has stopped while the music goes on.
  archive_error: str | None = None  # why the archive stores no more sound
  backlog: int = 0  # the writes that are waiting for the disk. `ended` comes only after the last.


class Sound(Message, frozen=True):
  """A block of the output, for a tap."""

  pcm: Floats
  head: int  # as in `Position`, at the block's end


ToRenderer = Splice | Start | Advance | Controls | Duck | Cue | Rest | Wake | Release
FromRenderer = Position | Refused
