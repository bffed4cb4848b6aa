"""The settings of a run that decide its music, and the reading of the recordings among them."""

from dataclasses import dataclass
from pathlib import Path

from ace_tiny.audio.files import read_audio, read_tail
from ace_tiny.audio.transforms import timbre_excerpt
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.archive.resume import Resumed
from composer.backends.base import GEOMETRY
from composer.backends.identity_file import Identity
from composer.music.acceptance import unfaded_samples
from composer.music.loudness import HOP_SAMPLES, BandPowers
from composer.music.playlist import QueuedRequest
from composer.music.prompts import SectionPrompts
from composer.music.roles import AUTO, INTRO
from composer.music.score import Score
from composer.protocol.worker import Geometry, Hello

SOURCE_TAIL_S = 60.0  # enough to reach back past a song's fade-out
MIN_SOURCE_S = 0.2


@dataclass(frozen=True, kw_only=True)
class RunConfig:
  """What a run is asked to play. `SessionSetup` says where it is composed, and where it goes."""

  score: Score
  seed: int
  total_samples: int | None = None  # None plays until it is stopped
  source: Floats | None = None  # PCM to go on from
  resumed: Resumed | None = None  # or state to go on from
  resumed_prompt: Prompt | None = None  # with the tempo and key that this state has
  requests: tuple[QueuedRequest, ...] = ()  # an earlier run's: the one that was playing, and those that were waiting
  reference: Floats | None = None  # PCM that gives the timbre
  identity: Identity | None = None
  schedule_start_s: float | None = (
    None  # the Unix time at which the run begins. On the virtual clock, None is the schedule's origin.
  )

  @property
  def lyrics_from_s(self) -> float:
    """How far the lyrics have come at the start of the timeline. They begin after the user's own audio."""
    if self.resumed:
      return self.resumed.lyrics_from_s
    return 0.0 if self.source is None else -min(len(self.source) / SAMPLE_RATE, GEOMETRY.prefix_frames * GEOMETRY.frame_s)

  @property
  def start_unix_s(self) -> float:
    """The time of day at the start of a run on the virtual clock."""
    if self.schedule_start_s is not None:
      return self.schedule_start_s
    return self.score.schedule.origin_s if self.score.schedule else 0.0

  @property
  def goes_on(self) -> bool:
    """Whether the run opens with the end of a recording or of an earlier run."""
    return self.source is not None or self.resumed is not None

  def section_prompts(self) -> SectionPrompts:
    prompts = SectionPrompts(self.score.opening.prompt, self.score.roles, self.lyrics_from_s)
    if self.resumed_prompt:
      prompts.fix(self.resumed_prompt.bpm, self.resumed_prompt.keyscale)
    return prompts

  def hello(self, paced: bool) -> Hello:
    """The first message to the worker. Music that goes on from something takes its tempo and key from that, not a planner."""
    opening = self.score.opening
    identity = self.identity.to_bytes() if self.identity else None
    role = INTRO if opening.role == AUTO else opening.role
    prompt = self.section_prompts().prompt(opening.prompt, role, 0, GEOMETRY.opening_frames * GEOMETRY.frame_s)
    plans = not (prompt.bpm and prompt.keyscale) and self.source is None and not self.resumed and not identity
    return Hello(
      prompt=prompt, paced=paced, reference=self.reference, identity=identity, planner_seed=self.seed if plans else None
    )

  def given_frames(self, geometry: Geometry) -> int:
    """How much of the opening is not new."""
    if self.resumed:
      return len(self.resumed.rows)
    return 0 if self.source is None else min(len(self.source) // geometry.frame_samples, geometry.prefix_frames)

  def opening_prefix(self, frames: int, geometry: Geometry) -> tuple[Floats | None, Floats | None]:
    """What the opening goes on from: the state of an earlier run, and the PCM of a recording. Either may be None."""
    rows = self.resumed.rows if self.resumed and frames else None
    return rows, None if self.source is None else self.source[-frames * geometry.frame_samples :]


def read_source(path: Path) -> Floats:
  """The end of a recording, without its fade-out or closing silence: the model would carry those on."""
  pcm = read_tail(path, SOURCE_TAIL_S)
  if len(pcm) < MIN_SOURCE_S * SAMPLE_RATE:
    raise BadInput(f"{path} is too short to go on from. Use at least {MIN_SOURCE_S} s of sound.")
  if not (samples := unfaded_samples(BandPowers.of(pcm))):
    raise BadInput(f"{path} is silent in its last {len(pcm) / SAMPLE_RATE:.0f} s. Cut it where the music still plays.")
  return pcm[:samples] if samples + HOP_SAMPLES <= len(pcm) else pcm


def read_reference(path: Path) -> Floats:
  """The excerpt of a recording that gives the timbre."""
  return timbre_excerpt(read_audio(path))
