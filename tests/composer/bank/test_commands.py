import json
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from ace_tiny.audio.loop_wav import loop_wav
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.main import run
from composer.backends.base import BACKENDS
from composer.bank.game_export import file_stems
from composer.cli.bank_options import BankOptions
from composer.music.commands import change
from composer.protocol.control import Steer
from evidence.bank import looping
from tests.composer.bank.rig import RATE
from tests.material import ROOT

SCORE = """
[states.calm]
caption = "calm"
bpm = 103
role = "verse"
[states."../Wild one"]
caption = "wild"
bpm = 137
role = "chorus"
stinger = "riser"
"""


@pytest.fixture(autouse=True)
def band(monkeypatch, tmp_path):
  monkeypatch.setitem(BACKENDS, "ace", "tests.composer.bank.rig")
  monkeypatch.setenv("PYTHONPATH", str(ROOT))
  monkeypatch.chdir(tmp_path)
  (tmp_path / "score.toml").write_text(SCORE)


def test_prepare_adds_only_what_is_missing(bank, capsys):
  before = set(bank.folder.path.glob("*/*"))
  for _ in range(2):
    assert run(["prepare", "--score", "score.toml", "--minutes", "0.9", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seconds"] == {"calm": 57.04, "../Wild one": 80}
    assert len(set(bank.folder.path.glob("*/*")) - before) == 1


def test_prepare_composes_what_a_level_of_intensity_will_ask_for(bank, capsys, tmp_path):
  (tmp_path / "score.toml").write_text(f'{SCORE}\n[[intensity]]\nfrom = 0.4\nstate = "calm"\nlayer = "bongos"')
  assert run(["prepare", "--score", "score.toml", "--minutes", "0.1", "--json"]) == 0
  assert json.loads(capsys.readouterr().out)["seconds"].keys() == {"calm", "../Wild one", "calm at intensity 0.4"}
  options = BankOptions(None, "score.toml", None, None, ModelChoice())
  asked = change(score := options.config().score, score.opening, None, Steer(intensity=0.9)).target
  assert asked.prompt.caption.endswith(", bongos") and options.bank(options.config()).seconds(asked) > 6


def test_export_writes_whole_bars_that_repeat_without_a_click(bank, tmp_path):
  assert run(["export", "--score", "score.toml", "--out", "game", "--loop-seconds", "16", "--loops", "1"]) == 0
  manifest = json.loads((tmp_path / "game/manifest.json").read_text())
  assert sorted(str(path.relative_to(tmp_path / "game")) for path in tmp_path.rglob("*.wav")) == [
    "loops/calm-1.wav",
    "loops/wild_one-1.wav",
    "stingers/riser.wav",
    "transitions/calm-to-wild_one.wav",
    "transitions/wild_one-to-calm.wav",
  ]
  loops = {}
  for (name, state), bpm in zip(manifest["states"].items(), (103, 137), strict=True):
    [entry] = state["loops"]
    pcm = loops[name] = soundfile.read(path := tmp_path / "game" / entry["file"])[0]
    assert entry["bars"] == 8 and len(pcm) == entry["samples"] == pytest.approx(32 * 60 / bpm * RATE, abs=0.012 * RATE)
    assert np.abs(pcm).max() < 0.9

    log = " ".join(soundfile.info(path).extra_info.split())  # libsndfile's own reading of the chunks
    assert f"Type : 0 Start : 0 End : {len(pcm) - 1} " in log and "Count : 8" in log and "bar 8" in log
    assert struct.unpack_from("<I", path.read_bytes(), 4)[0] + 8 == path.stat().st_size  # Godot warns of any other size.
    assert looping.loop_points(path) == (0, len(pcm) - 1)

  def bend(before, after):
    return np.abs(np.diff(np.concatenate([before[-9:], after[:9]]), 2, axis=0)).max()

  for each in manifest["transitions"]:
    leaving, bar, coming = loops[each["from"]], soundfile.read(tmp_path / "game" / each["file"])[0], loops[each["to"]]
    assert max(bend(coming, coming), bend(leaving, bar), bend(bar, coming)) < 1e-3 < bend(coming[:-77], coming)


def test_a_loop_for_godot_repeats_exactly_as_godot_plays_it(tmp_path):
  """Its importer takes `loop_end` from the chunk as it stands. It plays that sample, and goes on from the one after the first."""
  ramp = np.arange(100, dtype=np.float32).repeat(2).reshape(-1, 2) / 128
  (path := tmp_path / "loop.wav").write_bytes(loop_wav(ramp, loops=True, for_godot=True))
  (begin, end), pcm = looping.loop_points(path), soundfile.read(path)[0]
  assert np.allclose(np.concatenate([pcm[: end + 1], pcm[begin + 1 : end + 1]])[:200], np.tile(ramp, (2, 1)), atol=1e-4)


@pytest.mark.parametrize(
  ("arguments", "words"),
  [
    ("prepare --score score.toml --minutes 9999", "fewer --minutes"),
    ("prepare --score score.toml --minutes nan", "finite"),
    ("prepare --score score.toml --state cave", "no state 'cave'"),
    ("prepare --score score.toml --out x.safetensors", "Leave out --out"),
    ("prepare --minutes 1", "Give a --score"),
    ("prepare jazz", "--minutes N"),
    ("prepare jazz --lyrics la --minutes 1", "cannot have lyrics"),
    ("export", "Name what to export"),
    ("export --score score.toml", "Add --out"),
    ("export --score score.toml --out game", "no music of calm"),
  ],
)
def test_refusals(cache, capsys, tmp_path, arguments, words):
  assert run(arguments.split()) == 2
  assert words in capsys.readouterr().err and not (tmp_path / "game").exists()


@pytest.mark.parametrize(("backend", "dit"), [("ace", "turbo"), ("sa3", "small-music")])
def test_export_downloads_no_model_to_find_that_it_has_no_music(cache, capsys, monkeypatch, backend, dit):
  monkeypatch.setitem(BACKENDS, backend, f"composer.backends.{backend}")
  monkeypatch.setattr(f"composer.backends.{backend}.fetch", lambda _: pytest.fail("It began a download."))
  assert run(["export", "--score", "score.toml", "--out", "game", "--model", "some/fine-tune", "--dit", dit]) == 2
  assert "that `prepare` had" in capsys.readouterr().err


def test_names_stay_apart_as_files():
  assert list(file_stems(["Boss!", "boss?", "boss 2", "..", "Höhle"]).values()) == [
    "boss",
    "boss_2",
    "boss_2_2",
    "unnamed",
    "höhle",
  ]


def test_the_bank_does_not_import_tinygrad():
  code = "import sys, composer.bank.player, composer.bank.growth; sys.exit('tinygrad' in sys.modules)"
  assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_prepare_refuses_a_limit_that_its_last_sections_would_pass(cache, capsys, monkeypatch):
  """It would evict its own music for ever."""
  monkeypatch.setenv("ACE_TINY_BANK_GB", "0.003")
  assert run(["prepare", "--score", "score.toml", "--minutes", "0.1"]) == 2 and "fewer --minutes" in capsys.readouterr().err
