"""Against a hub of our own on loopback, which serves the miniature."""

import hashlib
import http.server
import json
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_hub_download

from ace_tiny.checkpoint import hub as downloads
from ace_tiny.checkpoint.locate import is_on_disk, locate, locate_planner, open_folder
from ace_tiny.checkpoint.model_choice import TRAINED, ModelChoice
from ace_tiny.checkpoint.published import TRAINED_REVISION, VARIANT_REVISIONS, XL_TURBO
from ace_tiny.checkpoint.sa3 import locate as stable_audio
from ace_tiny.cli.main import run
from ace_tiny.errors import BadInput, Failure, as_flag
from tests.material import MINIATURE

pytestmark = pytest.mark.usefixtures("cache")

NEWEST = "a" * 40
WEIGHTS = "acestep-v15-turbo/model.safetensors"
REPOS = {
  (TRAINED, TRAINED_REVISION): MINIATURE,
  (f"ACE-Step/{XL_TURBO}", VARIANT_REVISIONS[XL_TURBO]): MINIATURE / XL_TURBO,
  ("someone/tune", NEWEST): MINIATURE,
}


class Handler(http.server.BaseHTTPRequestHandler):
  def do_GET(self):
    hub, (owner, repo, _, revision, name) = self.server, self.path[1:].split("/", 4)
    start = int(self.headers.get("Range", "bytes=0-")[6:-1])
    hub.requests.append((self.command, revision, name, start))
    revision = NEWEST if revision == "main" else revision
    if status := hub.busy.pop((self.command, name), None):
      return self.answer(status, {"Retry-After": 20})
    if hub.fault == "silent":
      return hub.ended.wait()
    if isinstance(hub.fault, int) or (hub.fault == "cut" and start):
      return self.answer(hub.fault if hub.fault != "cut" else 503, {})
    if hub.fault == "portal":
      return self.answer(200, {})
    if not (root := REPOS.get((f"{owner}/{repo}", revision))):
      return self.answer(401, {"X-Error-Code": "RepoNotFound"})
    if not (root / name).exists():
      return self.answer(404, {"X-Error-Code": "EntryNotFound"})
    data = (root / name).read_bytes()
    headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha256(data).hexdigest(), "Content-Length": len(data) - start}
    if name == WEIGHTS:
      data = {"cut": data[: len(data) // 2], "damaged": data[::-1]}.get(hub.fault, data)
    return self.answer(206 if start else 200, headers, data[start:])

  do_HEAD = do_GET

  def answer(self, status, headers, body=b""):
    self.send_response(status)
    for name, value in headers.items():
      self.send_header(name, value)
    self.end_headers()
    if self.command == "GET":
      self.wfile.write(body)

  def log_message(self, *_):
    pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
  with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    server.requests, server.fault, server.ended = [], None, threading.Event()
    server.busy, server.pauses = {}, []
    monkeypatch.setattr(downloads._retrying, "sleep", server.pauses.append)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
      "ENDPOINT": endpoint,
      "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
      "HF_HUB_CACHE": str(tmp_path / "theirs"),
      "HF_HUB_OFFLINE": False,
      "HF_HUB_DISABLE_TELEMETRY": True,
      "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
      "HF_HUB_ETAG_TIMEOUT": 3600,
      "DOWNLOAD_CHUNK_SIZE": 1 << 16,
    }
    for name, value in settings.items():
      monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.ended.set()
    server.shutdown()


def fetched(hub):
  return {name for method, _, name, _ in hub.requests if method == "GET"}


def is_the_miniature(checkpoint, dit="turbo"):
  return checkpoint.fingerprint == open_folder(MINIATURE, dit).fingerprint


def test_only_the_needed_files_are_fetched_and_only_once(hub):
  assert not is_on_disk(ModelChoice())
  assert is_the_miniature(locate(ModelChoice()))
  assert fetched(hub) == {
    *(f"acestep-v15-turbo/{name}" for name in ("config.json", "model.safetensors", "silence_latent.pt")),
    *(f"vae/{name}" for name in ("config.json", "diffusion_pytorch_model.safetensors")),
    *(f"Qwen3-Embedding-0.6B/{name}" for name in ("config.json", "model.safetensors", "tokenizer.json")),
  }
  hub.requests.clear()
  assert is_on_disk(ModelChoice()) and is_the_miniature(locate(ModelChoice(TRAINED.lower())))
  assert hub.requests == []


def test_a_repository_of_gguf_files_gives_only_the_named_ones(hub, tmp_path, monkeypatch):
  assert run(["quantize", "--model", "miniature", "--type", "Q8_0", "--out", str(tmp_path / "served")]) == 0
  monkeypatch.setitem(REPOS, ("someone/ACE-Step-1.5-GGUF", NEWEST), tmp_path / "served")
  choice = ModelChoice("someone/ACE-Step-1.5-GGUF")
  assert locate(choice).dit.has_blocks
  assert fetched(hub) == {"acestep-v15-turbo-Q8_0.gguf", "Qwen3-Embedding-0.6B-Q8_0.gguf", "vae-BF16.gguf"}
  assert locate_planner(choice, "0.6b").store.path.name == "acestep-5Hz-lm-0.6B-Q8_0.gguf"
  with pytest.raises(BadInput, match="turbo-Q6_K"):
    locate(ModelChoice(choice.model, "turbo-q6_k"))


def test_a_sharded_variant_comes_from_its_own_repository(hub):
  assert is_the_miniature(locate(ModelChoice(dit="xl-turbo")), "xl-turbo")
  assert WEIGHTS not in fetched(hub)
  hub.requests.clear()
  assert is_the_miniature(locate(ModelChoice(f"ACE-Step/{XL_TURBO}")), "xl-turbo")
  assert hub.requests == []


def test_another_repository_is_pinned_by_its_first_answer(hub):
  assert is_the_miniature(locate(ModelChoice("someone/tune")))
  assert {revision for _, revision, _, _ in hub.requests[1:]} == {NEWEST}


def test_a_broken_download_resumes_in_the_next_run(hub):
  hub.fault = "cut"
  with pytest.raises(Failure, match="again to resume"):
    locate(ModelChoice())
  assert not is_on_disk(ModelChoice())
  hub.fault, hub.requests = None, []
  assert is_the_miniature(locate(ModelChoice()))
  [start] = [start for method, _, name, start in hub.requests if (method, name) == ("GET", WEIGHTS)]
  assert start > 0.4 * (MINIATURE / WEIGHTS).stat().st_size


def test_a_damaged_download_is_not_kept(hub):
  hub.fault = "damaged"
  with pytest.raises(Failure, match="damaged"):
    locate(ModelChoice())
  hub.fault = None
  assert is_the_miniature(locate(ModelChoice()))


def test_files_in_the_hub_clients_own_cache_are_not_fetched_again(hub, tmp_path):
  shutil.copytree(MINIATURE, tmp_path / "theirs" / "models--ACE-Step--Ace-Step1.5" / "snapshots" / TRAINED_REVISION)
  assert is_the_miniature(locate(ModelChoice()))
  assert hub.requests == []


@pytest.mark.parametrize("fault", [401, 403, "silent", "portal"])
def test_a_hub_that_does_not_serve_is_asked_once(hub, monkeypatch, fault):
  monkeypatch.setattr(downloads, "METADATA_TIMEOUT_S", 1)
  hub.fault = fault
  with pytest.raises(Failure) as failure:
    locate(ModelChoice())
  assert "--model pocket" in failure.value.worded(as_flag)
  assert failure.value.exit_code == 1 and len(hub.requests) == 1


def test_a_busy_hub_is_asked_again_when_it_says(hub):
  hub.busy = {("HEAD", WEIGHTS): 429, ("GET", WEIGHTS): 503}
  assert is_the_miniature(locate(ModelChoice())) and hub.pauses == [20, 20]


def test_a_hub_that_stays_busy_is_given_up_after_a_minute(hub):
  hub.fault = 503
  with pytest.raises(Failure, match="too busy"):
    locate(ModelChoice())
  assert hub.pauses == [1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[::-1]], ids=["cut", "garbled"])
