"""The JSON that the official app saves: its `GenerationParams`, and in later versions the state of its LoRA."""

import json

import pytest
from msgspec.structs import replace

from ace_tiny import BadInput, Request
from ace_tiny.errors import as_flag, log_message
from ace_tiny.request_files import parse_requests
from tests.material import ROOT

SAVED = json.loads((ROOT / "tests" / "samples" / "official-request.json").read_bytes())
PLAIN = Request("slow piano, rain", "[Instrumental]", vocal_language="unknown", seed=7, task_type="text2music")
PLAIN = replace(PLAIN, inference_steps=8, shift=3, solver="euler", lm_negative_prompt="NO USER INPUT")
LATER = {"enable_normalization": True, "normalization_db": -1.0, "fade_in_duration": 0.0, "sampler_mode": "euler"}
LATER |= {"retake_seed": None, "lora_loaded": False, "use_lora": False, "lora_scale": 1.0, "audio_format": "flac"}
STEMS = {"task_type": "complete", "instruction": "Complete the input track with DRUMS | BASS:"}


@pytest.mark.parametrize(
  ("saved", "ours"),
  [
    ({}, {}),
    (LATER, {}),
    ({"cot_bpm": 90, "cot_keyscale": "D minor", "cot_duration": 45.0}, {"bpm": 90, "keyscale": "D minor", "duration": 45}),
    ({"bpm": 100, "cot_bpm": 90, "guidance_scale": 5.0}, {"bpm": 100, "guidance_scale": 5}),
    ({"instrumental": True, "lyrics": "la la"}, {}),
    ({"timesteps": [0.97, 0.5], "infer_method": "sde"}, {"custom_timesteps": "0.97,0.5,0", "solver": "sde"}),
    ({"dcw_enabled": False, "dcw_scaler": 0.05, "dcw_high_scaler": 0.02}, {}),
    ({"dcw_enabled": True, "dcw_scaler": 0.05}, {"dcw_scaler": 0.05}),
    ({"repaint_mode": "aggressive", "repaint_strength": 0.5, "mp3_bitrate": "192k"}, {"repaint_strength": 1, "mp3_bitrate": 192}),
    ({"retake_variance": 0.2, "retake_seed": "4, 5"}, {"retake_variance": 0.2, "retake_seed": 4}),
    (STEMS, {"task_type": "complete", "track": "drums | bass"}),
  ],
)
def test_its_fields_become_ours_without_a_word(caplog, saved, ours):
  assert parse_requests(json.dumps(SAVED | saved)) == [replace(PLAIN, **ours)]
  assert not caplog.messages


def test_one_warning_names_what_is_set_and_has_no_counterpart(caplog):
  odd = {"use_adg": True, "cfg_interval_end": 0.0, "src_audio": "a.wav", "instruction": "Hum:", "use_cot_metas": False, "new": 2}
  assert parse_requests(json.dumps([SAVED | odd] * 2)) == [PLAIN] * 2
  [warning] = [log_message(record, as_flag) for record in caplog.records]
  assert sorted(warning.split("`")[1::2]) == sorted(odd) and "--src-audio" in warning


def test_its_values_are_checked_as_ours_are():
  with pytest.raises(BadInput, match="`bpm` is 900"):
    parse_requests(json.dumps(SAVED | {"bpm": 900}))


def test_one_of_its_fields_does_not_hide_a_misspelling():
  with pytest.raises(BadInput, match="duraton"):
    parse_requests(json.dumps({"caption": "jazz", "duraton": 20, "instruction": "Hum:"}))
