"""Reads and writes requests as JSON: acestep.cpp's fields, as people type them, and the files that the official app saves."""

import contextlib
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, get_origin

import msgspec

from ace_tiny.errors import BadInput, Failure, Part, Setting, hint
from ace_tiny.prompt import INSTRUCTIONS, INSTRUMENTAL, instruction, plain_hint
from ace_tiny.request import FIELDS, FLAG_NAMES, Request, nearest
from ace_tiny.system.text_files import decode_text

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 20
MAX_REQUESTS = 256
MAX_NAMED = 20  # fields in one warning

# The command line's words, and names in the official app's saved requests and example files. They are read in any request.
ALIASES = FLAG_NAMES | {"infer_method": "solver", "description": "caption"}
EXTRA_FIELDS = (*ALIASES, "instrumental", "thinking", "think")  # The last two have no effect.
AUTOMATIC = ("duration", "bpm")  # The official app leaves these open with -1.
# Names from other programs, which are refused, and for which the nearest spelling would be a poor guide.
SYNONYMS = {
  "prompt": "caption",
  "tempo": "bpm",
  "steps": "inference_steps",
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
  "batch_size": "synth_batch_size",
  "lego": "track",
  "variance": "retake_variance",
}

# Two of these mark a file of the official app. One alone may be a slip in a request of ours, whose names are checked.
OFFICIAL_SIGNATURE = {"instruction", "use_adg", "cfg_interval_start", "use_cot_metas", "cot_caption"}
# Its fields that have no counterpart, at their defaults. The others are off at false, 0 or "".
OFFICIAL_DEFAULTS = {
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
OFFICIAL_SETTINGS = {"src_audio": "source", "reference_audio": "reference", "use_lora": "adapter"}  # ours that do the same
OFFICIAL_PLANNED = ("bpm", "keyscale", "timesignature", "duration", "vocal_language", "caption", "lyrics")
OFFICIAL_UNUSED = ("audio_format", "lora_loaded", "lora_weights_hash", "repaint_source_latents_file")  # nothing of the music
OFFICIAL_REPAINT_MODES = {"conservative": 0, "aggressive": 1}
OFFICIAL_GUIDANCE = 7


def read_requests(path: Path) -> list[Request]:
  try:
    with path.open("rb") as file:
      return parse_requests(file.read(MAX_BYTES + 1))
  except OSError as error:
    raise BadInput(f"Cannot read {path}: {error.strerror}. Check the name and its permissions.") from error
  except BadInput as error:
    raise BadInput(f"{path}: ", *error.parts) from error


def parse_requests(data: bytes | str) -> list[Request]:
  return [Request(**fields_of(fields.items())) for fields in request_objects(data)]


def request_json(request: Request) -> bytes:
  """Only the fields that differ from their defaults, as acestep.cpp writes them."""
  fields = {name: value for name, value in msgspec.structs.asdict(request).items() if value != FIELDS[name].default}
  return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"


def request_objects(
  data: bytes | str, warn: Callable[[Failure], None] = lambda message: log.warning("%s", message)
) -> list[dict[str, Any]]:
  """The fields of one JSON object, or of each in an array, with those of the official app turned into ours.

  `warn` is told once of the official app's fields that are set and have no counterpart.
  """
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
    if len(OFFICIAL_SIGNATURE.intersection(fields)) >= 2:
      fields = _from_official(fields)
      objects[i] = {name: value for name, value in fields.items() if is_field(name)}
      ignored += [name for name, value in fields.items() if (value or name in OFFICIAL_DEFAULTS) and not is_field(name)]
  if ignored:
    warn(_no_counterpart(list(dict.fromkeys(ignored))[:MAX_NAMED]))
  return objects


def is_field(name: str) -> bool:
  return name in FIELDS or name in EXTRA_FIELDS


def no_such_field(name: str) -> str:
  return f"`{name:.40}` is not a field of a request. The nearest is `{SYNONYMS.get(name) or nearest(name, FIELDS)}`."


def fields_of(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
  """Names and values as they were typed, turned into arguments for Request."""
  given = _named_once(pairs)
  for name in given:
    if not is_field(name):
      raise BadInput(no_such_field(name))

  blank = {name: FIELDS[name].default for name, value in given.items() if name in FIELDS and value in (None, "")}
  given = {name: value for name, value in given.items() if value not in (None, "")}
  fields = {name: _typed(name, value) for name, value in given.items() if name in FIELDS}
  for alias, name, value in _aliased(given):
    if fields.setdefault(name, value) != value:
      raise BadInput(f"`{alias}` is another spelling of `{name}`, and the two disagree. Keep `{name}`.")
  return blank | fields


def _named_once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
  named = [(name.strip().lower().replace("-", "_").replace(" ", "_"), value) for name, value in pairs]
  if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
    raise BadInput(f"`{twice[0]:.40}` is given twice. Keep one.")
  return dict(named)


def _aliased(given: dict[str, Any]) -> list[tuple[str, str, Any]]:
  """Each alias that is given, the field that it stands for, and that field's value."""
  aliased = [(alias, name, _typed(name, given[alias])) for alias, name in ALIASES.items() if alias in given]
  instrumental = _converted(bool, given.get("instrumental", False))
  if not isinstance(instrumental, bool):
    raise BadInput(f"`instrumental` is {instrumental!r:.40}. It must be true or false.")
  return [*aliased, ("instrumental", "lyrics", INSTRUMENTAL)] if instrumental else aliased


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
  if name in AUTOMATIC and _converted(float, value) == -1:
    return FIELDS[name].default
  if kind is str:
    return value.replace("\r\n", "\n") if isinstance(value, str) else value
  return _converted(kind, value)


def _converted(kind: Any, value: Any) -> Any:
  with contextlib.suppress(msgspec.ValidationError, UnicodeEncodeError):
    return msgspec.convert(value.strip() if isinstance(value, str) else value, kind, strict=False)
  return value


def _from_official(saved: dict[str, Any]) -> dict[str, Any]:
  """The official app's fields as ours. One with no counterpart is left in under its own name, unless it is at its default."""
  fields = {
    name: value for name, value in saved.items() if name not in OFFICIAL_DEFAULTS or value not in (None, OFFICIAL_DEFAULTS[name])
  }
  for name in OFFICIAL_PLANNED:  # What its planner chose for an open field is what its DiT was given.
    if (planned := fields.pop(f"cot_{name}", None)) and fields.get(name) in (None, "", 0, -1, "unknown"):
      fields[name] = planned
  if fields.pop("instrumental", False) is True:
    fields["lyrics"] = INSTRUMENTAL
  if (track := _track_in(str(fields.get("instruction")))) is not None:
    fields |= {"instruction": "", "track": track or fields.get("track")}

  if fields.get("guidance_scale") == OFFICIAL_GUIDANCE:  # It is saved for turbo too, which ignores it, as ours does if open.
    del fields["guidance_scale"]
  if times := fields.pop("timesteps", None):
    fields["custom_timesteps"] = [*times, 0] if isinstance(times, list) and times[-1] != 0 else times
  if not fields.pop("dcw_enabled", True):
    fields |= {"dcw_scaler": 0, "dcw_high_scaler": 0}
  if (mode := str(fields.pop("repaint_mode", ""))) in OFFICIAL_REPAINT_MODES:
    fields["repaint_strength"] = OFFICIAL_REPAINT_MODES[mode]

  if isinstance(fields.get("retake_seed"), str):  # It may list one for each track of a batch.
    fields["retake_seed"] = fields["retake_seed"].partition(",")[0]
  if isinstance(fields.get("mp3_bitrate"), str):
    fields["mp3_bitrate"] = fields["mp3_bitrate"].removesuffix("k")
  if (scale := fields.pop("lora_scale", None)) is not None and fields.get("use_lora"):
    fields["adapter_scale"] = scale
  return {name: value for name, value in fields.items() if name not in OFFICIAL_UNUSED}


def _track_in(text: str) -> str | None:
  """The tracks that a task's own instruction names. None is any other instruction."""
  for task, template in INSTRUCTIONS.items():
    if text == instruction(task):
      return ""
    if match := re.fullmatch(re.escape(template).replace(r"\{\}", "(.+)"), text):
      return match[1].lower()
  return None


def _no_counterpart(names: list[str]) -> Failure:
  """A warning. It has the form of an error so that each front end can word the settings in it."""
  parts: list[Part] = []
  for name in names:
    advice = hint(" (use ", Setting(OFFICIAL_SETTINGS[name]), ")") if name in OFFICIAL_SETTINGS else ""
    parts += [f"`{name:.40}`", advice, ", "]
  return Failure("These fields of the official app have no counterpart, and are ignored: ", *parts[:-1], ".")
