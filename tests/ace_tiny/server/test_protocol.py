"""ace-server's routes on the miniature. The forms are from its source, and the numbers from the official model."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.ace_tiny.server.rig import BELL, TONE, form, parts_of, wav
from tests.material import CASES, case, rel_rmse

KNOWN = BELL | {"lyrics": "la", "bpm": 90, "keyscale": "C major", "timesignature": "4"}
LATENTS, MP3, WAV, JSON = "application/octet-stream", "audio/mpeg", "audio/wav", "application/json"


def pcm_of(content):
  return soundfile.read(io.BytesIO(content), dtype="float32")[0]


def frames(content):
  return np.frombuffer(content, "<f4").reshape(-1, 64)


def test_a_track_is_the_official_one_and_latents_win_over_audio(server):
  given, official = json.loads((CASES / "requests.json").read_bytes())["e2e_reference"]["request"], case("e2e_reference")
  request = {name: value for name, value in given.items() if name not in ("language", "reference")} | {"output_format": "wav32"}
  response = server.result("synth", *form(request=request, ref_audio=b"never read", ref_latents=official["reference"].tobytes()))
  assert response.headers["Content-Type"] == "multipart/mixed; boundary=ace-batch-boundary"
  (audio_type, audio), (latent_type, latents) = parts_of(response)
  assert (audio_type, latent_type) == (WAV, LATENTS)
  assert rel_rmse(frames(latents), official["latents"][0]) < 3e-4
  assert rel_rmse(np.stack([pcm_of(audio)[start : start + 3840].T for start in official["pcm_starts"]]), official["pcm"]) < 2e-3


def test_the_codec_goes_both_ways(server):
  encoding, decoding = case("vae_encode"), case("vae_decode")
  [(kind, latents)] = parts_of(server.result("vae", *form(audio=wav(encoding["pcm"][0].T))))
  assert kind == LATENTS and rel_rmse(frames(latents), encoding["mean"][0]) < 1e-4
  body = form(src_latents=decoding["latents"].tobytes(), request={"output_format": "wav32"})
  [(kind, audio)] = parts_of(server.result("vae", *body))
  assert kind == WAV and rel_rmse(pcm_of(audio).T, decoding["pcm"][0]) < 1e-4


def test_plans_feed_a_batch_framed_as_upstream_frames_it(server):
  plans = json.load(server.result("lm", KNOWN | {"lm_batch_size": 2, "lm_model": "acestep-5Hz-lm-4B-Q8_0.gguf"}))
  assert [(plan["seed"], plan["audio_codes"].count(",")) for plan in plans] == [(7, 1), (8, 1)]
  body = server.result("synth", plans).read()
  track = (
    rb"--ace-batch-boundary\r\nContent-Type: audio/mpeg\r\n\r\n.+?\r\n--ace-batch-boundary\r\n"
    rb'Content-Type: application/octet-stream\r\nContent-Disposition: form-data; name="latent"\r\n\r\n.{2560}\r\n'
  )
  assert re.fullmatch(2 * track + rb"--ace-batch-boundary--\r\n", body, re.DOTALL)


def test_what_understand_gives_is_a_request_for_synth(server):
  audio = wav(case("vae_encode")["pcm"][0].T)
  job = server.submit("understand", *form(audio=audio, request={"seed": 1, "lm_temperature": 10}))  # It then stops sooner.
  assert server.ended(job)["status"] == "done"
  (json_type, text), (latent_type, latents) = parts_of(server.open(f"{job}&result=1"))
  [described] = json.loads(text)
  assert (json_type, latent_type, len(frames(latents)), described["audio_codes"].count(",")) == (JSON, LATENTS, 16, 3)
  again = server.submit("synth", *form(request=server.open(f"{job}&result=1&file=requests.json").read(), audio=audio))
  assert server.ended(again)["files"] == ["0.mp3", "0.vae", "0.json"]
  assert json.load(server.open(f"{again}&result=1&file=0.json"))["caption"] == described["caption"]


def test_a_wav_is_normalised_to_upstreams_level(server):
  (kind, audio), _ = parts_of(server.result("synth", BELL | {"output_format": "wav16", "instrumental": True}))
  assert (kind, soundfile.info(io.BytesIO(audio)).subtype) == (WAV, "PCM_16")
  assert np.abs(pcm_of(audio)).max() > 0.999


def test_a_job_takes_its_sounds_from_the_library_and_keeps_its_tracks_there(studio):
  source, timbre = studio.add("a" * 16)["id"], studio.add("b" * 16, audio=(other := wav(np.ones(8000) / 4, 8000)))["id"]
  request = BELL | {"extend": 0.4, "shift": 2, "synth_batch_size": 2, "output_format": "wav16", "user": "me"}
  body = form(request=request, ref_latents=case("e2e_reference")["reference"].tobytes())  # which spare the timbre's encoding
  with studio.frozen():
    job = studio.submit(f"synth?id={'c' * 16}&keep=1&source={source}&reference={timbre}&name=%3Cb%3E", *body)
    [inputs] = studio.scratch.glob(f"*/{'c' * 16}/inputs")
    assert [(inputs / part).read_bytes() for part in ("audio", "ref_audio")] == [TONE, other]
  ids = studio.ended(job)["takes"]
  take = studio.ask(f"library/{ids[1]}")[1]
  assert (len(ids), take["name"], take["parent"], take["reference"], take["seconds"]) == (2, "<b>", source, timbre, 1.4)
  assert (take["extend"], take["left_open"]) == (0.4, ["guidance_scale", "solver"])
  assert "`user`" in take["warnings"][0] and json.loads(take["request"])["seed"] == 8
  for kept, name in (("audio.wav", "1.wav"), ("latents.vae", "1.vae"), ("request.json", "1.json")):
    assert studio.open(f"library/{ids[1]}/{kept}").read() == studio.open(f"{job}&result=1&file={name}").read()
  assert np.abs(pcm_of(studio.open(f"library/{ids[1]}/audio.wav").read())[:24_000]).max() == pytest.approx(0.25, abs=0.02)
  assert "takes" not in studio.ended(studio.submit("synth", BELL)) and studio.ask("library")[1]["total"] == 4


def test_a_track_that_cannot_be_kept_stays_with_its_job(studio):
  with studio.frozen():
    job = studio.submit("synth?keep=1", BELL | {"output_format": "wav16"})
    shutil.rmtree(studio.library)
    studio.library.touch()
  try:
    state = studio.ended(job)
    assert (state["status"], state["takes"], "--library" in state["warnings"][0]) == ("done", [], True)
    assert soundfile.info(io.BytesIO(studio.open(f"{job}&result=1&file=0.wav").read())).duration == 0.4
    status, answer = studio.ask("synth?keep=1", BELL)
    assert (status, "Cannot write the library" in answer["error"]) == (503, True)
  finally:
    studio.library.unlink()


def test_a_job_sent_twice_under_one_id_is_one_job_and_tells_its_warnings(server):
  route, request = "synth?id=00112233445566ff", BELL | {"track": "drums", "caption": "a bell, " * 400}
  assert server.submit(route, request) == server.submit(route, request) == "job?id=00112233445566ff"
  unused, cut = server.ended("job?id=00112233445566ff")["warnings"]
  assert "does not use `track`" in unused and "caption is too long" in cut
  assert server.log.read_text().count("00112233445566ff is queued") == 1


def test_what_upstream_passes_over_gets_a_warning_and_a_frozen_model_stops_neither_health_nor_cancel(server):
  with server.frozen():
    status, answer = server.ask("synth", BELL | {"client_id": "mine", "synth_batch_size": 12})
    assert server.ask("health") == (200, {"status": "ok"})
    assert server.ask(f"job?id={answer['id']}&cancel=1", b"") == (200, {"status": "cancelled"})
  assert status == 200 and re.fullmatch("[0-9a-f]{16}", answer["id"])
  assert "`client_id`" in answer["warnings"][0] and "last 3 are left out" in answer["warnings"][1]
  assert server.ask(f"job?id={answer['id']}&result=1")[0] == 404
  with server.open("logs") as log:
    assert log.headers["Content-Type"] == "text/event-stream"
    assert f"data: Job {answer['id']}: cancelled.\n".encode() in log


def test_a_clients_own_fields_are_ignored_and_the_job_and_its_result_say_so(server):
  own = ["user", "options", "location", "rating", "trace_id", "track_id", "output_name", "é\r\nx:y"]
  job = server.submit("synth", BELL | dict.fromkeys([*own, *(f"extra_{number}" for number in range(50))], 1))
  warnings = server.ended(job)["warnings"]
  assert len(warnings) == 58 and [warning.split("`")[1] for warning in warnings[:8]] == own
  with server.open(f"{job}&result=1") as result:
    header = result.headers["Ace-Tiny-Warnings"]
  assert json.loads(header)[:8] == warnings[:8] and len(header) <= 3000 and header.isascii() and header.isprintable()


def test_props_lists_the_default_first_and_its_request_is_accepted(server):
  props = server.ask("props")[1]
  assert props["models"]["dit"] == ["acestep-v15-turbo", "acestep-v15-xl-turbo"]
  assert (set(props["models"]), props["adapters"], props["untrained"]) == ({"lm", "embedding", "dit", "vae"}, ["lora"], True)
  assert props["times_lyrics"] is False
  upstream = {"task_type": "text2music", "peak_clip": 10, "mp3_bitrate": 128, "seed": -1, "lm_temperature": 0.85}
  assert upstream.items() <= props["default"].items()
  assert [kind for kind, _ in parts_of(server.result("synth", props["default"] | BELL))] == [MP3, LATENTS]


@pytest.mark.parametrize(
  ("route", "body", "status", "cause"),
  [
    ("job", [], 400, "?id="),
    ("job?id=0", [], 404, "no such job. It forgets its jobs when it restarts"),
    ("nowhere", [], 404, "Not Found"),
    ("synth", [b""], 400, "not valid JSON"),
    ("synth", [b"[" * 99_999], 400, "not valid JSON"),
    ("synth", [{}], 400, "caption is empty"),
    ("lm", [{}], 400, "caption is empty"),
    ("lm", [BELL | {"lm_mode": "dream"}], 400, "inspire"),
    ("synth", [BELL | {"bpm": "\ud800"}], 400, "whole number"),
    ("synth", [BELL | {"durration": 5}], 400, "nearest is `duration`"),
    ("synth", [BELL | {"seconds": 5}], 400, "nearest is `duration`"),
    ("synth", [BELL | {"bmp": 90}], 400, "nearest is `bpm`"),
    ("synth", [[BELL, BELL | {"bmp": 90}]], 400, "nearest is `bpm`"),
    ("lm", [BELL | {"tempo": 90}], 400, "nearest is `bpm`"),
    ("synth", [BELL | {f"x{number}": 1 for number in range(65)}], 400, "65 unknown fields"),
    ("synth?id=../0123456789abc", [BELL], 400, "16 random digits"),
    ("synth", [BELL | {"duration": 601}], 400, "600"),
    ("synth", [BELL | {"task_type": "repaint"}], 400, "form part `audio`"),
    ("synth", form(request={"task_type": "lego"}, src_latents=bytes(2560)), 400, "`synth_model`"),
    ("synth", [BELL | {"synth_model": "base"}], 400, "`synth_model` base is not in"),
    ("synth", [BELL | {"vae": "other"}], 400, "Choose from"),
    ("lm", [BELL | {"lm_model": "other"}], 400, "no planner"),
    ("synth", [BELL | {"adapter": "private"}], 400, "Choose from: lora."),
    ("synth", [BELL | {"adapter": "../private"}], 400, "is a path"),
    ("synth", [BELL | {"adapter": str(CASES / "lora")}], 400, "is a path"),
    ("synth", [BELL | {"synth_model": "../miniature/acestep-v15-turbo"}], 400, "is a path"),
    ("synth", form(audio=b"x"), 400, "no part `request`"),
    ("synth", form(request=BELL, audio=b""), 400, "as audio"),
    ("synth", form(request=BELL, sound=b"x"), 400, "'sound'"),
    ("synth", [form(request=BELL)[0][:-20], form()[1]], 400, "cut short"),
    ("synth", [b"x", {"Content-Type": "multipart/form-data"}], 400, "malformed"),
    ("synth", [b"x", {"Content-Length": str((256 << 20) + 1)}], 413, "limit"),
    ("synth", [BELL, {"Origin": "http://other.example"}], 403, "other sites"),
    ("synth", [BELL | {"lrc": True}], 400, "cannot time them"),
    ("synth", [BELL | {"extend": 5}], 400, "the form part `audio`"),
    ("models/clear", [{"names": ["Prepared"]}], 400, "not cleared over HTTP"),
    ("models/remove", [{"names": ["../library"]}], 400, "to remove"),
    ("models/remove", [{"name": "sft"}], 400, "unknown field"),
    ("understand", [{}], 400, "nothing to understand"),
    ("vae", form(), 400, "exactly one"),
    ("vae", form(audio=b"x", src_latents=bytes(256)), 400, "exactly one"),
    ("vae", form(src_latents=bytes(257)), 400, "whole frames"),
    ("vae", form(src_latents=bytes(256 * 15_001)), 413, "600 s"),
    ("vae", form(audio=wav(np.zeros(601_000), 1000)), 413, "600 s"),
  ],
)
def test_a_refusal_is_json_with_its_cause_and_leaves_nothing(server, route, body, status, cause):
  before = set(server.scratch.glob("ace-tiny-jobs-*/*"))
  code, answer = server.ask(route, *body)
  assert code == status and cause in answer["error"]
  assert not re.search("--(dit|src-audio)", answer["error"])
  assert set(server.scratch.glob("ace-tiny-jobs-*/*")) <= before


@pytest.mark.posix
def test_models_are_listed_and_fetched_ahead(server):
  assert "acestep-v15-sft" in [each["name"] for each in server.ask("models")[1]["weights"]]
  assert server.ask("models/download", {"names": ["0.6B"]})[1]["paths"][0].endswith("acestep-5Hz-lm-0.6B")
  [(folder, report)] = server.ask("models/quantize", {"names": ["q8_0"]})[1]["folders"].items()
  assert sorted(path.name for path in Path(folder).glob("*.gguf")) == sorted(report["files"]) != []
  assert [server.ask("models/quantize", {"names": names})[0] for names in (["../x"], [], ["Q8_0"])] == [400] * 3


def test_a_takes_request_makes_it_again_and_names_no_path(server):
  """It is last, since an adapter loads the model anew."""
  plain = parts_of(server.result("synth", BELL))[1]
  server.ended(job := server.submit("synth", BELL | {"adapter": "lora", "peak_clip": None}))
  request, first = json.load(server.open(f"{job}&result=1&file=0.json")), parts_of(server.open(f"{job}&result=1"))
  assert (request["adapter"], request["peak_clip"]) == ("lora", None)
  assert first == parts_of(server.result("synth", request)) and first[1] != plain
  assert server.ask(f"{job}&result=1&file=../spec")[0] == 404
