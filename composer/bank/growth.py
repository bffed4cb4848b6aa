"""Composes for the bank, away from any timeline: each target's music goes on from its newest clip.

A target with no music goes on from that of the state nearest to it, so a whole bank grows from one opening and shares its key
and timbre. The prompts, the worker and the checks are those of `play`.
"""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import msgspec

from ace_tiny.analysis.key import Key
from ace_tiny.prompt import Prompt
from ace_tiny.units import Floats
from composer.bank.clip import Clip, shifted
from composer.bank.store import Bank, is_plain, roles_of
from composer.music import policy
from composer.music.acceptance import SectionAcceptor, SectionRejected
from composer.music.commands import change
from composer.music.intensity import IntensityMap
from composer.music.prompts import SectionPrompts
from composer.music.requests import PendingRequest, request_for
from composer.music.roles import ARRANGEMENT, AUTO, INTRO, OUTRO, arranged_role
from composer.music.score import MusicTarget, Score
from composer.music.timeline import BeatMap, SectionBeats
from composer.protocol.control import Steer
from composer.protocol.worker import Ready, Section

MAX_CHAINS = 64
DRIVE_ROLES = (*dict.fromkeys(ARRANGEMENT), INTRO, OUTRO)


def bank_targets(score: Score) -> list[MusicTarget]:
  """What a score's bank holds: its states, the opening first, or else each role that a drive may ask for."""
  if not score.states:
    return (
      [replace(score.opening, arrangement=(role,)) for role in DRIVE_ROLES] if score.opening.role == AUTO else [score.opening]
    )
  return sorted((target for target, _ in score.states.values()), key=lambda target: target.state != score.opening.state)


def level_targets(score: Score) -> dict[MusicTarget, str]:
  """What a score's own levels of intensity play beyond its states, by adding a layer or a role, and a name for each."""
  if not score.states or score.intensity == IntensityMap():
    return {}
  states, targets = bank_targets(score), dict[MusicTarget, str]()
  for level in score.intensity.levels:
    changed = change(score, score.opening, None, Steer(intensity=level.threshold))
    if changed and changed.target not in states:
      targets.setdefault(changed.target, f"{target_name(changed.target)} at intensity {level.threshold:g}")
  return targets


def target_name(target: MusicTarget) -> str:
  """The name of one of `bank_targets`."""
  return target.state or roles_of(target)[0]


@dataclass
class Chain:
  """The sections that have been composed for one target."""

  acceptor: SectionAcceptor = field(default_factory=SectionAcceptor)
  newest: str | None = None  # the id of its clip
  rejections: int = 0  # in a row


