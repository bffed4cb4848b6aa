"""The request that the official app saves beside each track, turned into the fields of ours."""

import re
from typing import Any

from ace_tiny.prompt import INSTRUCTIONS, INSTRUMENTAL, instruction

# Its fields that have no counterpart, at their defaults. The others are off at false, 0 or "".
DEFAULTS = {
  "cfg_interval_end": 1,
  "chunk_mask_mode": "auto",
  "dcw_wavelet": "haar",
  "enable_normalization": True,
  "flow_edit_n_avg": 1,
  "flow_edit_n_max": 1,
  "mp3_sample_rate": 48_000,
  "normalization_db": -1,
  "repaint_latent_crossfade_frames": 10,
  "sampler_mode": "euler",
  "use_constrained_decoding": True,
  "use_cot_language": True,
  "use_cot_metas": True,
}
FLAGS = {"src_audio": "--src-audio", "reference_audio": "--ref-audio", "use_lora": "--adapter"}  # that do the same
SIGNATURE = {"instruction", "use_adg", "cfg_interval_start", "use_cot_metas", "cot_caption"}
PLANNED = ("bpm", "keyscale", "timesignature", "duration", "vocal_language", "caption", "lyrics")
REPAINT_STRENGTHS = {"conservative": 0, "aggressive": 1}
GUIDANCE = 7


def is_official(fields: dict[str, Any]) -> bool:
  """One such field alone may be a slip in a request of ours, whose names are checked."""
  return len(SIGNATURE.intersection(fields)) >= 2


def translated(saved: dict[str, Any]) -> dict[str, Any]:
  """A field with no counterpart is left in under its own name, unless it is at its default."""
  fields = {name: value for name, value in saved.items() if name not in DEFAULTS or value not in (None, DEFAULTS[name])}
  for name in PLANNED:  # What its planner chose for an open field is what its DiT was given.
    if (planned := fields.pop(f"cot_{name}", None)) and fields.get(name) in (None, "", 0, -1, "unknown"):
      fields[name] = planned
  if fields.pop("instrumental", False) is True:
    fields["lyrics"] = INSTRUMENTAL
  if fields.get("guidance_scale") == GUIDANCE:  # It is saved for turbo too, which ignores it. Left open, ours does the same.
    del fields["guidance_scale"]
  if times := fields.pop("timesteps", None):
    fields["custom_timesteps"] = [*times, 0] if isinstance(times, list) and times[-1] != 0 else times
  if not fields.pop("dcw_enabled", True):
    fields |= {"dcw_scaler": 0, "dcw_high_scaler": 0}
  if (mode := str(fields.pop("repaint_mode", ""))) in REPAINT_STRENGTHS:
    fields["repaint_strength"] = REPAINT_STRENGTHS[mode]
  if isinstance(bitrate := fields.get("mp3_bitrate"), str):
    fields["mp3_bitrate"] = bitrate.removesuffix("k")
  if (scale := fields.pop("lora_scale", None)) is not None and fields.get("use_lora"):
    fields["adapter_scale"] = scale
  if (track := _track_in(str(fields.get("instruction")))) is not None:
    fields |= {"instruction": "", "track": track or fields.get("track")}
  unused = ("audio_format", "lora_loaded", "lora_weights_hash", "repaint_source_latents_file")  # They say nothing of the music.
  return {name: value for name, value in fields.items() if name not in unused}


def _track_in(text: str) -> str | None:
  """The tracks that a task's own instruction names. None is any other instruction."""
  for task, template in INSTRUCTIONS.items():
    if text == instruction(task):
      return ""
    if match := re.fullmatch(re.escape(template).replace(r"\{\}", "(.+)"), text):
      return match[1].lower()
  return None
