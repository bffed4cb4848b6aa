"""The routes under /training, in this process. No task runs."""

import asyncio
import contextlib
import io
import json
import os
import shutil
import zipfile
from unittest.mock import Mock
from urllib.parse import quote

import aiohttp
import numpy as np
import pytest
import yarl
from msgspec.structs import replace
from safetensors.numpy import load, load_file

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tokenizer import Tokenizer
from ace_tiny.errors import BadInput
from ace_tiny.progress import no_progress
from ace_tiny.prompt import Prompt
from ace_tiny.server.messages import ServerSettings
from ace_tiny.server.training import folders, worker
from ace_tiny.server.training.routes import TrainingRoutes
from ace_tiny.server.training.runs import Run, RunRequest, curve
from ace_tiny.server.training.song_set import SongSet
from ace_tiny.training import preprocessing
from ace_tiny.training.dataset import find_clips
from ace_tiny.training.run_folder import RunFolder, StepEntry
from ace_tiny.web.address import ListenAddress
from ace_tiny.web.app import guarded_app, start
from tests.ace_tiny.server.rig import wav
from tests.material import ROOT

TOKEN = "t" * 16
SAMPLES = ROOT / "tests" / "samples"
SONG, OTHER = (wav(np.sin(np.arange(9000) / period) / 4, 8000) for period in (9, 5))


class Client:
  """Calls the routes, whose root is `root`. The tasks that they submit gather in `tasks`."""

  def __init__(self, folder, stack):
    self.root, self.adapters, self.tasks = folder / "training", folder / "adapters", []
    self.run = stack.enter_context(asyncio.Runner()).run
    routes = TrainingRoutes(ServerSettings(ModelChoice("miniature", precision="int8"), str(self.adapters)), self.root)
    routes.tasks.submit = self.tasks.append
    listen = ListenAddress(0, token=TOKEN)
    routes.add_to(app := guarded_app(listen, 1 << 20))
    self.routes = [(route.method, route.resource.canonical) for route in app.router.routes() if route.method != "HEAD"]
    runner, self.url = self.run(start(app, listen))
    stack.callback(lambda: self.run(runner.cleanup()))

  def __call__(self, method, route, body=None, headers=None):
    async def ask():
      url, content = yarl.URL(f"{self.url}training{route}", encoded=True), {"data" if isinstance(body, bytes) else "json": body}
      given = {"Authorization": f"Bearer {TOKEN}"} | (headers or {})
      async with aiohttp.request(method, url, headers=given, **content) as response:
        return response.status, await (response.json() if response.content_type == "application/json" else response.read())

    return self.run(ask())

  def ok(self, *arguments):
    status, answer = self(*arguments)
    assert status == 200, answer
    return answer

  def refused(self, *arguments):
    status, answer = self(*arguments)
    assert 400 <= status < 500 or status == 503, answer
    return answer["error"]

  def songs(self):
    return {song["name"]: song for song in self.ok("GET", "/sets/s")["songs"]}


def file(name, folder=""):
  return f"/sets/s/file?name={quote(name, safe='')}&folder={quote(folder, safe='')}"


@pytest.fixture
def client(tmp_path):
  with contextlib.ExitStack() as stack:
    made = Client(tmp_path, stack)
    made.ok("POST", "/sets", {"name": "s"})
    made.ok("PUT", file("a.wav"), SONG)
    yield made


def files_in(folder):
  return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() and ".upload-" not in str(path)}


def test_what_is_typed_wins_over_files_and_they_over_guesses_for_train_too(client):
  client.ok("PUT", file("a.caption.txt"), b"first")
  client.ok("PUT", file("songs.csv"), b"My songs\r\nFile;Tempo;Key\r\nC:\\music\\A.wav;90;Am\r\n")
  assert client.songs()["a.wav"]["tags"] == {"caption": "first", "bpm": 90, "keyscale": "A minor"}
  client.ok("PATCH", file("a.wav"), {"caption": "<b>été</b>", "bpm": "", "keyscale": "f#m", "lyrics": "[00:01.00]la la"})
  for typed, cause in [
    ({"keyscale": "soon"}, "is not a key"),
    ({"bpm": "900"}, "out of range"),
    ({"file": "b"}, "has no 'file'"),
  ]:
    assert cause in client.refused("PATCH", file("a.wav"), typed)

  folder = client.root / "songs" / "s"
  SongSet(folder, None).fill_in("a.wav", {"caption": "guessed", "bpm": 120, "language": "en"})
  client.ok("PUT", file("a.json"), b'{"language": "fr"}')
  [clip] = find_clips(folder).clips
  assert clip.prompt({}, None) == Prompt("<b>été</b>", "la la", "fr", bpm=120, keyscale="F# minor")
  assert client.songs()["a.wav"]["guessed"] == ["bpm"] and (folder / "a.caption.txt").read_text() == "first"
  client.ok("PATCH", file("a.wav"), {"bpm": "121"})
  assert client.songs()["a.wav"]["guessed"] == []


