"""Between the server and its model process. Sound never crosses the pipe: a job's inputs and results are files in its folder."""

from pathlib import Path
from typing import Literal

import msgspec

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.tasks.request import Request

Kind = Literal["lm", "synth", "understand", "vae"]

ORDER_FILE = "order"
CANCEL_FILE = "cancel"  # Its presence asks the model process to stop at the next step.
INPUTS = "inputs"
RESULTS = "results"


class Settings(msgspec.Struct, frozen=True):
  choice: ModelChoice
  adapters: str  # a folder
  planner: str = ""
  keep_loaded: bool = False


class Order(msgspec.Struct, frozen=True):
  kind: Kind
  requests: list[Request]
  source: str | None = None  # the name of a form part, and of its file among the inputs
  reference: str | None = None

  def save(self, folder: Path) -> None:
    (folder / ORDER_FILE).write_bytes(msgspec.msgpack.encode(self))

  @staticmethod
  def load(folder: Path) -> "Order":
    return msgspec.msgpack.decode((folder / ORDER_FILE).read_bytes(), type=Order)


class Step(msgspec.Struct, frozen=True, tag=True):
  stage: str
  done: int = 0
  total: int = 0


class Outcome(msgspec.Struct, frozen=True, tag=True):
  files: tuple[str, ...] = ()  # among the results, in the order in which they are sent
  error: str | None = None
  warnings: tuple[str, ...] = ()


def holds_latents(part: str) -> bool:
  return part.endswith("_latents")
