"""Every command meets every kind of bad input and output. Each is refused in one line, before the model, and changes no file.

The model is the default one, with the hub off and the cache empty, so a command that gets as far as the model exits with 1.
"""

import io
import os
import shlex
import shutil
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import soundfile
from huggingface_hub import constants

from ace_tiny.cli.main import COMMANDS, run
from tests.material import CASES, ROOT

pytestmark = pytest.mark.posix

HUGE_BYTES = 5 << 30  # sparse, and past every limit
ARCHIVE = ROOT / "tests/composer/archive/version_1"


def flac():
  soundfile.write(buffer := io.BytesIO(), np.random.default_rng(0).uniform(-0.5, 0.5, 16_000), 8000, format="FLAC")
  return buffer.getvalue()


GOOD = {
  "song.flac": flac(),
  "song.vae": bytes(256 * 25 + 256 * 2),
  "words.txt": "[Verse]\n星の歌星の歌".encode(),
  "request.json": b'{"caption": "bell"}',
  "score.toml": b'caption = "a bell far away"',
  "drive.jsonl": (ROOT / "tests/composer/drive/version_1.jsonl").read_bytes(),
  "identity.safetensors": (ROOT / "tests/composer/backends/version_1.safetensors").read_bytes(),
  "lora.safetensors": (CASES / "lora/adapter_model.safetensors").read_bytes(),
  "clips.csv": b'file,caption\nsong.flac,"a bell, far away, across a wide valley"\n',
  "curve.key": b"JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6\n",  # from the manual of zmq_curve
}
# Each command line is good with the file that it is listed under.
INPUTS = {
  "song.flac": [
    "play bell --out o.flac --src-audio {}",
    "play bell --out o.flac --ref-audio {}",
    "play bell --out o.flac --fallback {}",
    "prepare bell --out o.safetensors --ref-audio {}",
    "generate bell --out o.flac --src-audio {}",
    "generate bell --out o.flac --ref-audio {}",
    "encode {} --out o.vae",
    "understand {}",
    "convert {} --out o.wav",
    "analyze {}",
  ],
  "song.vae": ["decode {} --out o.flac", "generate bell --out o.flac --src-audio {}", "understand {}"],
  "words.txt": [
    "play bell --out o.flac --lyrics-file {}",
    "prepare bell --out o.safetensors --lyrics-file {}",
    "generate bell --out o.flac --lyrics-file {}",
    "plan bell --lyrics-file {}",
  ],
  "request.json": ["generate --out o.flac --request {}", "plan --request {}", "understand song.flac --request {}"],
  "score.toml": ["play --out o.flac --score {}", "replay drive.jsonl --out o.flac --score {}"],
  "drive.jsonl": ["replay {} --out o.flac", "events {}"],
  "identity.safetensors": ["play --out o.flac --identity {}", "replay drive.jsonl --out o.flac --identity {}"],
  "lora.safetensors": [
    "play bell --out o.flac --adapter {}",
    "replay drive.jsonl --out o.flac --adapter {}",
    "generate bell --out o.flac --adapter {}",
    "generate bell --out o.flac --set adapter={}",
    "worker --bind w --adapter {}",
    "serve --port 0 --adapter {}",
    "export {} --comfyui o.safetensors",
    "gate --model ACE-Step/Ace-Step1.5 --adapter {}",
    "soak --model ACE-Step/Ace-Step1.5 --adapter {}",
  ],
  "clips.csv": ["train {} --out run"],
}
NO_MODEL = ("convert", "analyze", "events")
# These have no good file here: it would be a model, or would start one.
OTHER_INPUTS = [
  "play bell --out o.flac --model ./{}",
  "play bell --out o.flac --composer files --model {}",
  "play --resume --out o.flac --archive {}",
  "play bell --out o.flac --worker w --curve-key {}",
  "generate bell --out o.flac --model ./{}",
  "plan bell --model ./{}",
  "serve --port 0 --model ./{}",
  "quantize --out copy --model ./{}",
  "replay --json --stored {}",
  "gate --cases {}",
  "report {} --out o.html",
]
FAULTS = {
  "missing": lambda path, good: None,
  "empty": lambda path, good: path.touch(),
  "cut-off": lambda path, good: path.write_bytes(good[: len(good) * 2 // 3 - 1]),
  "folder": lambda path, good: path.mkdir(),
  "binary": lambda path, good: path.write_bytes(np.random.default_rng(0).bytes(4096)),
  "zeros": lambda path, good: path.write_bytes(bytes(1001)),
  "other-format": lambda path, good: path.write_bytes(GOOD["request.json" if good == GOOD["song.flac"] else "song.flac"]),
  "oversized": lambda path, good: (path.touch(), os.truncate(path, HUGE_BYTES)),
  "link-loop": lambda path, good: path.symlink_to(path.name),
}
FILE_OUTPUTS = [
  "play bell --out {}.flac",
  "replay drive.jsonl --out {}.flac",
  "replay --stored archive --out {}.flac",
  "prepare bell --out {}.safetensors",
  "generate bell --out {}.flac",
  "generate bell --out o.flac --save-latents {}.safetensors",
  "encode song.flac --out {}.vae",
  "decode song.vae --out {}.flac",
  "convert song.flac --out {}.wav",
  "plan bell --out {}.json",
  "understand song.flac --out {}.json",
  "export lora.safetensors --comfyui {}.safetensors",
  "export lora.safetensors --merged {}.new",
  "quantize --out {}.new",
  "report archive --out {}.html",
  "play bell --out o.flac --control {}.socket",
  "replay drive.jsonl --out o.flac --control {}.socket",
  "worker --bind {}.socket",
]
FOLDER_OUTPUTS = [
  "play bell --out o.flac --stems {}",
  "play bell --out o.flac --archive {}",
  "replay drive.jsonl --out o.flac --stems {}",
  "replay drive.jsonl --out o.flac --archive {}",
  "replay drive.jsonl --out o.flac --record {}",
  "train clips.csv --out {}",
  "soak --model ACE-Step/Ace-Step1.5 --archive {}",
  "soak --model ACE-Step/Ace-Step1.5 --record {}",
  "gate --model ACE-Step/Ace-Step1.5 --record {}",
  "bench --model ACE-Step/Ace-Step1.5 --record {}",
]
LONG_NAME = "n" * 300
# With a part of the message. `music.flac` is the name of a stem, and `alias` is a link to this folder.
OTHERS = [
  ("convert song.flac --out alias/song.flac", "input"),
  ("generate bell --src-audio song.flac --out alias/song.flac", "input"),
  ("generate --request request.json --out o.flac --save-latents request.json", "input"),
  ("generate bell --adapter lora.safetensors --out o.flac --save-latents lora.safetensors", "input"),
  ("generate bell --out o.flac --save-latents o.flac", "same file"),
  ("plan --request request.json --out alias/request.json", "input"),
  ("plan bell --lyrics-file words.txt --out words.txt", "input"),
  ("understand song.flac --out song.flac", "input"),
  ("prepare bell --ref-audio song.flac --out song.flac", "input"),
  ("prepare bell --lyrics-file words.txt --out words.txt", "input"),
  ("generate bell --adapter lora --out o.flac --save-latents lora/adapter_model.safetensors", "input"),
  ("export lora --comfyui lora/adapter_model.safetensors", "input"),
  ("play bell --src-audio song.flac --out alias/song.flac", "input"),
  ("play bell --fallback song.flac --out song.flac", "input"),
  ("play bell --src-audio music.flac --out o.flac --stems .", "input"),
  ("play bell --out music.flac --stems alias", "same file"),
  ("play --resume --archive archive --out archive/audio/001-000001.flac", "input"),
  ("replay --stored archive --out archive/audio/001-000001.flac", "input"),
  ("replay drive.jsonl --out o.flac --archive archive", "already holds"),
  ("soak --model ACE-Step/Ace-Step1.5 --archive archive", "already holds"),
  ("play bell --out o.flac --stems new --archive new-too --control tcp://", "lacks a host"),
  ("replay missing.csv --record new", "does not exist"),
  ("play bell --out o.flac --adapter lora --adapter-scale nan", "finite"),
  ("export lora --comfyui o.safetensors --adapter-scale inf", "finite"),
  ("train archive/latents --out run", "no audio"),
  ("train clips.csv --out archive", "other files"),
  ("models remove ../cache", "no ../cache to remove"),
  ("models clear hub", "no cache"),
  ("doctor --precision fp64", "fp32"),
  ("generate --request request.json words.txt --out o.flac", "not valid JSON"),
  ("play --out o.flac --score deep.toml", "16 parts"),
  ("steer --control w", "nothing to change"),
  ("steer --control w --gain nan", "finite"),
  (f"status --control {LONG_NAME}", "longer than"),
  ("stop --control tcp://", "lacks a host"),
]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
  folder = tmp_path_factory.mktemp("good")
  for name, content in GOOD.items():
    (folder / name).write_bytes(content)
  (folder / "music.flac").write_bytes(GOOD["song.flac"])
  (folder / "deep.toml").write_text('a . "b".' * 1000 + "c = 1")
  (folder / "alias").symlink_to(".")
  shutil.copytree(CASES / "lora", folder / "lora")
  shutil.copytree(ARCHIVE, folder / "archive")
  return folder


@pytest.fixture(autouse=True)
def _desk(template, tmp_path_factory, monkeypatch):
  home = tmp_path_factory.mktemp("b")  # Short, for the sake of socket paths.
  monkeypatch.chdir(shutil.copytree(template, home / "d", symlinks=True, copy_function=os.link))
  monkeypatch.setenv("ACE_TINY_CACHE", str(home / "cache"))
  monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
  monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
  monkeypatch.setattr(signal, "signal", lambda *_: None)


def files():
  found = {path: path.lstat() for path in Path().rglob("*")}
  return {path: path.is_symlink() or path.is_dir() or (s.st_ino, s.st_size, s.st_mtime_ns) for path, s in found.items()}


@pytest.fixture
def ends(capsys):
  def check(line, code=2, cause=""):
    before, got = files(), run(shlex.split(line))
    out, err = capsys.readouterr()
    assert (got, out) == (code, ""), err
    assert err.startswith("ace-tiny: error: ") and err.count("\n") == 1 and err[:-1].isprintable() and len(err) < 1200, err
    assert cause in err and ". " in err.replace(".' ", ". "), err  # The second sentence is the cure.
    assert "No such option" not in err and files() == before

  return check


LINES = [(name, line) for name, lines in INPUTS.items() for line in lines]


def test_no_command_is_left_out():
  lines = [*(line for _, line in LINES), *OTHER_INPUTS, *FILE_OUTPUTS, *FOLDER_OUTPUTS, *dict(OTHERS)]
  assert {line.split()[0] for line in lines} == set(COMMANDS)


@pytest.mark.parametrize(
  "line",
  [line.format(name) for name, line in LINES if not line.startswith(NO_MODEL)]
  + [line.format("new") for line in FILE_OUTPUTS + FOLDER_OUTPUTS if not line.startswith(NO_MODEL) and " archive " not in line],
)
def test_good_input_gets_as_far_as_the_model(line, ends):
  ends(line, 1, "Cannot reach the hub")


@pytest.mark.parametrize("fault", [*FAULTS, "long-name"])
@pytest.mark.parametrize(("name", "line"), [*LINES, *(("curve.key", line) for line in OTHER_INPUTS)])
def test_bad_input(name, line, fault, ends):
  path = Path(name).with_stem(LONG_NAME if fault == "long-name" else "bad")
  if fault in FAULTS:
    # A drive that is cut off is read up to there, so this one is cut within its first line.
    FAULTS[fault](path, GOOD[name][:12] if name == "drive.jsonl" else GOOD[name])
  ends(line.format(path))


@pytest.mark.parametrize(
  "place", ["absent/o", "words.txt/o", "/proc/o", LONG_NAME, "folder", "pipe"], ids=lambda place: place[:12]
)
@pytest.mark.parametrize("line", FILE_OUTPUTS)
def test_a_file_that_cannot_be_written(line, place, ends):
  if make := {"folder": os.mkdir, "pipe": os.mkfifo}.get(place):
    make(line.format(place).split()[-1])
  ends(line.format(place))


@pytest.mark.parametrize("place", ["words.txt", "words.txt/o", "/proc/o", "/proc", LONG_NAME], ids=lambda place: place[:12])
@pytest.mark.parametrize("line", FOLDER_OUTPUTS)
def test_a_folder_that_cannot_be_written(line, place, ends):
  ends(line.format(place))


@pytest.mark.parametrize(("line", "cause"), OTHERS, ids=lambda text: text[:80])
def test_other_mistakes(line, cause, ends):
  ends(line, cause=cause)


@pytest.mark.parametrize(
  ("line", "kind"),
  [
    ("serve --port {}", socket.SOCK_STREAM),
    ("play bell --http {}", socket.SOCK_STREAM),
    ("play bell --out o.flac --osc {}", socket.SOCK_DGRAM),
    ("play bell --out o.flac --control tcp://127.0.0.1:{}", socket.SOCK_STREAM),
    ("worker --bind tcp://127.0.0.1:{}", socket.SOCK_STREAM),
  ],
)
def test_a_port_that_is_taken(line, kind, ends):
  with socket.socket(type=kind) as holder:
    holder.bind(("127.0.0.1", 0))
    ends(line.format(holder.getsockname()[1]), cause="in use")