def test_an_upload_that_is_refused_changes_nothing(client):
  client.ok("PUT", file("metadata.csv"), b"file,bpm\na.wav,90\n")
  client.ok("PUT", file("a.wav"), SONG)
  refusals = [
    ("A.WAV", OTHER, "has another"),
    ("cut.wav", SONG[:30], "Cannot read cut.wav"),
    ("short.wav", wav(np.zeros(100), 8000), "shorter than 1 s"),
    ("page.html", b"<script>", "neither audio nor text"),
    ("metadata.csv", b"file,bpm\na.wav,fast\n", "In line 2 of metadata.csv"),
    ("A.lyrics.txt", b"{\\rtf1 la la}", "A.lyrics.txt is rich text"),
    ("x" * 300 + ".wav", OTHER, "too long"),
  ]
  for name, content, cause in refusals:
    assert cause in client.refused("PUT", file(name), content)
  assert files_in(client.root) == {"songs/s/a.wav", "songs/s/metadata.csv"}
  assert client.songs()["a.wav"]["tags"] == {"bpm": 90} and client.ok("GET", file("a.wav")) == SONG


def test_dropped_folders_keep_their_own_songs_and_tables(client):
  for folder, song, bpm in (("/Été/one/", SONG, 80), ("/été/two/", OTHER, 90)):
    for name, content in {"01.wav": song, f"{bpm}.wav": song, "metadata.csv": f"file,bpm\n01.wav,{bpm}\n".encode()}.items():
      client.ok("PUT", file(name, folder), content)
  assert client.ok("PUT", file("90.txt"), b"dub") == {"name": "Été/two/90.txt"}
  assert "fits songs in 2 folders" in client.refused("PUT", file("01.txt"), b"whose?")
  tags = {name: song["tags"] for name, song in client.songs().items() if song["tags"]}
  assert tags == {"Été/one/01.wav": {"bpm": 80}, "Été/two/01.wav": {"bpm": 90}, "Été/two/90.wav": {"caption": "dub"}}
  assert client.ok("GET", file("Été/two/01.wav")) == OTHER


def test_no_name_and_no_table_reaches_outside_the_folder(client, tmp_path):
  (secret := tmp_path / "secret.wav").write_bytes(OTHER)
  for name in ("..", "../up", "a\\b", ".hidden", "~", "nul", "dot.", " ", "S", "é" * 61):
    client.refused("POST", "/sets", {"name": name})
    client.refused("POST", "/runs", {"name": name if name != "S" else "", "song_set": "s"})
  assert client.ok("PUT", file("../../up:<i>.wav"), OTHER) == {"name": "_.._.._up__i_.wav"}
  assert client.ok("PUT", file("up.txt", "/../..\\C:/"), b"dub") == {"name": "_/_.._C_/up.txt"}
  assert "8 folders deep" in client.refused("PUT", file("up.txt", "a/" * 9), b"dub")
  client.ok("PUT", file("list.csv"), f"file,caption\n{secret},x\n../../../secret.wav,x\n".encode())

  assert list(client.songs()) == ["_.._.._up__i_.wav", "a.wav"]
  for method in ("GET", "PATCH", "DELETE"):
    for name in ("secret.wav", str(secret), "../../../secret.wav"):
      assert client(method, file(name), {})[0] == 404
    assert client(method, "/sets/..%2F..", {"name": "mine"})[0] == 404
  assert client("GET", file("list.csv"))[0] == client("POST", "/undo?id=..")[0] == 404
  client.ok("POST", "/runs", {"name": "r", "song_set": "s"})
  assert len(find_clips(Run(client.root / "runs" / "r").songs).clips) == 2
  assert {path.name for path in tmp_path.iterdir()} == {"secret.wav", "training"}


