"""A run's use of its bank: which banked music to play, what to store, and what to compose while the worker is free."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import replace

from ace_tiny.units import SAMPLE_RATE
from composer import events
from composer.bank.clip import Clip
from composer.bank.growth import BankGrower, bank_targets
from composer.bank.player import PRE_ROLL_SAMPLES, BankPlayer, Passage
from composer.bank.store import FULL_S, Bank, is_plain
from composer.music.acceptance import SectionAcceptor, SectionRejected, SpliceOffer
from composer.music.policy import PolicyInput
from composer.music.requests import MAX_REJECTIONS, PendingRequest
from composer.music.score import MusicTarget
from composer.music.targets import without_drive
from composer.music.timeline import BeatMap
from composer.protocol.renderer import Position
from composer.protocol.worker import Ready, Section

NOTICE_SAMPLES = SAMPLE_RATE * 50 // 1000  # to read a passage and hand it over. If that takes longer, its start is skipped.
IDLE_S = 180.0  # of each state, which a worker that keeps up composes in its spare time
FIRST_S = 15.0  # of each state, which a worker that does not keep up composes once the playing state has twice as much
REST_S = 15.0  # No idle work follows a change that had to be composed, since one change brings another.
LOOK_EVERY_S = 1.0  # for what the bank lacks
RETRY_S = 600.0  # While the bank cannot be written, a worker that is behind composes for it only this often.


class Banking:
  """Connects the scheduler to a bank. What is composed for the bank alone is checked and stored by any `executor`."""

  def __init__(self, bank: Bank, seed: int, executor: Executor | None = None):
    self.bank = bank
    self._seed = seed
    self._executor = executor
    self._player = BankPlayer(bank, seed)
    self._targets = bank_targets(bank.score)
    self._grower: BankGrower | None = None
    self._storing: list[tuple[MusicTarget, Future[events.Banked]]] = []
    self._needy: MusicTarget | None = None
    self._grown_s: dict[MusicTarget, float] = defaultdict(float)  # for each of `_targets`, in this run
    self._look_again_s = self._rests_until_s = self._stored_s = -math.inf

  def on_ready(self, ready: Ready) -> None:
    self._grower = self._grower or BankGrower(self.bank, ready, self._seed)

  # Playing

  def holds(self, target: MusicTarget) -> bool:
    return bool(self.bank.clips(target))

  def is_warm(self, target: MusicTarget) -> bool:
    """Whether it has music from before this run. A run that began on its own opening alone would soon repeat it."""
    return any(clip.id not in self.bank.added for clip in self.bank.clips(target))

  def covers(self, target: MusicTarget) -> bool:
    """Whether there is music to fill in with. For a drive, that of its other roles will do."""
    return self.holds(target) or (target.arrangement is not None and self.holds(without_drive(target)))

  def filler(self, wanted: MusicTarget, playing: MusicTarget) -> MusicTarget:
    """Whose music fills a wait. Until a target has any the old goes on, if the new can then come in by way of the bank."""
    return playing if not self.covers(wanted) and not self.bank.error else wanted

  def open(self, target: MusicTarget) -> Passage | None:
    return self._player.enter(target, 0)

  def enter(self, target: MusicTarget, beats: BeatMap, position: Position, *, on_bar: bool) -> Passage | None:
    """The target's music from the next beat or bar, or from where the queued music ends if that is sooner."""
    earliest_s = (position.committed + NOTICE_SAMPLES + PRE_ROLL_SAMPLES) / SAMPLE_RATE
    beat_s = beats.next_bar(earliest_s) if on_bar else beats.next_beat(earliest_s)
    return self._player.enter(target, min(round(beat_s * SAMPLE_RATE), position.queued + PRE_ROLL_SAMPLES))

  def follow(self, target: MusicTarget, beats: BeatMap, position: Position) -> Passage | None:
    if not self.covers(target):
      return None
    return self._player.follow(target, beats, position.committed + NOTICE_SAMPLES, position.queued)

  def on_passage(self, passage: Passage) -> None:
    self._player.on_passage(passage)

  def on_spliced(self, offer: SpliceOffer, ready: Ready, now_s: float, *, keeps_up: bool) -> None:
    """Bank a section that the renderer has taken. A worker that keeps up banks no blend: a fader should revise, and not jump."""
    pending, splice = offer.pending, offer.splice
    clip = None
    if pending.changed or pending.plan.revises:
      self._rests_until_s = now_s + REST_S
    if self.takes(pending) and (is_plain(pending.target) or not keeps_up) and self.bank.seconds(pending.target) < FULL_S:
      clip = self.bank.add(offer, ready, changed=pending.changed)
    self._player.on_section(splice.at_sample, splice.at_sample + len(splice.pcm), clip)

  def takes(self, pending: PendingRequest) -> bool:
    return not (pending.plan.revises or pending.plan.final)

  # Growing

  def wants_more(self, now_s: float) -> bool:
    """Whether some state has too little music, and idle time may go to it."""
    if self._grower and not self._storing and now_s >= self._look_again_s:
      self._look_again_s = now_s + LOOK_EVERY_S
      # A small bank evicts as much as it gains, so what it holds alone would never end the work.
      unfinished = [target for target in self._targets if self._grown_s[target] < IDLE_S]
      self._needy = None if self.bank.error else self._neediest(unfinished, IDLE_S)
    return self._needy is not None and now_s >= self._rests_until_s

  def request(self, wanted: MusicTarget, serial: Callable[[], int], now_s: float, *, behind: bool) -> PendingRequest | None:
    """Work for a worker that the timeline does not need now. One that is `behind` the listener takes all it can get."""
    if not self._grower or self._storing or (self.bank.error and now_s < self._stored_s + RETRY_S):
      return None
    target = self._needy if self.wants_more(now_s) else None
    if behind:
      target = self._neediest([wanted], 2 * FIRST_S) or self._neediest(self._targets, FIRST_S)
      target = target or self._neediest([wanted], FULL_S) or self._neediest(self._targets, IDLE_S) or wanted
    return replace(self._grower.request(target, serial()), sent_s=now_s) if target else None

  def on_section(self, pending: PendingRequest, section: Section, ready: Ready, now_s: float) -> None:
    """Store a section that has no place on the timeline. Finding its beats takes too long for the daemon's own thread."""

    def store() -> events.Banked:
      clip = None
      with contextlib.suppress(SectionRejected):
        clip = self._store(pending, section, ready)
      return events.Banked(
        serial=section.serial,
        name=pending.target.state or pending.target.prompt.caption,
        timing=section.timing,
        busy_s=now_s - pending.sent_s,
        new_s=clip.seconds if clip else 0.0,
      )

    future: Future[events.Banked] = self._executor.submit(store) if self._executor else Future()
    if not self._executor:
      future.set_result(store())
    self._storing.append((pending.target, future))
    self._stored_s = now_s

  def is_storing(self, target: MusicTarget) -> bool:
    return any(each == target for each, _ in self._storing)

  def stored(self) -> list[events.Banked]:
    """What has become of sections since the last call."""
    done = []
    while self._storing and self._storing[0][1].done():
      target, future = self._storing.pop(0)
      done.append(future.result())
      if target in self._targets:
        self._grown_s[target] += done[-1].new_s
      self._look_again_s = -math.inf
    return done

  def _store(self, pending: PendingRequest, section: Section, ready: Ready) -> Clip | None:
    if self._grower and self._grower.serial == section.serial:
      return self._grower.on_section(section)
    acceptor = SectionAcceptor()
    checked = acceptor.check(replace(pending, at_frame=0), section, PolicyInput(geometry=ready.geometry), stopping=False)
    offer = acceptor.offer(pending, checked, at_sample=0, beats=BeatMap(), arrived_s=0.0)
    return self.bank.add(offer, ready, changed=pending.changed)

  def _neediest(self, targets: list[MusicTarget], wanted_s: float) -> MusicTarget | None:
    assert self._grower
    return self._grower.neediest([each for each in targets if self._grower.rejections(each) < MAX_REJECTIONS], wanted_s)
