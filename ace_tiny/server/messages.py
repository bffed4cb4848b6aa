"""What the server and its child processes exchange, and how the server words a setting for its clients.

Audio never crosses the pipe: a job's spec, inputs and results are files in its folder.
"""

from pathlib import Path
from typing import Literal

import msgspec

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.errors import Part, Setting, as_flag, with_value
from ace_tiny.request import Request

JobKind = Literal["lm", "synth", "understand", "vae"]  # Each is also a route.

# In a job's folder:
SPEC_FILE = "spec"
CANCEL_FILE = "cancel"  # Its presence asks the model process to stop at the next step.
INPUTS = "inputs"
RESULTS = "results"

# What a client sends in place of each setting. Backticks mark a name for the Studio, which shows its input's label there.
CLIENT_TERMS = {
  "source": "the form part `audio`",
  "reference": "the form part `ref_audio`",
  "dit": "`synth_model`",
  "planner": "`lm_model`",
  "adapter": "`adapter`",
  "plan": "a POST to /lm",
  "dit_override": None,  # Nothing overrides a client's request.
}
CONTENT_TYPES = {
  ".wav": "audio/wav",
  ".mp3": "audio/mpeg",
  ".flac": "audio/flac",
  ".ogg": "audio/ogg",
  ".opus": "audio/ogg",
  ".m4a": "audio/mp4",
  ".webm": "audio/webm",
  ".json": "application/json",
  ".lrc": "text/plain; charset=utf-8",
}


class ServerSettings(msgspec.Struct, frozen=True):
  """The options of `serve` that concern the models. It is also the model process's spec."""

  choice: ModelChoice
  adapters: str  # a folder
  planner: str = ""
  keep_loaded: bool = False


class JobSpec(msgspec.Struct, frozen=True):
  """A job that has been validated, and is ready for the model process."""

  kind: JobKind
  requests: list[Request]
  source: str | None = None  # the name of a form part, and of its file among the inputs
  reference: str | None = None

  def save(self, folder: Path) -> None:
    (folder / SPEC_FILE).write_bytes(msgspec.msgpack.encode(self))

  @staticmethod
  def load(folder: Path) -> "JobSpec":
    return msgspec.msgpack.decode((folder / SPEC_FILE).read_bytes(), type=JobSpec)


class JobProgress(msgspec.Struct, frozen=True, tag=True):
  """How far a running job has come."""

  stage: str
  done: int = 0
  total: int = 0  # 0 if unknown


class JobResult(msgspec.Struct, frozen=True, tag=True):
  """How a job ended: with files, or with the parts of an error."""

  files: tuple[str, ...] = ()  # among the results, in the order in which they are sent
  error: tuple[Part, ...] = ()
  warnings: tuple[str, ...] = ()
  takes: tuple[str, ...] | None = None  # the ids of its tracks in the library, if it was to keep them


class CommandSpec(msgspec.Struct, frozen=True):
  """The spec of a child process that runs a command. Lyrics may be longer than a command line, so its arguments are in a file."""

  arguments_file: str  # a JSON array


def holds_latents(part: str) -> bool:
  """Whether the form part of this name holds latents, and not audio."""
  return part.endswith("_latents")


def content_type_of(name: str) -> str:
  """No type that a browser runs is ever named, so no upload is served as a page or a script."""
  return CONTENT_TYPES.get(Path(name).suffix.lower(), "application/octet-stream")


def as_client_term(setting: Setting) -> str | None:
  """The server's wording. A setting that no request can change is named as a flag of `serve`."""
  if setting.name not in CLIENT_TERMS:
    return f"the server's {as_flag(setting)}"
  term = CLIENT_TERMS[setting.name]
  return term and with_value(term, setting)