def test_every_route_needs_the_token_and_the_servers_own_page(client):
  assert len(client.routes) > 20
  for method, pattern in client.routes:
    route = pattern.removeprefix("/training").format(set="s", run="r", step=0, form="peft") + "?name=a.wav"
    assert client(method, route, {}, {"Authorization": ""})[0] == 401, route
    assert client(method, route, {}, {"Sec-Fetch-Site": "cross-site"})[0] == 403, route


def test_a_deletion_is_undone_whole_and_kept_for_a_week(client, monkeypatch):
  for name, content in {"a.flac": OTHER, "a.txt": b"shared", "a.wav.lyrics.txt": b"la la"}.items():
    client.ok("PUT", file(name), content)
  client.ok("PATCH", file("a.wav"), {"bpm": "90"})
  before, folder = client.songs(), client.root / "songs" / "s"
  song = client.ok("DELETE", file("a.wav"))["undo"]
  assert files_in(folder) == {"a.flac", "a.txt"}
  whole = client.ok("DELETE", "/sets/s")["undo"]
  assert "cannot go back" in client.refused("POST", f"/undo?id={song}")
  for id in (whole, song):
    client.ok("POST", f"/undo?id={id}")
  assert client.songs() == before

  old = client.ok("DELETE", file("a.flac"))["undo"]
  (client.root / "trash" / "mine").mkdir()
  monkeypatch.setattr(folders, "KEEP_TRASH_S", -1)
  new = client.ok("DELETE", file("a.wav"))["undo"]
  assert {path.name for path in (client.root / "trash").iterdir()} == {"mine", new} and old != new


def test_a_run_keeps_its_songs_as_they_were(client, monkeypatch):
  for options, cause in [({"rank": 0}, "`rank` is 0"), ({"planner": "4B"}, "unknown field"), ({"steps": "9"}, "Expected `int")]:
    assert cause in client.refused("POST", "/runs", {"name": "r", "song_set": "s", "options": options})
  (broken := client.root / "songs" / "s" / "a.json").write_text("{")
  assert "a.wav cannot be used" in client.refused("POST", "/runs", {"name": "r", "song_set": "s"})
  assert not client.tasks and not client.ok("GET", "")["runs"]

  broken.write_text('{"caption": "calm"}')
  monkeypatch.setattr(os, "link", lambda *_, **__: (_ for _ in ()).throw(OSError()))  # as on a memory card
  client.ok("POST", "/runs", {"name": "r", "song_set": "s", "trigger": "zork", "options": {"mlp": True, "caption": " "}})
  client.ok("PATCH", file("a.wav"), {"caption": "wild"})
  client.ok("DELETE", "/sets/s")
  run, [task] = Run(client.root / "runs" / "r"), client.tasks
  [clip] = find_clips(run.songs).clips
  assert (clip.prompt({}, None).caption, clip.path.read_bytes()) == ("zork, calm", SONG)
  assert (run.request().options, task.spec.choice.precision) == ({"steps": 1000, "mlp": True}, "auto")


