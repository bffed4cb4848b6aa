"""No command destroys a file that is in the place of its output."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from ace_tiny.cli.main import run
from tests.material import CASES, ROOT

MODEL = "--model miniature --precision fp32"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, caplog):
  monkeypatch.chdir(tmp_path)
  caplog.set_level("INFO", "ace_tiny")


@pytest.mark.parametrize(
  "line",
  [
    "convert in.wav --out out.flac",
    "export lora --model miniature --comfyui out.safetensors",
    "replay --stored archive --out out.wav",
    "report archive --out out.html",
  ],
)
def test_the_earlier_file_is_moved_aside(line, caplog):
  soundfile.write("in.wav", np.zeros(9600), 48_000)
  shutil.copytree(CASES / "lora", "lora")
  shutil.copytree(ROOT / "tests/composer/archive/version_1", "archive")
  (out := Path(line.split()[-1])).write_bytes(b"earlier")
  assert run(shlex.split(line)) == 0
  aside = Path(f"out.old-1{out.suffix}")
  assert aside.read_bytes() == b"earlier" != out.read_bytes() and set(Path().glob("*out*")) == {out, aside}
  assert [message for message in caplog.messages if "Moved" in message] == [f"Moved the earlier {out} to {aside}."]


def test_each_take_of_a_batch_keeps_its_request_and_its_latents():
  def generate(seed):
    batch = "--set synth_batch_size=2 --set inference_steps=1 --out take.flac --save-latents take.vae"
    assert run(shlex.split(f"generate bell --duration 0.2 --seed {seed} {batch} {MODEL}")) == 0
    return {path.name: path.read_bytes() for path in Path().iterdir()}

  first, second = generate(10), generate(20)
  assert {name: second[name.replace(".", ".old-1.", 1)] for name in first} == first and len(second) == 12
  assert [json.loads(second[f"take{index}.flac.json"])["seed"] for index in (0, 1)] == [20, 21]
