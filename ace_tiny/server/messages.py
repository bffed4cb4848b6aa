"""Between the server and its model process. Sound never crosses the pipe: a job's inputs and results are files in its folder."""

from pathlib import Path
from typing import Literal

import msgspec

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.request import Request

Kind = Literal["lm", "synth", "understand", "vae"]

ORDER_FILE = "order"
CANCEL_FILE = "cancel"  # Its presence asks the model process to stop at the next step.
INPUTS = "inputs"
RESULTS = "results"


class ServerSettings(msgspec.Struct, frozen=True):
  choice: ModelChoice
  adapters: str  # a folder
  planner: str = ""
  keep_loaded: bool = False


class JobSpec(msgspec.Struct, frozen=True):
  kind: Kind
  requests: list[Request]
  source: str | None = None  # the name of a form part, and of its file among the inputs
  reference: str | None = None

  def save(self, folder: Path) -> None:
    (folder / ORDER_FILE).write_bytes(msgspec.msgpack.encode(self))

  @staticmethod
  def load(folder: Path) -> "JobSpec":
    return msgspec.msgpack.decode((folder / ORDER_FILE).read_bytes(), type=JobSpec)


class JobProgress(msgspec.Struct, frozen=True, tag=True):
  stage: str
  done: int = 0
  total: int = 0


class JobResult(msgspec.Struct, frozen=True, tag=True):
  files: tuple[str, ...] = ()  # among the results, in the order in which they are sent
  error: str | None = None
  warnings: tuple[str, ...] = ()


def holds_latents(part: str) -> bool:
  return part.endswith("_latents")