def test_a_run_of_the_command_line_is_shown_and_exported(client):
  folder = RunFolder(shutil.copytree(SAMPLES / "training-v2", client.root / "runs" / "été & co"))
  route = f"/runs/{quote('été & co')}"
  written = load_file(folder.checkpoint(2) / "adapter_model.safetensors")
  logged = [json.loads(line) for line in (folder.path / "log.jsonl").read_text().splitlines()]
  assert client.ok("GET", "")["runs"][0]["state"] == "finished"
  shown = client.ok("GET", route)
  assert shown["curves"]["loss"] == [[each["step"], each["loss"]] for each in logged if "loss" in each]
  assert shown["checkpoints"] == [{"step": 2, "loss": logged[-1]["fixed_loss"], "preview": False}] and not shown["other_model"]

  archive = zipfile.ZipFile(io.BytesIO(client.ok("GET", f"{route}/checkpoints/2/peft")))
  assert "down_proj" in json.loads(archive.read("été & co-2/adapter_config.json"))["target_modules"]
  up = load(client.ok("GET", f"{route}/checkpoints/2/comfyui"))["diffusion_model.decoder.layers.1.mlp.up_proj.lora_up.weight"]
  assert up.any() and np.array_equal(up, written["base_model.model.layers.1.mlp.up_proj.lora_B.weight"])
  assert client.ok("POST", f"{route}/checkpoints/2/merge") == {"path": str(client.root / "models" / "été & co-2")}

  (client.adapters / "été & co-2").mkdir(parents=True)
  assert [client.ok("POST", f"{route}/checkpoints/2/use")["adapter"] for _ in range(2)] == ["été & co-2 (2)"] * 2
  assert client("POST", f"{route}/checkpoints/3/use")[0] == 404 and "Resume it there" in client.refused("POST", f"{route}/resume")
  with folder.claimed():
    assert "Another run is training" in client.refused("DELETE", route)
  Run(folder.path).songs.mkdir(parents=True)
  Run(folder.path).save_request(RunRequest(song_set="s", trigger="", options={"steps": 2}, error="It failed."))
  assert "at step 2 already" in client.refused("POST", f"{route}/resume", {"steps": 1}) and not client.tasks
  client.ok("POST", f"{route}/resume", {"steps": 5})
  assert [client.ok("GET", "")["runs"][0][key] for key in ("state", "steps")] == ["stopped", 5] and len(client.tasks) == 1

  record = folder.path / "run.json"
  record.write_text(record.read_text().replace(folder.record().weights, "0" * 32))
  assert all("another model" in client.refused("POST", f"{route}/{action}") for action in ("resume", "checkpoints/2/merge"))
  record.write_text('{"format": "ace-tiny training", "version": 9}')
  assert "Upgrade" in client.ok("GET", "")["runs"][0]["error"] and client.ok("DELETE", route)


def test_tagging_guesses_only_the_gaps_and_preparing_encodes_nothing_twice(client, tmp_path, monkeypatch):
  """The pocket has no planner. Its encoders are left out, since test_train.py runs them."""
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path / "cache"))
  engine = Mock(checkpoint=locate(choice := ModelChoice("pocket", precision="fp32")), choice=choice, ops=Mock(precision="fp32"))
  engine.tokenizer = Tokenizer(engine.checkpoint.text)
  engine.encode.return_value = engine.condition.return_value = np.ones((28, 64), np.float32)
  monkeypatch.setattr(worker, "Engine", lambda *_: engine)
  monkeypatch.setattr(preprocessing, "_analysed", lambda clip: {"bpm": 90, "keyscale": "C major"})
  (client.root / "songs" / "s" / "cut.mp3").write_bytes(b"no")
  client.ok("PATCH", file("a.wav"), {"bpm": "120"})

  for kind in ("tag", "prepare"):
    client.ok("POST", f"/sets/s/{kind}")
    guesses = []
    outcome = worker.work(replace(client.tasks[-1].spec, choice=choice), no_progress, guesses.append)
    assert (outcome.songs, list(outcome.skipped)) == (1, ["cut.mp3"]) and "Cannot read cut.mp3" in outcome.skipped["cut.mp3"]
    for guess in guesses:
      client.run(client.tasks[-1].on_guess(guess))
  assert [client.songs()["a.wav"][key] for key in ("tags", "guessed")] == [{"bpm": 120, "keyscale": "C major"}, ["keyscale"]]
  assert engine.encode.call_count == 1 and engine.condition.call_args.args[0] == Prompt("a", bpm=120, keyscale="C major")


def test_a_long_curve_is_thinned_to_means():
  steps = [StepEntry(step, None if step == 1 else float(step), 0, 0, False, 0, []) for step in range(1, 1202)]
  assert curve(steps, "loss") == [(step, step - 1) for step in range(4, 1202, 3)]


def test_the_pages_files_of_version_1_open(tmp_path):
  run = Run(shutil.copytree(SAMPLES / "training-page-v1", tmp_path / "run"))
  (run.songs / "song.wav").touch()
  [clip] = find_clips(run.songs).clips
  assert (clip.prompt({}, None), clip.guessed) == (Prompt("chanson", "[Verse]\nÉté", bpm=96, keyscale="G minor"), ["keyscale"])
  assert (run.request().song_set, run.request().options["mlp"], run.summary()["steps"]) == ("My songs", True, 170)
  for path in run.path.rglob("*.json"):
    path.write_bytes(path.read_bytes().replace(b'"version": 1', b'"version": 2'))
  assert "Upgrade ace-tiny" in run.summary()["error"]
  with pytest.raises(BadInput, match="no audio to train on"):
    find_clips(run.songs)
