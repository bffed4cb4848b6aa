"""Hours of play are simulated on clips that have no sound. What was played is then judged from the passages alone."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from composer.backends.base import GEOMETRY
from composer.bank.clip import Clip, Sound, bar_samples
from composer.bank.player import PRE_ROLL_SAMPLES, BankPlayer
from composer.bank.store import roles_of
from composer.music.timeline import BeatMap
from composer.renderer.effects import crossfade
from tests.composer.bank.rig import CALM, FRAME, RATE, WILD, song, sound_of

STATES = [replace(CALM, role=role) for role in ("verse", "chorus", "bridge", "prechorus")]
SILENCE = Sound(np.broadcast_to(np.float32(0), (700 * FRAME, 2)), np.zeros((724, 1), "f"), np.zeros((276, 1), "f"))


def chain(role, count, bpm, name=""):
  """Clips of 28 s that follow one another. With no tempo they have no beat."""
  for number in range(count):
    beats_s = np.arange(0, 28 * count, 60 / bpm) - 28 * number if bpm else np.zeros(0)
    first = int(np.searchsorted(beats_s, 0))
    grid = BeatGrid(bpm, tuple(beats_s[(beats_s >= 0) & (beats_s < 28)]), float(bool(bpm)), 4, -first % 4)
    bars = bar_samples(grid, 700 * FRAME)
    names = {"id": f"{name}{role}{number}", "after": f"{name}{role}{number - 1}", "before": f"{name}{role}{number}"}
    rest = {"geometry": GEOMETRY, "provenance": {}, "key": Key(), "gain_db": 0.0, "bpm": bpm, "keyscale": None}
    yield Clip(role=role, frames=700, grid=grid, bars=bars, harmony=bytes(12 * len(bars) + 12), **names, **rest)


class SilentBank:
  def __init__(self, *chains):
    self.all, self.added = [*itertools.chain(*chains)], set()

  def clips(self, target):
    return [clip for clip in self.all if clip.role in roles_of(target)]

  def read(self, clip):
    return SILENCE


def simulate(bank, seconds, states, change_every_s=np.inf, seed=0):
  """The passages, each with the sample at which the next took over."""
  player, rng, target = BankPlayer(bank, seed), random.Random(seed), states[0]
  passages, change_at = [player.enter(target, 0)], change_every_s * RATE
  while (last := passages[-1]).at_sample < seconds * RATE:
    player.on_passage(last)
    if change_at < last.end_sample - 4 * RATE:
      target = rng.choice([state for state in states if state != target])
      passages.append(player.enter(target, round(max(change_at, last.at_sample + RATE))))
      change_at += rng.expovariate(1 / change_every_s) * RATE
    else:
      passages.append(player.follow(target, BeatMap(), max(last.at_sample, last.end_sample - 6 * RATE), last.end_sample))
      assert last.at_sample < passages[-1].at_sample <= last.end_sample - passages[-1].fade_samples
  return [(passage, following.at_sample) for passage, following in itertools.pairwise(passages)]


def longest_repeat_s(played):
  """Two stretches are the same if they are of the same samples of the same clips, at one lag."""
  by_clip, overlaps = {}, {}
  for passage, until in played:
    clip, start, _, at = passage.span
    for other_start, other_stop, other_origin in by_clip.setdefault(clip.id, []):
      if (low := max(start, other_start)) < (high := min(start + until - at, other_stop)):
        overlaps.setdefault(round((at - start - other_origin) / 100), []).append((at - start + low, at - start + high))
    by_clip[clip.id].append((start, start + until - at, at - start))
  longest = 0
  for spans in overlaps.values():
    began, end = spans[0]
    for low, high in spans:
      began, end = began if low - end < RATE else low, high
      longest = max(longest, end - began)
  return longest / RATE


@pytest.mark.parametrize(("states", "change_every_s"), [(1, np.inf), (4, 36), (4, 9)])
def test_an_hour_of_music_plays_for_an_hour_with_no_half_minute_twice(states, change_every_s):
  bank = SilentBank(
    *(chain(state.role, 129 // states, bpm) for state, bpm in zip(STATES[:states], (120, 97, None, 141), strict=False))
  )
  assert longest_repeat_s(simulate(bank, 3600, STATES[:states], change_every_s)) < 25


@pytest.mark.parametrize("bpm", [61, None])
def test_so_do_five_minutes_of_music(bpm):
  assert 5 < longest_repeat_s(simulate(SilentBank(chain("verse", 11, bpm)), 3600, STATES[:1])) < 30


def test_one_clip_never_runs_out_and_its_repeats_would_be_noticed():
  played = simulate(SilentBank(chain("verse", 1, 120)), 300, STATES[:1])
  again = [
    (replace(passage, span=passage.span._replace(at_sample=passage.at_sample + 999 * RATE)), until + 999 * RATE)
    for passage, until in played
  ]
  assert longest_repeat_s(played + again) > 280


def test_fresh_music_needs_few_joins_and_each_seed_starts_elsewhere():
  runs = [simulate(SilentBank(chain("verse", 129, 97)), 1800, STATES[:1], seed=seed) for seed in range(3)]
  assert len({run[0][0].span.clip.id for run in runs}) == 3
  assert all(sum(passage.fade_samples > 0 for passage, _ in run) < 10 for run in runs)


def test_new_music_is_mixed_in_and_a_drives_roles_take_turns():
  bank = SilentBank(chain("verse", 60, 120), chain("bridge", 60, 120))
  roles = [passage.role for passage, _ in simulate(bank, 600, [replace(CALM, role="auto", arrangement=("verse", "bridge"))])]
  assert 5 <= len(list(itertools.groupby(roles))) <= 9

  player = BankPlayer(bank, 0)
  player.on_passage(passage := player.enter(CALM, 0))
  bank.all += chain("verse", 1, 120, "new ")
  bank.added = {"new verse0"}
  while passage.span.clip.id != "new verse0":
    player.on_passage(passage := player.follow(CALM, BeatMap(), passage.end_sample - 6 * RATE, passage.end_sample))
    assert passage.at_sample < 120 * RATE


def test_joins_keep_the_bar_to_the_sample_and_the_latents_lie_under_the_sound(bank):
  player = BankPlayer(bank, 3)
  passage = player.enter(WILD, beat := 123_457)
  pcm, bar_s = np.zeros((beat, 2), "f"), 240 / 137
  assert passage.at_sample == beat - PRE_ROLL_SAMPLES
  for _ in range(7):
    player.on_passage(passage)
    at, fade = passage.at_sample, passage.fade_samples
    pcm = np.concatenate([pcm[:at], crossfade(pcm[at : at + fade], passage.pcm[:fade]), passage.pcm[fade:]])

    origin = passage.at_frame * FRAME + passage.shift_samples
    assert abs(passage.shift_samples) <= FRAME // 2 and len(passage.rows) == (len(pcm) - origin) // FRAME + 24
    assert np.abs(sound_of(passage.rows[1:-24]) - pcm[origin + FRAME :])[FRAME:].max() < 1e-4
    assert passage.lead[-1, 0] + 1 == passage.rows[0, 0]

    song_s = passage.rows[0, 0] / 25 - origin / RATE  # what to add to a time of the timeline for that of the song
    bars = (beat / RATE + song_s - song(137)[1][0]) / bar_s
    assert abs(bars - round(bars)) * bar_s < 0.03
    passage = player.follow(WILD, BeatMap(), passage.end_sample - 6 * RATE, passage.end_sample)


def test_a_damaged_clip_is_passed_over_and_an_empty_state_offers_nothing(bank):
  player, (spoilt, whole) = BankPlayer(bank, 0), bank.clips(CALM)
  path = next(bank.folder.path.glob(f"*/{spoilt.id}*"))
  path.write_bytes(path.read_bytes()[:-9] + bytes(9))
  assert {player.enter(CALM, 0).span.clip.id for _ in range(9)} == {whole.id}
  assert player.enter(replace(CALM, role="bridge"), 0) is None
