"""Lyric timestamps. OFFICIAL is what the official `get_lyric_timestamp` and DiT give for this track, with the same noise."""

import json
import shutil

import ml_dtypes  # noqa: F401 (so that NumPy reads BF16)
import pytest
from safetensors.numpy import load_file, save_file

from ace_tiny import BadInput, Request
from ace_tiny.cli.main import run
from tests.material import MINIATURE

HEADS = {"1": [0, 3], "2": [1], "3": [2, 9]}
LYRICS = "[Verse]\nThe night is long.\nÉté à 東京\n\n[Chorus]\nwe drive, we drive\nhome"
OFFICIAL = """\
[00:00.00][Verse]
[00:00.16]The night is long.
[00:00.72]Été à 東京
[00:00.72][Chorus]
[00:04.56]we drive, we drive
[00:05.84]home
"""


def attentive_miniature(folder):
  """Random heads spread their attention too thinly to time anything, so these are sharpened."""
  dit = shutil.copytree(MINIATURE, folder) / "acestep-v15-turbo"
  config, weights = json.loads((dit / "config.json").read_bytes()), load_file(dit / "model.safetensors")
  (dit / "config.json").write_text(json.dumps(config | {"lyric_alignment_layers_config": HEADS}))
  save_file({name: w + w + w + w if "cross_attn.q_norm" in name else w for name, w in weights.items()}, dit / "model.safetensors")
  return folder


def test_the_times_are_the_official_ones(tmp_path, capsys):
  model, out = attentive_miniature(tmp_path / "model"), tmp_path / "song.wav"
  options = ["--model", str(model), "--precision", "fp32", "--seed", "3", "--duration", "6", "--language", "fr", "--json"]
  assert run(["generate", "ballad", "--lyrics", LYRICS, "--lrc", "--out", str(out), *options]) == 0
  assert json.loads(capsys.readouterr().out)["lrc"] == str(lrc := tmp_path / "song.lrc")
  assert lrc.read_text(encoding="utf-8") == OFFICIAL

  assert run(["generate", "ballad", "--lyrics-file", str(lrc), "--lrc", "--out", str(out), *options]) == 2
  assert "same file as an input" in capsys.readouterr().err

  assert run(["generate", "ballad", "--lyrics", LYRICS, "--out", str(out), *options, "--seed", "4"]) == 0
  assert not lrc.exists() and (tmp_path / "song.old-1.lrc").read_text(encoding="utf-8") == OFFICIAL


def test_a_model_with_no_such_heads_is_refused(turbo):
  with pytest.raises(BadInput, match="cannot time them"):
    turbo.generate(Request("x", lrc=True))
