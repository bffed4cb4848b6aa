"""What the server and the process of a training task exchange."""

from typing import Any, Literal

import msgspec

from ace_tiny.checkpoint.model_choice import ModelChoice

TaskKind = Literal["tag", "prepare", "train"]
STOP, PAUSE = b"stop", b"pause"  # the lines that the process may be sent


class TaskSpec(msgspec.Struct, frozen=True):
  """The work of one process."""

  kind: TaskKind
  choice: ModelChoice
  planner: str
  folder: str  # the set of songs, or for "train" the run


class TaskProgress(msgspec.Struct, frozen=True, tag=True):
  """How far it has come."""

  stage: str
  done: int = 0
  total: int = 0  # 0 if unknown


class Guess(msgspec.Struct, frozen=True, tag=True):
  """The tags that were guessed for a song. The server saves them, since it also saves what the user types meanwhile."""

  song: str
  tags: dict[str, Any]


class Outcome(msgspec.Struct, frozen=True, tag=True):
  """How it ended, which is its last report."""

  state: Literal["finished", "stopped", "failed"]
  error: str = ""
  songs: int = 0  # how many it tagged or prepared
  skipped: dict[str, str] = {}  # why, by name


Report = TaskProgress | Guess | Outcome