@pytest.mark.parametrize("name", [WEIGHTS, "Qwen3-Embedding-0.6B/tokenizer.json", "revision"])
def test_a_file_that_is_damaged_in_the_cache_is_fetched_again(hub, name, damage):
  path = locate(choice := ModelChoice("someone/tune")).dit.folder.parent / name
  path.write_bytes(damage(whole := path.read_bytes()))
  (path.parent / "vae/config.json").unlink(missing_ok=True)  # The revision is read only when a file is needed.
  assert is_the_miniature(locate(choice)) and path.read_bytes() == whole


def test_offline_mode_is_honoured(hub, monkeypatch):
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
  with pytest.raises(Failure, match="Cannot reach the hub"):
    locate(ModelChoice())
  assert hub.requests == []


@pytest.mark.parametrize(
  ("choice", "message"),
  [(ModelChoice("some/typo"), "neither a folder nor"), (ModelChoice("someone/tune", "x"), "has no acestep-v15-x")],
)
def test_what_the_hub_lacks_is_bad_input(hub, choice, message):
  with pytest.raises(BadInput, match=message):
    locate(choice)


def test_a_full_disk_is_told_before_the_download(hub, monkeypatch):
  monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1_000_000))
  with pytest.raises(Failure, match="ACE_TINY_CACHE"):
    locate(ModelChoice())
  assert WEIGHTS not in fetched(hub)


