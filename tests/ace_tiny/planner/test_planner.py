import numpy as np
import pytest
from msgspec.structs import asdict, replace

from ace_tiny import BadInput, Cancelled, Request
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import cancellable
from tests.ace_tiny.planner import oracle
from tests.material import case, rel_rmse

KNOWN = Request("jazz", "la", bpm=83, duration=1.7, keyscale="G major", timesignature="4", seed=5)
METADATA = {"bpm", "keyscale", "timesignature", "vocal_language"}


def changed(plan, request):
  return {name for name, value in asdict(plan).items() if value != getattr(request, name)} - {"lm_seed", "lm_model", "lm_mode"}


def test_the_oracle_is_the_official_model():
  lm = case("lm")
  prompt, want = lm["prompt_ids"].ravel().tolist(), lm["logits"].reshape(-1, lm["logits"].shape[-1])
  assert rel_rmse(oracle.logits(prompt + lm["continuation_ids"].ravel().tolist())[len(prompt) - 1 :], want) < 1e-5


@pytest.mark.parametrize("scale", [1, 4])
def test_each_code_is_the_likeliest_under_guidance(planner, scale):
  [plan] = planner.plan(replace(KNOWN, lm_temperature=0, lm_cfg_scale=scale))
  block = "bpm: 83\ncaption: jazz\nduration: 1\nkeyscale: G major\ntimesignature: 4"
  written = [oracle.FIRST_CODE + code for code in plan.codes()[:-1]]
  own, null = (
    oracle.logits(oracle.ids(f"{oracle.chat(oracle.GENERATE, user)}<think>\n{think}\n</think>\n\n") + written)[
      -8:, oracle.FIRST_CODE :
    ]
    for user, think in [("# Caption\njazz\n\n# Lyric\nla\n", block), ("NO USER INPUT", "")]
  )
  assert plan.codes() == (null + scale * (own - null)).argmax(axis=1).tolist()
  assert (plan.codes() == own.argmax(axis=1).tolist()) == (scale == 1)


@pytest.mark.parametrize(
  ("fields", "want"),
  [
    ({}, {"audio_codes"}),
    ({"bpm": 0}, {"audio_codes", "bpm", "caption", "vocal_language"}),
    ({"keyscale": "", "use_cot_caption": False, "vocal_language": "unknown"}, {"audio_codes", "keyscale"}),
    ({"lyrics": "", "vocal_language": "fr", "keyscale": "D dorian"}, {"audio_codes", "caption", "lyrics"}),
    ({"lm_mode": "inspire", "duration": 0, "use_cot_caption": False}, {"caption", "duration", "vocal_language"}),
    ({"lm_mode": "format", "vocal_language": "fr"}, {"caption", "lyrics"}),
    ({"lm_mode": "format", "vocal_language": "fr", "lyrics": "[Instrumental]"}, {"caption"}),
    ({"bpm": 0, "audio_codes": "1,2"}, set()),
    ({"bpm": 0, "task_type": "repaint"}, set()),
  ],
)
def test_only_what_is_open_is_filled(planner, fields, want):
  [plan] = planner.plan(request := replace(KNOWN, **fields))
  assert changed(plan, request) == want and plan.lm_mode == "generate"
  assert "audio_codes" not in want or len(plan.codes()) == 8


def test_the_count_of_codes_is_exact(planner):
  durations = [0.1, 0.6, 1.4, 2.2, 4.6, 12]
  assert [len(planner.plan(replace(KNOWN, duration=each))[0].codes()) for each in durations] == [1, 3, 7, 11, 23, 60]


def test_a_batch_is_its_consecutive_seeds_planned_alone(planner, monkeypatch):
  monkeypatch.setattr("ace_tiny.planner.planner.MAX_BATCH", 2)
  request = Request("jazz", duration=1, seed=5, lm_seed=40)
  plans = planner.plan(replace(request, lm_batch_size=3))
  assert plans == [planner.plan(replace(request, seed=5 + i, lm_seed=40 + i))[0] for i in range(3)]
  assert len({plan.audio_codes for plan in plans}) == len({plan.caption for plan in plans}) == 3


def test_a_random_seed_is_kept_and_repeats_the_plan(planner):
  [first], [second] = (planner.plan(replace(KNOWN, seed=-1)) for _ in range(2))
  assert first.seed != second.seed and planner.plan(replace(KNOWN, seed=first.seed)) == [first]


def test_understanding_keeps_the_codes_and_their_length(planner):
  heard = planner.understand([3, 63_999, 5], Request("ignored", bpm=31, seed=1))
  assert changed(heard, Request(seed=1)) == METADATA | {"caption", "lyrics", "duration", "audio_codes"}
  assert (heard.codes(), heard.duration) == ([3, 63_999, 5], 0.6)
  assert heard == planner.understand(heard.codes(), Request(seed=1, lm_temperature=0.3, lm_top_p=1))


@pytest.mark.parametrize("stage", ["planning", "writing audio codes"])
def test_cancelling_stops_at_once_and_leaves_the_planner_fit(planner, stage):
  request, seen = replace(KNOWN, bpm=0), []
  before = planner.plan(request)
  with pytest.raises(Cancelled):
    planner.plan(request, cancellable(lambda *at: seen.append(at[:2]), lambda: seen[-1] == (stage, 2)))
  assert seen[-1] == (stage, 2) and planner.plan(request) == before


@pytest.mark.parametrize(
  ("call", "cause"),
  [
    (lambda planner: planner.plan(Request(" ")), "caption is empty"),
    (lambda planner: planner.plan(Request("x", "ø " * 3000)), "reads 4,096"),
    (lambda planner: planner.understand([]), "0.2 to 600 s"),
    (lambda planner: planner.understand(np.zeros(3001, int)), "600.2 s"),
  ],
)
def test_bad_input_is_refused_before_loading(planner, monkeypatch, call, cause):
  monkeypatch.setattr(Planner, "network", lambda *_: pytest.fail("it began to load"))
  with pytest.raises(BadInput, match=cause):
    call(planner)
