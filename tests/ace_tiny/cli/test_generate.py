import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file

from ace_tiny.cli.main import run
from tests.material import CASES, ROOT, case, rel_rmse

MINIATURE = ["--model", "miniature", "--precision", "fp32"]


def test_a_track_is_the_official_one(tmp_path, capsys):
  request = json.loads((CASES / "requests.json").read_text(encoding="utf-8"))["e2e_multilingual"]["request"]
  lyrics, out, latents = tmp_path / "lyrics.txt", tmp_path / "track.flac", tmp_path / "latents.safetensors"
  lyrics.write_text(request["lyrics"] + "\n", encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
  arguments = [request["caption"], "--lyrics-file", lyrics, "--language", "fr", "--duration", 10.7, "--seed", 7]
  assert run(["generate", *map(str, [*arguments, "--out", out, "--save-latents", latents]), "--json", *MINIATURE]) == 0

  official, (pcm, rate) = case("e2e_multilingual"), soundfile.read(out, dtype="float32")
  assert (rate, len(pcm), soundfile.info(out).subtype) == (48_000, 512_640, "PCM_24")
  assert rel_rmse(load_file(latents)["latents"], official["latents"][0]) < 3e-4
  assert rel_rmse(np.stack([pcm[start : start + 3840].T for start in official["pcm_starts"]]), official["pcm"]) < 2e-3
  assert json.loads(capsys.readouterr().out)["seed"] == 7


def test_batches_are_numbered_and_each_track_can_be_made_again(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  first = '{"caption": "a bell", "duration": 0.2, "seed": 7, "synth_batch_size": 2, "output_format": "wav16", "peak_clip": 0}'
  Path("song.json").write_text(first)
  Path("b.json").write_text('{"caption": "a gong", "duration": 0.2, "adapter": "lora", "adapter_scale": 0.5, "solver": "sde"}')
  arguments = "--adapters", str(CASES), "--set", "inference_steps=2", "--save-latents", "z.safetensors", "--json"
  assert run(["generate", "--request", "song.json", "b.json", "--out", "song.wav", *arguments, *MINIATURE]) == 0
  tracks = json.loads(capsys.readouterr().out)["tracks"]
  assert [track["out"] for track in tracks] == ["song0.wav", "song1.wav", "song2.wav"] and Path("song.json").read_text() == first
  assert [track["seed"] for track in tracks[:2]] == [7, 8] and Path("song0.wav").read_bytes() != Path("song1.wav").read_bytes()
  assert [soundfile.info(track["out"]).subtype for track in tracks] == ["PCM_16", "PCM_16", "PCM_24"]
  assert np.abs(soundfile.read("song0.wav")[0]).max() > 0.999 and load_file("z2.safetensors")["latents"].shape == (5, 64)
  saved = json.loads(Path("song2.wav.json").read_bytes())
  assert saved.items() >= {"seed": tracks[2]["seed"], "inference_steps": 2, "shift": 3, "lyrics": "[Instrumental]"}.items()

  assert run(["generate", "--request", "song1.wav.json", "song2.wav.json", "--out", "again.wav", *MINIATURE]) == 0
  assert [Path(f"again{i}.wav").read_bytes() for i in (0, 1)] == [Path(f"song{i}.wav").read_bytes() for i in (1, 2)]
  assert run(["generate", "--request", "song2.wav.json", "--adapter-scale", "0", "--out", "without.wav", *MINIATURE]) == 0
  assert Path("without.wav").read_bytes() != Path("song2.wav").read_bytes()
  assert run(["generate", "--request", "song1.wav.json", "--out", "song1.wav", *MINIATURE]) == 2


def test_a_region_makes_a_repaint_of_a_saved_request(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  Path("a.json").write_text(json.dumps({"caption": "a bell", "task_type": "cover", "duration": 1, "inference_steps": 1}))
  soundfile.write("a.wav", np.full((48_000, 2), 0.25), 48_000)
  arguments = ["generate", "--request", "a.json", "--set", "repainting_start=0.4", "--set", "repainting_end=0.6", *MINIATURE]
  assert run([*arguments, "--out", "b.wav"]) == 2 and "--src-audio" in capsys.readouterr().err
  assert run([*arguments, "--src-audio", "a.wav", "--out", "b.wav"]) == 0
  changed_s = np.flatnonzero((soundfile.read("b.wav")[0] != 0.25).any(axis=1)) / 48_000
  assert (changed_s[0], changed_s[-1]) == pytest.approx((0.375, 0.625), abs=0.001)


def test_a_duration_flag_cuts_the_codes_of_a_saved_request(tmp_path):
  (saved := tmp_path / "a.json").write_text('{"caption": "a bell", "audio_codes": "1,2,3,4,5", "inference_steps": 1}')
  assert run(["generate", "--request", str(saved), "--duration", "0.4", "--out", str(tmp_path / "a.wav"), *MINIATURE]) == 0
  assert soundfile.info(tmp_path / "a.wav").frames == 19_200


def test_planning_multiplies_the_batch(tmp_path, capsys):
  known = "--bpm", 90, "--key", "C major", "--time-signature", 4, "--lyrics", "la", "--duration", 0.4, "--seed", 3
  batches = "--set", "lm_batch_size=2", "--set", "synth_batch_size=2", "--set", "inference_steps=1"
  assert run(["generate", "a bell", "--plan", *map(str, known), *batches, "--out", str(tmp_path / "t.wav"), *MINIATURE]) == 0
  saved = [json.loads((tmp_path / f"t{i}.wav.json").read_bytes()) for i in range(4)]
  assert [(each["lm_seed"], each["seed"]) for each in saved] == [(3, 3), (3, 4), (4, 4), (4, 5)]
  assert saved[0]["audio_codes"] == saved[1]["audio_codes"] != saved[2]["audio_codes"]
  assert soundfile.info(tmp_path / "t3.wav").frames == 19_200


def test_the_example_runs(tmp_path, monkeypatch, capsys):
  monkeypatch.setattr(sys, "argv", ["library.py", str(tmp_path), "miniature"])
  runpy.run_path(str(ROOT / "examples" / "library.py"))
  lengths_s = {path.name: round(soundfile.info(path).duration) for path in tmp_path.iterdir() if path.suffix != ".json"}
  assert lengths_s == {"piano-7.flac": 8, "piano-8.flac": 8, "longer.mp3": 12}
  streamed_s = sum(float(line.split()[0]) for line in capsys.readouterr().out.splitlines())
  assert streamed_s == pytest.approx(29.04 + 32, abs=0.1)  # A new caption's window of 48 s has 8 s of prefix and 8 s of guard.


@pytest.mark.parametrize(
  ("arguments", "cause"),
  [
    ([], "no caption"),
    (["  "], "caption is empty"),
    (["x", "--duration", "nan"], "not a finite number"),
    (["x", "--duration", "601"], "600"),
    (["x", "--duration", "0.01"], "rounds to nothing"),
    (["x", "--duration", "41", "--dit", "xl-turbo"], "40 s or less"),
    (["x", "--bpm", "12"], "30 to 300"),
    (["x", "--save-latents", "nowhere/latents.safetensors"], "no folder"),
    (["x", "--save-latents", "kept.wav"], "the same file"),
    (["x", "--lyrics", "la", "--lyrics-file", "kept.wav"], "Keep one"),
    (["warm", "synthwave"], "one pair of quotes"),
    (["song.json"], "Put --request before it"),
    (["x", "--request", "kept.wav"], "is not a request file"),
    (["--request", "kept.wav"], "not valid JSON"),
    (["x", "--set", "sovler=sde"], "nearest is `solver`"),
    (["x", "--adapter", "kept.wav"], "as safetensors"),
    (["x", "--adapter", "."], "holds no adapter_model.safetensors"),
    (["x", "--adapter-scale", "2"], "no adapter"),
    (["\udcff"], "not valid UTF-8"),
  ],
)
def test_bad_input_is_one_line_and_harms_nothing(tmp_path, monkeypatch, capsys, arguments, cause):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "kept.wav").write_text("precious")
  assert run(["generate", *arguments, "--out", "kept.wav", *MINIATURE]) == 2
  [line] = capsys.readouterr().err.splitlines()
  assert cause in line
  assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_shortfall_of_memory_is_told_before_any_weight_is_read(tmp_path, monkeypatch, capsys):
  monkeypatch.setattr("ace_tiny.kernels.memory.free_bytes", lambda: 1000)
  monkeypatch.setattr("ace_tiny.checkpoint.tensors.TensorFiles.read", lambda *_: pytest.fail("it began to load"))
  assert run(["generate", "x", "--out", str(tmp_path / "x.wav"), *MINIATURE]) == 1
  assert "int8-storage" in capsys.readouterr().err


def test_importing_the_package_is_light():
  subprocess.check_call([sys.executable, "-c", "import sys, ace_tiny; sys.exit('numpy' in sys.modules)"], cwd=ROOT)


def test_help_imports_neither_tinygrad_nor_torch():
  script = (
    "import sys; from ace_tiny.cli.main import run; run(['--help']); sys.exit(bool({'tinygrad', 'torch'} & set(sys.modules)))"
  )
  assert b"generate" in subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)


def test_the_pocket_says_that_it_has_no_planner(tmp_path, capsys):
  assert run(["generate", "x", "--plan", "--model", "pocket", "--out", str(tmp_path / "a.flac")]) == 2
  assert "--model pocket has no planner" in capsys.readouterr().err