class BankGrower:
  """Makes the requests that add to a bank, and banks their results. A new request takes the place of the last."""

  def __init__(self, bank: Bank, ready: Ready, seed: int):
    self._bank = bank
    self._ready = ready
    self._seed = seed
    self._prompts = SectionPrompts(bank.score.opening.prompt, bank.score.roles, 0.0)
    self._prompts.fix(*bank.tempo_and_key())
    if ready.planned:
      self._prompts.fix(ready.planned.bpm, ready.planned.keyscale)
    self._chains: dict[MusicTarget, Chain] = {}  # the one that was last asked for, last
    self._pending: PendingRequest | None = None
    self._beats = BeatMap()  # those that the pending request goes on from
    self._changed = False  # It goes on from the music of another prompt.

  @property
  def serial(self) -> int | None:
    """That of the request in flight."""
    return self._pending.request.serial if self._pending else None

  def rejections(self, target: MusicTarget) -> int:
    """How many of a target's sections in a row were unfit to play."""
    return self._chains[target].rejections if target in self._chains else 0

  def neediest(self, targets: Iterable[MusicTarget], wanted_s: float) -> MusicTarget | None:
    """The target with the least music, unless each has `wanted_s`. One whose sections keep failing waits for the others."""
    held_s = {target: seconds for target in targets if (seconds := self._bank.seconds(target)) < wanted_s}
    return min(held_s, key=lambda target: (self.rejections(target) // 2, held_s[target]), default=None)

  def request(self, target: MusicTarget, serial: int) -> PendingRequest:
    geometry = self._ready.geometry
    chain = self._chains.pop(target, None) or Chain()
    self._chains = dict([*self._chains.items(), (target, chain)][-MAX_CHAINS:])
    prefix = self._prefix(target, chain)
    prefix_frames = 0 if prefix is None else len(prefix)
    window_frames = geometry.opening_frames if prefix is None else geometry.window_frames[-1]
    role = self._role(target)
    self._prompts.fix(*self._bank.tempo_and_key())  # A run may have banked its opening since.
    plan = policy.WindowPlan(prefix_frames, prefix_frames, window_frames, geometry.guard_frames)
    # A `prepare` that is resumed with its seed must not use the same noise again.
    seed = self._seed + serial + (0 if prefix is None else zlib.crc32(prefix.tobytes()))
    stop_s = window_frames * geometry.frame_s
    request = request_for(
      target, plan, self._ready, lambda asked: self._prompts.prompt(asked, role, 0.0, stop_s), serial=serial, seed=seed
    )
    request = msgspec.structs.replace(request, prefix=prefix, opening=prefix is None)
    self._pending = PendingRequest(plan, request, target, role, at_frame=0, sent_s=0.0, for_bank=True)
    return self._pending

  def on_section(self, section: Section) -> Clip | None:
    """Check the answer to the last request, and bank it. It raises SectionRejected for one that is unfit to play."""
    pending = self._pending
    if not pending or section.serial != pending.request.serial:
      return None
    self._pending = None
    geometry = self._ready.geometry
    chain = self._chains[pending.target]
    state = policy.PolicyInput(geometry=geometry, rejections=chain.rejections)
    chain.rejections += 1
    checked = chain.acceptor.check(pending, section, state, stopping=False)

    offer = chain.acceptor.offer(pending, checked, at_sample=0, beats=self._beats, arrived_s=0.0)
    if not (clip := self._bank.add(offer, self._ready, changed=self._changed)):
      if self._bank.error:
        return None
      raise SectionRejected("too little of it is left")
    chain.acceptor.accept(offer)
    chain.newest, chain.rejections = clip.id, 0
    self._prompts.fix_from_analysis(clip.grid, clip.key)
    return clip

  def _role(self, target: MusicTarget) -> str:
    if target.role == AUTO and not target.arrangement:
      return arranged_role(len(self._bank.clips(target)) + 1)
    return min(roles_of(target), key=lambda role: self._bank.seconds(replace(target, role=role)))

  def _prefix(self, target: MusicTarget, chain: Chain) -> Floats | None:
    """The rows to go on from, or None for the opening of the piece."""
    geometry = self._ready.geometry
    self._beats, self._changed = BeatMap(), False
    while source := self._source(target, chain):
      clip, self._changed = source
      if sound := self._bank.read(clip):
        # What spoilt the last attempt may be its prefix, whose last frames were never decoded and so not checked.
        frame = max(len(sound.rows) - policy.BACK_UP_LAGS * chain.rejections * geometry.lag_frames, clip.frames // 2)
        if not self._changed:
          grid = shifted(clip.grid, -(frame - geometry.lag_frames) * geometry.frame_s)
          self._beats = BeatMap((SectionBeats(-math.inf, grid, Key()),))
        loose = self._changed or chain.acceptor.reanchor
        return sound.rows_before(frame, geometry.loose_prefix_frames if loose else geometry.prefix_frames)
    return None

  def _source(self, target: MusicTarget, chain: Chain) -> tuple[Clip, bool] | None:
    """The clip to go on from, and whether it is of another prompt."""
    if clips := self._bank.clips(target):
      followed = {clip.after for clip in clips}
      return max(reversed(clips), key=lambda clip: (clip.id == chain.newest, clip.before not in followed)), False
    others = [MusicTarget(target.prompt), *bank_targets(self._bank.score)]
    for other in sorted(others, key=lambda other: _distance(target.prompt, other.prompt)):
      if clips := self._bank.clips(other):
        return clips[chain.rejections % len(clips)], other.prompt != target.prompt or not is_plain(target)
    return None


def _distance(prompt: Prompt, other: Prompt) -> tuple[bool, bool, float]:
  """How far the model has to go from one prompt's music to another's."""
  octaves = abs(math.log2(prompt.bpm / other.bpm)) if prompt.bpm and other.bpm else 0.0
  return prompt != other, prompt.keyscale != other.keyscale, octaves
