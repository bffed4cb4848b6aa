import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from composer.protocol.renderer import Splice
from composer.renderer import playback_buffer
from composer.renderer.playback_buffer import SEAM_SAMPLES, PlaybackBuffer
from tests.composer.rig import RATE, click


class Splicing(RuleBasedStateMachine):
  """Each sample holds its own position and revision, so the output tells where it came from."""

  def __init__(self):
    super().__init__()
    self.buffer = PlaybackBuffer()
    self.timeline = np.zeros((0, 2), np.float32)
    self.last = None
    self.revision = self.seam_ends = 0
    self.heard = 0  # how much of the timeline has been played once

  @rule(back=st.sampled_from([0, 0, 1, -1, 5000]) | st.integers(0, 40_000), samples=st.integers(3 * SEAM_SAMPLES, 40_000))
  def splice(self, back, samples):
    at, self.revision = len(self.timeline) - back, self.revision + 1
    pcm = np.stack([np.arange(at, at + samples), np.full(samples, self.revision)], axis=1).astype(np.float32)
    splice = Splice(at_sample=at, pcm=pcm, revision=self.revision, loop_samples=3 * SEAM_SAMPLES)
    accepted = self.buffer.splice(splice)
    assert accepted == (self.heard <= at <= len(self.timeline))
    if accepted:
      self.timeline, self.last = np.concatenate([self.timeline[:at], pcm]), splice

  @precondition(lambda self: self.last)
  @rule(stale=st.booleans())
  def send_again(self, stale):
    old = Splice(at_sample=len(self.timeline), pcm=self.last.pcm, revision=self.last.revision - 1, loop_samples=1)
    assert self.buffer.splice(old if stale else self.last) != stale

  @precondition(lambda self: self.last)
  @rule(blocks=st.integers(1, 40), samples=st.sampled_from([1, 960, 1001]))
  def play(self, blocks, samples):
    for _ in range(blocks):
      head, loops = self.buffer.head, self.buffer.loops
      pcm = self.buffer.read(samples)
      if self.buffer.loops != loops:
        assert len(self.timeline) - head < SEAM_SAMPLES + samples, "it looped with music still queued"
        self.heard = len(self.timeline)
        self.seam_ends = self.buffer.head + SEAM_SAMPLES
      else:
        assert self.buffer.head == head + samples
        if head >= self.seam_ends:
          assert np.array_equal(pcm, self.timeline[head : head + samples])
      self.heard = max(self.heard, self.buffer.head)

  @invariant()
  def agrees(self):
    assert (self.buffer.committed, self.buffer.end, self.buffer.underruns) == (self.heard, len(self.timeline), 0)


TestSplicing = Splicing.TestCase
TestSplicing.settings = settings(max_examples=60, stateful_step_count=25)


def dry_run(loop_samples=RATE):
  tone = np.sin(2 * np.pi * 440.3 * np.arange(4 * RATE) / RATE)[:, None].repeat(2, axis=1).astype(np.float32)
  buffer = PlaybackBuffer()
  buffer.splice(Splice(at_sample=0, pcm=tone[: 2 * RATE], revision=1, loop_samples=loop_samples))
  dry = buffer.read(round(3.5 * RATE))
  assert buffer.committed == 2 * RATE
  buffer.splice(Splice(at_sample=2 * RATE, pcm=tone[2 * RATE :], revision=2, loop_samples=RATE))
  return buffer, np.concatenate([dry, buffer.read(2 * RATE)])


def test_a_dry_buffer_loops_and_rejoins_without_a_click():
  buffer, pcm = dry_run()
  assert (buffer.loops, buffer.underruns, buffer.head) == (2, 0, 3.5 * RATE) and click(pcm) < 0.01


def test_the_same_loop_clicks_with_a_cut_in_place_of_its_crossfade(monkeypatch):
  monkeypatch.setattr(playback_buffer, "crossfade", lambda leaving, coming: leaving)
  assert click(dry_run()[1]) > 0.1


def test_with_nothing_to_loop_it_counts_one_underrun():
  assert dry_run(loop_samples=0)[0].underruns == 1


def test_what_was_played_is_forgotten():
  buffer, second = PlaybackBuffer(), np.ones((RATE, 2), np.float32)
  for index in range(100):
    buffer.splice(Splice(at_sample=index * RATE, pcm=second, revision=index + 1, loop_samples=0))
    buffer.read(RATE)
  assert len(buffer._pieces) < 25
