import importlib.util
from urllib.request import urlopen
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

from ace_tiny import BadInput, Cancelled, Request
from ace_tiny.audio.files import read_audio
from ace_tiny.audio.levels import normalized
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.pipeline.extension import ending_frames, with_extension_region
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.resolve import request_warnings, resolve_without_model
from ace_tiny.pipeline.source_audio import SourceLayout
from ace_tiny.pipeline.task_inputs import noise_of
from ace_tiny.request_files import parse_requests, request_json
from ace_tiny.sampling.noise import philox_noise
from tests.ace_tiny.pipeline import oracle
from tests.material import rel_rmse

SECOND = 48_000


@pytest.mark.parametrize("name", oracle.TASKS)
def test_a_task_agrees_with_diffusers(turbo, guided, name):
  request = Request(**{"caption": oracle.CAPTION, "seed": oracle.SEED} | oracle.TASKS[name][0])
  [track] = (guided if name in oracle.GUIDED else turbo).generate(request, source=oracle.source(name))
  assert rel_rmse(track.latents[:, oracle.KEPT_CHANNELS], load_file(oracle.SAMPLE)[name]) < 1e-4


@pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs the reference extra")
def test_the_stored_results_are_those_of_diffusers():
  stored = load_file(oracle.SAMPLE)
  assert max(rel_rmse(stored[name], live) for name, live in oracle.results().items()) < 1e-5


def test_a_repaint_gives_back_the_original_samples(turbo):
  loud = np.random.default_rng(0).uniform(-1, 1, (30 * 1920 + 77, 2)).astype(np.float32)  # over the limiter's ceiling
  [track] = turbo.generate(Request("x", repainting_start=0.4, repainting_end=0.8), source=loud)
  [whole] = turbo.generate(track.request, source=track.latents)
  whole.latents = track.latents  # A source of latents has no samples to splice, so this is one plain decode.
  pcm, decoded, start, stop, fade = track.pcm(), whole.pcm(), 19_200, 38_400, 1200
  assert np.array_equal(pcm[: start - fade], loud[: start - fade]) and np.array_equal(pcm[stop + fade :], loud[stop + fade :])
  weight = np.concatenate([np.linspace(0, 1, fade + 2)[1:-1], np.ones(stop - start), np.linspace(1, 0, fade + 2)[1:-1]])[:, None]
  near = slice(start - fade, stop + fade)
  np.testing.assert_allclose(pcm[near], weight * decoded[near] + (1 - weight) * loud[near], atol=1e-5)


