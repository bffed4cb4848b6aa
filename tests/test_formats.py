"""Files that an earlier release wrote must still open. A sample is never rewritten: a new version gets a new one.

The identity, the archive, the INT8 checkpoint, the training run and the Studio's library are opened beside their other tests.
"""

import shutil

import msgspec
import numpy as np
import pytest

from ace_tiny import BadInput, Request
from ace_tiny.audio.latent_files import read_latents
from ace_tiny.checkpoint.adapters import read_adapter
from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.prompt import Prompt
from ace_tiny.request_files import read_requests
from composer.bank.game_export import Manifest
from composer.bank.store import Bank
from composer.drive.sources.log_files import DriveLog
from composer.music.score import MusicTarget, Score, read_score
from evidence.gates.cases import read_cases
from evidence.reports import result_report
from tests.material import MINIATURE, ROOT

SAMPLES = ROOT / "tests" / "samples"
RAMP = np.arange(128).reshape(2, 64)


def test_latents():
  sample = SAMPLES / "latents-v1.safetensors"
  assert np.array_equal(read_latents(sample), RAMP)
  with pytest.raises(BadInput, match="Upgrade ace-tiny"):
    read_latents(sample.read_bytes().replace(b'"version":"1"', b'"version":"2"'))


def test_a_saved_request_which_is_in_acestep_cpps_format():
  music = Request("chanson", lyrics="[Verse]\nÉté", bpm=96, duration=12.5, vocal_language="fr")
  [saved] = read_requests(SAMPLES / "request.json")
  assert (saved.prompt(), saved.duration, saved.seed, saved.shift, saved.output_format) == (music.prompt(), 12.5, 7, 3, "wav24")


def test_a_trained_adapter_which_is_in_pefts_format():
  shapes = open_folder(MINIATURE, "turbo").dit.shapes
  adapter = read_adapter(SAMPLES / "training-v1" / "checkpoints" / "step-000002", shapes, 1.0)
  name = "decoder.layers.0.self_attn.q_proj.weight"
  assert np.linalg.matrix_rank(adapter.merged(name, np.zeros(shapes[name], np.float32))) == 1


def test_a_score():
  score = read_score(str(SAMPLES / "score-v1.toml"), None, {})
  assert score.opening == MusicTarget(Prompt("ambient", bpm=90, keyscale="A minor"), "auto", "calm")
  assert score.state("chase") == (MusicTarget(Prompt("drum and bass", bpm=174, keyscale="E minor"), "drop", "chase"), "timer")


def test_a_bank_is_found_by_its_content(monkeypatch, tmp_path):
  shutil.copytree(SAMPLES / "bank-v1", tmp_path / "bank")
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  target = MusicTarget(Prompt("ambient", bpm=90, keyscale="A minor"), "drop")
  bank = Bank(Score(target, {"drop": "heavy bass"}), "0123abcd")
  [clip] = bank.clips(target)
  sound = bank.read(clip)
  assert (clip.bars, clip.grid.bpm, clip.key.name, clip.gain_db) == ((1920,), 90, "A minor", 3)
  assert np.array_equal(sound.rows, RAMP) and np.allclose(sound.pcm[:, 1], np.linspace(-2, 2, 3840), atol=1e-4)


def test_the_manifest_of_exported_loops():
  manifest = msgspec.json.decode((SAMPLES / "loops-v1.json").read_bytes(), type=Manifest)
  assert (manifest.states["calm"].loops[0].bars, manifest.transitions[0].destination) == (2, "chase")


def test_a_drive_may_state_its_version(tmp_path):
  sample, stated = ROOT / "tests" / "composer" / "drive" / "version_1.jsonl", tmp_path / "drive.jsonl"
  stated.write_bytes(b'{"format": "ace-tiny drive", "version": 1}\n' + sample.read_bytes())
  assert DriveLog(stated).recording == DriveLog(sample).recording
  stated.write_bytes(b'{"format": "ace-tiny drive", "version": 2}\n' + sample.read_bytes())
  with pytest.raises(BadInput, match="needs a later ace-tiny"):
    DriveLog(stated)


def test_gate_cases():
  [case] = read_cases(SAMPLES / "cases-v1")
  assert (case.name, case.weights) == ("ramp", "0123abcd")
  assert np.array_equal(case["latents"], RAMP)


def test_a_result(tmp_path):
  sample, later = SAMPLES / "result-v1.json", tmp_path / "result.json"
  assert result_report.read(sample).outcome == "failed"
  later.write_bytes(sample.read_bytes().replace(b'"version": 1', b'"version": 2'))
  with pytest.raises(BadInput, match="Upgrade ace-tiny"):
    result_report.read(later)