@pytest.mark.parametrize("name", [WEIGHTS, "acestep-v15-turbo/silence_latent.pt", "Qwen3-Embedding-0.6B/tokenizer.json"])
@pytest.mark.parametrize("unmark", [lambda mark: mark.unlink(), lambda mark: mark.write_bytes(b"x")], ids=["none", "damaged"])
def test_a_cut_file_with_no_mark_is_fetched_again(hub, name, unmark):
  root = locate(ModelChoice()).dit.folder.parent
  for mark in list(root.rglob(".*.digest")):
    unmark(mark)
  assert is_on_disk(ModelChoice())
  (root / name).write_bytes((whole := (root / name).read_bytes())[:-100])
  hub.requests.clear()
  locate(ModelChoice())
  assert fetched(hub) == {name} and (root / name).read_bytes() == whole


def models(capsys, *arguments):
  assert run(["models", *arguments, "--json"]) == 0
  return json.loads(capsys.readouterr().out)


def states(capsys):
  return {each["name"]: each["state"] for each in models(capsys)["weights"] if each["state"] != "absent"}


def test_weights_are_downloaded_ahead_and_removed_unless_in_use(hub, cache, capsys):
  models(capsys, "download", "xl-turbo")
  models(capsys, "download", "--model", "someone/tune")
  kept = dict.fromkeys(["vae", "Qwen3-Embedding-0.6B"], "downloaded")
  assert states(capsys) == kept | {XL_TURBO: "downloaded", "someone/tune": "downloaded"}

  hub.requests.clear()
  checkpoint = locate(ModelChoice(dit="xl-turbo"))
  (notes := checkpoint.dit.folder / "notes.txt").write_text("mine")
  assert run(["models", "remove", "someone/tune", "xl-turbo"]) == 1 and "is using" in capsys.readouterr().err
  assert run(["models", "remove", "someone/tune", "../.."]) == 2 and len(states(capsys)) == 4 and not hub.requests

  del checkpoint
  freed = models(capsys, "remove", "Someone/Tune", "XL-turbo")["freed_bytes"]
  assert freed[XL_TURBO] == pytest.approx(sum(path.stat().st_size for path in (MINIATURE / XL_TURBO).iterdir()), rel=0.01)
  assert states(capsys) == kept and list(notes.parent.iterdir()) == [notes] and not list(cache.glob("hub/someone--tune/*/*"))


def test_what_the_official_app_downloaded_is_used_and_left_alone(hub, tmp_path, capsys, monkeypatch):
  theirs = tmp_path / "ACE-Step-1.5" / "checkpoints"
  names = "acestep-v15-turbo", "vae", "Qwen3-Embedding-0.6B"
  for file in (f"{name}/{path.name}" for name in names for path in (MINIATURE / name).iterdir()):
    hf_hub_download(TRAINED, file, revision=TRAINED_REVISION, local_dir=theirs)
  before = {path: path.stat().st_mtime_ns for path in theirs.rglob("*")}

  hub.requests.clear()
  assert is_the_miniature(locate(ModelChoice())) and not hub.requests and states(capsys) == dict.fromkeys(names, "official app")
  assert run(["models", "remove", "turbo"]) == 2 and str(theirs) in capsys.readouterr().err
  assert before == {path: path.stat().st_mtime_ns for path in theirs.rglob("*")}

  os.utime(theirs / WEIGHTS, (0, (theirs / WEIGHTS).stat().st_mtime + 60))  # as if a fine-tune had been saved over it
  assert not is_on_disk(ModelChoice())
  monkeypatch.setenv("ACESTEP_CHECKPOINTS_DIR", str(theirs))
  assert is_on_disk(ModelChoice())
  os.truncate(theirs / WEIGHTS, 1000)
  assert is_the_miniature(locate(ModelChoice())) and WEIGHTS in fetched(hub) and (theirs / WEIGHTS).stat().st_size == 1000


@pytest.mark.posix
def test_a_linked_folder_is_not_emptied(hub, folder):
  (ours := downloads.network(TRAINED, downloads.VAE, "", "").folder).parent.mkdir(parents=True)
  try:
    ours.symlink_to(folder / "vae")
  except OSError:
    pytest.skip("this user may make no links")
  assert run(["models", "remove", "vae"]) == 2 and (folder / "vae" / "config.json").exists()


def test_stable_audio_says_how_to_get_past_its_gate_and_then_downloads(hub, monkeypatch):
  miniature, choice = stable_audio.locate(ModelChoice("miniature", "small-music")), ModelChoice(dit="small-music")
  monkeypatch.setitem(REPOS, ("stabilityai/stable-audio-3-small-music", NEWEST), miniature.folder)
  for hub.fault, token, cure in (401, None, "run `hf auth login`"), (403, "a-token", "the account that your token belongs to"):
    monkeypatch.setattr("huggingface_hub.get_token", lambda token=token: token)
    with pytest.raises(Failure, match=f"Accept its licence at https://huggingface.co/stabilityai/.*{cure}"):
      stable_audio.locate(choice)
  hub.fault = None
  assert not stable_audio.is_on_disk(choice)
  assert stable_audio.locate(choice).fingerprint == miniature.fingerprint and stable_audio.is_on_disk(choice)
