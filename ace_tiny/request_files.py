"""Requests as JSON, in every spelling that acestep.cpp has had, and as the official app saves them.

The request that the official app saves beside each track, turned into the fields of ours.
"""

import contextlib
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, get_origin

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.prompt import INSTRUCTIONS, INSTRUMENTAL, instruction, plain_hint
from ace_tiny.request import FIELDS, Request, nearest
from ace_tiny.system.text_files import decode_text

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


log = logging.getLogger(__name__)

MAX_BYTES = 8 << 20
MAX_REQUESTS = 256
MAX_NAMED = 20  # fields in one warning
# Those of its earlier versions, and then those of the official model's examples, which its web page offers.
OLD_FIELDS = ("infer_method", "batch_size", "instrumental", "lego", "thinking", "description", "language", "think")
AUTOMATIC = ("duration", "bpm")  # The official app and early versions of acestep.cpp leave these open with -1.
# Names from other programs, for which the nearest spelling would be a poor guide.
SYNONYMS = {
  "prompt": "caption",
  "tempo": "bpm",
  "key": "keyscale",
  "steps": "inference_steps",
  "task": "task_type",
  "cfg": "guidance_scale",
  "model": "synth_model",
  "length": "duration",
  "seconds": "duration",
  "duration_seconds": "duration",
  "lang": "vocal_language",
  "format": "output_format",
  "bitrate": "mp3_bitrate",
  "guidance": "guidance_scale",
  "cfg_scale": "guidance_scale",
  "num_steps": "inference_steps",
  "top_p": "lm_top_p",
  "top_k": "lm_top_k",
}


def read_requests(path: Path, *, planning: bool = False) -> list[Request]:
  try:
    with path.open("rb") as file:
      return parse_requests(file.read(MAX_BYTES + 1), planning=planning)
  except OSError as error:
    raise BadInput(f"Cannot read {path}: {error.strerror}. Check the name and its permissions.") from error
  except BadInput as error:
    raise BadInput(f"{path}: {error}") from error


def parse_requests(data: bytes | str, *, planning: bool = False) -> list[Request]:
  """The old `batch_size` counts plans if the planner reads it, and else tracks."""
  return [Request(**fields_of(fields.items(), planning)) for fields in request_objects(data)]


def request_objects(data: bytes | str, warn: Callable[[str], None] = log.warning) -> list[dict[str, Any]]:
  """One object, or an array of them. `warn` is told once of the official app's fields that are set and have no counterpart."""
  if len(data) > MAX_BYTES:
    raise BadInput(f"The request is over {MAX_BYTES >> 20} MB. Check that it is the right file.")
  try:
    # Not strict: lyrics are often pasted in with their line breaks.
    document = json.loads(decode_text(data) if isinstance(data, bytes) else data, object_pairs_hook=_named_once, strict=False)
  except (ValueError, RecursionError) as error:
    raise BadInput(f'The request is not valid JSON: {error}. It should look like {{"caption": "…"}}.') from error
  objects = document if isinstance(document, list) else [document]
  if not 0 < len(objects) <= MAX_REQUESTS or not all(isinstance(fields, dict) for fields in objects):
    raise BadInput(f'A request is an object such as {{"caption": "…"}}, or an array of 1 to {MAX_REQUESTS} of them.')
  ignored: list[str] = []
  for i, fields in enumerate(objects):
    if is_official(fields):
      fields = translated(fields)
      objects[i] = {name: value for name, value in fields.items() if is_field(name)}
      ignored += [name for name, value in fields.items() if (value or name in DEFAULTS) and not is_field(name)]
  if names := list(dict.fromkeys(ignored))[:MAX_NAMED]:
    named = (f"`{name}` (use {FLAGS[name]})" if name in FLAGS else f"`{name:.40}`" for name in names)
    warn(f"These fields of the official app have no counterpart, and are ignored: {', '.join(named)}.")
  return objects


def request_json(request: Request) -> bytes:
  """Only the fields that differ from their defaults, as acestep.cpp writes them."""
  fields = {name: value for name, field in FIELDS.items() if (value := getattr(request, name)) != field.default}
  return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"


def _named_once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
  named = [(name.strip().lower().replace("-", "_").replace(" ", "_"), value) for name, value in pairs]
  if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
    raise BadInput(f"`{twice[0]:.40}` is given twice. Keep one.")
  return dict(named)


def is_field(name: str) -> bool:
  return name in FIELDS or name in OLD_FIELDS


def no_such_field(name: str) -> str:
  return f"`{name:.40}` is not a field of a request. The nearest is `{SYNONYMS.get(name) or nearest(name, FIELDS)}`."


def fields_of(pairs: Iterable[tuple[str, Any]], planning: bool) -> dict[str, Any]:
  """Names and values as they were typed, turned into arguments for Request."""
  for name in (given := _named_once(pairs)):
    if not is_field(name):
      raise BadInput(no_such_field(name))
  blank = {name: FIELDS[name].default for name, value in given.items() if name in FIELDS and value in (None, "")}
  given = {name: value for name, value in given.items() if value not in (None, "")}
  fields = {name: _typed(name, value) for name, value in given.items() if name in FIELDS}
  for old, name, value in _renamed(given, planning):
    if fields.setdefault(name, value) != value:
      raise BadInput(f"`{old}` is another spelling of `{name}`, and the two disagree. Keep `{name}`.")
  return blank | fields


def _renamed(given: dict[str, Any], planning: bool) -> list[tuple[str, str, Any]]:
  """Each old field, with the one that took its place. `thinking` and `think` never had an effect."""
  batch = "lm_batch_size" if planning else "synth_batch_size"
  names = dict(infer_method="solver", batch_size=batch, lego="track", description="caption", language="vocal_language")
  renamed = [(old, name, _typed(name, given[old])) for old, name in names.items() if old in given]
  if "lego" in given:
    renamed.append(("lego", "task_type", "lego"))
  if not isinstance(instrumental := _as(bool, given.get("instrumental", False)), bool):
    raise BadInput(f"`instrumental` is {instrumental!r:.40}. It must be true or false.")
  if instrumental:
    renamed.append(("instrumental", "lyrics", INSTRUMENTAL))
  return renamed


def _typed(name: str, value: Any) -> Any:
  """The value in the field's own type, where it plainly means one. Request refuses what is left."""
  kind = FIELDS[name].type
  if get_origin(kind) is Literal:
    word = str(value).strip().lower().replace("_", "-")
    return "euler" if (name, word) == ("solver", "ode") else word
  if name in ("audio_codes", "custom_timesteps", "track") and isinstance(value, list):
    return ",".join(map(str, value))
  if name == "timesignature" and type(value) is int:
    return str(value)
  if name in ("keyscale", "timesignature", "vocal_language") and isinstance(value, str):
    return plain_hint(value, name == "keyscale")
  if name in AUTOMATIC and _as(float, value) == -1:
    return FIELDS[name].default
  if kind is str:
    return value.replace("\r\n", "\n") if isinstance(value, str) else value
  return _as(kind, value)


def _as(kind: Any, value: Any) -> Any:
  with contextlib.suppress(msgspec.ValidationError, UnicodeEncodeError):
    return msgspec.convert(value.strip() if isinstance(value, str) else value, kind, strict=False)
  return value
