import json
from pathlib import Path

import pytest
import soundfile

from ace_tiny.audio.latent_files import write_latents
from ace_tiny.cli.main import run
from composer.backends.identity_file import read_identity
from tests.material import case

MINIATURE = ["--model", "miniature", "--precision", "fp32"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def test_plan_and_then_generate_as_with_acestep_cpp():
  text = '{"caption": "jazz", "duration": 0.4, "seed": 7, "lm_batch_size": 2, "lm_model": "acestep-5Hz-lm-4B-Q8_0.gguf"}'
  Path("song.json").write_text(text)
  assert run(["plan", "--request", "song.json", *MINIATURE]) == 0
  assert run(["generate", "--request", "song0.json", "song1.json", "--out", "apart.wav", *MINIATURE]) == 0
  assert run(["generate", "--request", "song.json", "--plan", "--out", "together.wav", *MINIATURE]) == 0
  for i in range(2):
    plan = json.loads(Path(f"song{i}.json").read_bytes())
    assert (plan["seed"], plan["lm_model"], plan["audio_codes"].count(",")) == (7 + i, "acestep-5Hz-lm-0.6B", 1)
    assert Path(f"apart{i}.wav").read_bytes() == Path(f"together{i}.wav").read_bytes()
  assert Path("song.json").read_text() == text and soundfile.info("apart1.wav").duration == 0.4


def test_a_caption_alone_is_planned_to_stdout(capsys):
  assert run(["plan", "jazz", "--mode", "inspire", "--bpm", "91", "--seed", "1", *MINIATURE]) == 0
  plan = json.loads(capsys.readouterr().out)
  assert plan["bpm"] == 91 and "audio_codes" not in plan and {"lyrics", "duration", "keyscale"} < plan.keys()


def test_understanding_latents_finds_the_official_codes(capsys):
  fsq = case("fsq")
  write_latents(fsq["latents"][0], Path("song.vae"))
  assert run(["understand", "song.vae", "--seed", "2", "--out", "heard.json", *MINIATURE]) == 0
  heard = json.loads(Path("heard.json").read_bytes())
  assert heard["audio_codes"] == ",".join(map(str, fsq["codes"].ravel())) and heard["duration"] == 8.2
  assert run(["understand", "--request", "heard.json", "--json", *MINIATURE]) == 0
  assert json.loads(capsys.readouterr().out)["requests"] == [heard]


def test_an_identity_is_enriched_and_keeps_what_was_given():
  assert run(["prepare", "jazz", "--bpm", "91", "--plan", "--seed", "3", "--out", "jazz.safetensors", *MINIATURE]) == 0
  prompt = read_identity(Path("jazz.safetensors")).prompt
  assert (prompt.bpm, prompt.lyrics, prompt.language) == (91, "[Instrumental]", "unknown")
  assert prompt.caption != "jazz" and prompt.keyscale.endswith(("major", "minor")) and prompt.timesignature in "2346"


@pytest.mark.parametrize(
  ("arguments", "cause"),
  [
    (["plan"], "no caption"),
    (["plan", "x", "--planner", "9B"], "Choose from: 0.6B"),
    (["plan", "x", "--out", "nowhere/plan.json"], "no folder"),
    (["plan", "--request", "kept.json", "--out", "kept.json"], "the same file"),
    (["understand"], "nothing to understand"),
    (["understand", "--request", "kept.json"], "nothing to understand"),
    (["understand", "kept.json"], "kept.json"),
    (["generate", "x", "--planner", "0.6B", "--out", "x.wav"], "Add --plan"),
    (["prepare", "x", "--seed", "1", "--out", "x.safetensors"], "Add --plan"),
  ],
)
def test_bad_input_is_one_line_and_harms_nothing(capsys, arguments, cause):
  Path("kept.json").write_text('{"caption": "x"}')
  assert run([*arguments, *MINIATURE]) == 2
  [line] = capsys.readouterr().err.splitlines()
  assert cause in line and [path.read_text() for path in Path().iterdir()] == ['{"caption": "x"}']