def test_a_repaint_changes_nothing_outside_its_region_whatever_else_is_saved_with_it(turbo):
  quiet = np.random.default_rng(0).uniform(-0.1, 0.1, (SECOND, 2)).astype(np.float32)
  saved = Request("x", seed=1, task_type="text2music", peak_clip=10, latent_shift=1, repainting_start=0.6, inference_steps=1)
  [track] = turbo.generate(saved, source=quiet)
  assert track.request.task_type == "repaint" and np.array_equal(track.pcm()[: SECOND // 2], quiet[: SECOND // 2])
  shifted, plain = (turbo.generate(replace(saved, latent_shift=shift), source=track.latents)[0].latents for shift in (1, 0))
  np.testing.assert_allclose((shifted - plain).mean(axis=1), [0] * 15 + [1] * 10, atol=1e-5)


def test_a_batch_of_retakes_varies_one_take_and_a_whole_retake_is_the_other_seed(turbo):
  request = Request("x", duration=6, inference_steps=2, solver="sde", seed=5)
  retakes = turbo.generate(replace(request, retake_variance=1, retake_seed=4, synth_batch_size=2))
  assert [(track.request.seed, track.request.retake_seed) for track in retakes] == [(5, 4), (5, 6)]
  assert rel_rmse(retakes[1].latents, turbo.generate(replace(request, seed=6))[0].latents) < 1e-5


def test_the_noise_of_each_step_is_new_in_a_retake_by_a_neighbouring_seed():
  noise = noise_of(Request(seed=5, earlier_retakes="4:0.5", retake_seed=6, retake_variance=0.5))
  correlations = np.corrcoef([noise.draw(100, number).ravel() for number in range(1, 5)])
  np.testing.assert_allclose(correlations, np.eye(4), atol=0.05)


def test_a_retake_of_a_retake_turns_the_noise_of_that_one():
  request = Request(seed=5, earlier_retakes=f"6:1, 7:{1 / 3}", retake_seed=8, retake_variance=2 / 3)  # 90, 30 and 60 degrees
  six, seven, eight = (philox_noise(seed, 4) for seed in (6, 7, 8))
  np.testing.assert_allclose(noise_of(request).draw(4), 3**0.5 / 4 * six + seven / 4 + 3**0.5 / 2 * eight, atol=1e-6)
  for wrong in ("6", "6:1.5", "-1:0.3", "6:0.3," * 101):
    with pytest.raises(BadInput, match="`earlier_retakes`"):
      Request(earlier_retakes=wrong)


@pytest.mark.parametrize(("extend", "region", "kept"), [(1, (2, 4), slice(0, 90_000)), (-1, (-1, 1), slice(-90_000, None))])
def test_an_extension_composes_over_the_silence_at_that_end_and_keeps_the_rest(turbo, extend, region, kept):
  source = np.pad(np.random.default_rng(0).uniform(-0.1, 0.1, (2 * SECOND, 2)).astype(np.float32), ((0, SECOND), (0, 0)))
  source = source[::extend]
  saved = Request("x", inference_steps=1, duration=3, task_type="cover", repainting_start=0.5, repainting_end=1)
  [track] = turbo.generate(replace(saved, extend=extend), source=source)
  assert (track.request.repainting_start, track.request.repainting_end, track.request.extend) == (*region, 0)
  assert len(pcm := track.pcm()) == 4 * SECOND and np.array_equal(pcm[kept], source[kept])
  assert resolve_without_model(track.request, source) == track.request
  assert resolve_without_model(replace(track.request, extend=extend), track.latents).duration == 5


@pytest.mark.parametrize(
  ("gains_db", "want_s"), [([0] * 9, 0), ([0] * 6 + [-6, -18, -90], 2), ([0, -90, 0], 0), ([0] * 18 + [-20] * 11 + [-90], 9)]
)
def test_an_ending_is_the_last_silence_and_a_fade_of_at_most_8_s(gains_db, want_s):
  gains = np.repeat(10 ** (np.float32(gains_db) / 20), SECOND)
  assert ending_frames(np.stack([gains, -gains], axis=1)) == 25 * want_s


def test_an_extension_takes_in_a_long_silence_at_either_end():
  pcm = np.repeat(np.float32([0] * 33 + [0.5] * 5 + [0] * 50), 2 * SECOND).reshape(-1, 2)
  after, before = (with_extension_region(Request("calm", extend=extend), pcm) for extend in (10, -10))
  assert (after.repainting_start, after.repainting_end, before.repainting_start, before.repainting_end) == (38, 98, -10, 33)


@pytest.fixture(scope="module")
def pipeline():
  return Pipeline(ModelChoice("miniature", precision="fp32", kernels="tuned"))


@pytest.mark.parametrize(
  "fields",
  [
    {"task_type": "repaint", "repainting_start": 1},
    {"task_type": "cover-nofsq", "audio_cover_strength": 0.5, "solver": "sde", "guidance_scale": 3, "dcw_scaler": 0.1},
  ],
)
def test_a_batch_takes_one_pass_and_gives_what_its_tracks_give_alone(pipeline, monkeypatch, fields):
  source = oracle.source("cover")[:131]
  calm = Request("calm", seed=1, inference_steps=3, synth_batch_size=2, **fields)
  requests = [calm, replace(calm, caption="loud drums", lyrics="la " * 400, seed=7, repainting_end=3, synth_batch_size=1)]

  def run(requests, free_bytes):
    steps = []
    pipeline.engine(calm).denoiser  # noqa: B018
    monkeypatch.setattr("ace_tiny.kernels.memory.free_bytes", lambda: free_bytes)
    tracks = list(pipeline.tracks(requests, source, None, lambda *at: steps.append(at)))
    return steps.count(("composing", 3, 3)), np.stack([track.latents for track in tracks])

  (one, together), (three, alone), (_, on_one_condition) = run(requests, 1 << 40), run(requests, 0), run([calm], 1 << 40)
  assert (one, three) == (1, 3) and np.array_equal(together, alone) and np.array_equal(on_one_condition, alone[:2])


def test_a_duration_cuts_the_source_of_a_cover(turbo):
  longer = np.concatenate([oracle.source("short_cover"), np.ones((100, 64), np.float32)])
  request = Request("x", seed=1, inference_steps=1)
  [cut], [whole] = turbo.generate(replace(request, duration=2), source=longer), turbo.generate(request, source=longer[:50])
  assert np.array_equal(cut.latents, whole.latents) and cut.request == whole.request


@pytest.mark.parametrize(
  ("fields", "want_s", "told"),
  [
    ({"duration": 4.5}, 4.48, False),
    ({"duration": 10}, 10.04, False),
    ({"duration": 20}, 10.04, True),
    ({"duration": 10.04, "repainting_start": 8, "repainting_end": 15}, 15, False),
    ({"duration": 5, "repainting_start": 1, "repainting_end": 2}, 10.04, True),
  ],
)
def test_a_duration_that_cannot_be_kept_to_is_told_once(caplog, fields, want_s, told):
  source = np.zeros((251, 64), np.float32)
  resolved = resolve_without_model(Request("x", **fields), source)
  assert (resolved.duration, resolve_without_model(resolved, source), len(caplog.messages)) == (want_s, resolved, told)


@pytest.mark.parametrize(
  ("fields", "warning"), [({"audio_codes": "1,2", "duration": 9}, "0.4 s and not 9 s"), ({"vocal_language": "banana"}, "banana")]
)
def test_a_field_without_effect_is_told(fields, warning):
  [told] = request_warnings(Request("x", **{"task_type": "text2music", "vocal_language": "en"} | fields), None, is_turbo=True)
  assert warning in told


@pytest.mark.parametrize(("fields", "scale"), [({"adapter_scale": 1}, 1), ({}, 0.5), ({"adapter": "."}, 1)])
def test_an_adapter_scale_of_one_wins_like_any_other(fields, scale):
  [request] = parse_requests(request_json(Request("x", **fields)))
  assert Pipeline(ModelChoice(adapter="lora", adapter_scale=0.5)).choose_model(request).adapter_scale == scale


@pytest.mark.parametrize(
  ("start_s", "end_s", "want"),
  [
    (0, -1, SourceLayout(250, 0, (0, 250))),
    (4.6, 9.2, SourceLayout(250, 0, (115, 230))),
    (-5, -1, SourceLayout(375, 125, (0, 125))),
    (-2, 14, SourceLayout(400, 50, (0, 400))),
    (10, 30, SourceLayout(750, 0, (250, 750))),
    (15, 30, SourceLayout(750, 0, (250, 750))),
    (3, 3.01, SourceLayout(250, 0, (75, 76))),
  ],
)
def test_the_region_on_ten_seconds(start_s, end_s, want):
  request = Request("x", task_type="repaint", repainting_start=start_s, repainting_end=end_s)
  assert SourceLayout.around(np.zeros((10 * SECOND, 2), np.float32), request) == want


@pytest.mark.parametrize(
  ("fields", "source", "cause"),
  [
    ({"task_type": "lego"}, (150, 64), "needs a base or sft model"),
    ({"task_type": "cover"}, None, "none was given"),
    ({"task_type": "repaint", "repainting_start": 7}, (150, 64), "from 7 s to 6 s is empty"),
    ({"repainting_start": -595}, (150, 64), "601 s, and the limit is 600"),
    ({"extend": 5}, None, "`extend` lengthens a recording"),
    ({"extend": 595}, (150, 64), "`extend` make 601 s"),
    ({"seed": 3, "retake_seed": 3, "retake_variance": 0.5}, None, "both 3"),
    ({"earlier_retakes": "4:0.5", "retake_seed": 4, "retake_variance": 0.5}, None, "used twice"),
    ({}, (15_001, 64), "lasts 600.04 s"),
    ({}, (2, SECOND), r"as \[samples, 2\]"),
    ({"synth_model": "acestep-v15-sft-Q8_0.gguf"}, None, "`synth_model` cannot be used"),
    ({"adapter": "nobody"}, None, "`adapter` is nobody"),
  ],
)
def test_what_cannot_be_done_is_refused_before_loading(turbo, monkeypatch, fields, source, cause):
  monkeypatch.setattr("ace_tiny.pipeline.pipeline.Pipeline.engine", lambda *_: pytest.fail("it began to load"))
  with pytest.raises(BadInput, match=cause):
    turbo.generate(Request("x", **fields), source=source and np.zeros(source, np.float32))


def test_a_variant_of_the_same_kind_stands_in(guided, caplog):
  [track] = guided.generate(Request("x", duration=6, inference_steps=1, synth_model="acestep-v15-sft-Q8_0.gguf"))
  assert track.request.synth_model == "acestep-v15-turbo" and "Using acestep-v15-turbo" in caplog.text


@pytest.mark.parametrize("stage", ["tokenizing", "preparing", "composing"])
def test_cancelling_stops_at_once_and_leaves_the_model_fit(turbo, stage):
  request, source, seen = Request(oracle.CAPTION, seed=oracle.SEED), oracle.source("short_cover"), []
  with pytest.raises(Cancelled):
    turbo.generate(request, source=source, progress=lambda *at: seen.append(at[:2]), cancelled=lambda: seen[-1] == (stage, 1))
  assert seen[-1] == (stage, 1)
  [track] = turbo.generate(request, source=source)
  assert rel_rmse(track.latents[:, oracle.KEPT_CHANNELS], load_file(oracle.SAMPLE)["short_cover"]) < 1e-4


def test_a_notebook_gets_a_player_with_the_track_in_it(turbo, tmp_path):
  [track] = turbo.generate(Request("<b>x", duration=6, inference_steps=1))
  figure = ElementTree.fromstring(track._repr_html_().replace(" controls", ""))
  with urlopen(figure.find("audio").get("src")) as sound:
    (tmp_path / "x.mp3").write_bytes(sound.read())
  assert len(read_audio(tmp_path / "x.mp3")) == pytest.approx(6 * SECOND, rel=0.01) and figure[1].text.startswith("<b>x")


def test_cancelling_a_save_writes_nothing(turbo, tmp_path):
  seen = []
  [track] = turbo.generate(Request("x", duration=6), progress=lambda *at: seen.append(at), cancelled=lambda: seen[-1][1] > 8)
  with pytest.raises(Cancelled, match="decoding"):
    track.save(tmp_path / "x.flac")
  assert not list(tmp_path.iterdir())


def test_latents_are_rescaled_and_then_shifted(turbo):
  fields = oracle.TASKS["custom_timesteps"][0] | {"seed": oracle.SEED, "latent_rescale": 0.5, "latent_shift": 0.25}
  [track] = turbo.generate(Request(oracle.CAPTION, **fields))
  assert rel_rmse(track.latents[:, oracle.KEPT_CHANNELS], 0.5 * load_file(oracle.SAMPLE)["custom_timesteps"] + 0.25) < 1e-4


@pytest.mark.parametrize("per_million", [0, 10, 999])
def test_peak_clip_puts_a_percentile_at_full_scale(per_million):
  pcm = np.random.default_rng(1).normal(0, 0.1, (3 * SECOND + 5, 2)).astype(np.float32)
  want = np.clip(pcm / np.quantile(np.abs(pcm).astype(np.float64), 1 - per_million / 1e6, method="lower"), -1, 1)
  np.testing.assert_allclose(np.concatenate(list(normalized(np.split(pcm, [0, 7, 100_000]), per_million))), want, rtol=1e-6)


@pytest.mark.parametrize(("duration", "is_cut"), [(30, True), (0, False), (90, False), (120, False)])
def test_a_source_that_is_cut_is_told_of(duration, is_cut):
  source = np.zeros((90 * 25, 64), np.float32)
  told = request_warnings(
    resolve_without_model(Request("x", vocal_language="en", duration=duration), source), source, is_turbo=True
  )
  assert told == ["`duration` cuts the source from 90 s to 30 s. Set it to 0 to keep all of it."] * is_cut
