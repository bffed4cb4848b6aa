"""What `gate` needs of each model: its oracle, its shipped cases and its checks. tinygrad is imported only to run them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import MINIATURE, ModelChoice
from ace_tiny.checkpoint.published import MINIATURE_FOLDER, TURBO
from ace_tiny.checkpoint.sa3 import locate as sa3_locate
from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.errors import BadInput
from evidence.gates import oracle
from evidence.gates.cases import SHIPPED, Case, select
from evidence.gates.outcome import CaseResult
from evidence.gates.sa3 import oracle as sa3_oracle
from evidence.reference import require_pytorch, require_stable_audio
from evidence.results import model_label

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine
  from ace_tiny.engine.sa3.engine import StableAudioEngine


@dataclass
class AceGates:
  """The gates of ACE-Step."""

  choice: ModelChoice
  reference: ClassVar[str] = "diffusers"

  @functools.cached_property
  def checkpoint(self) -> Checkpoint:
    return locate(self.choice)

  @functools.cached_property
  def engine(self) -> "Engine":
    checkpoint = self.checkpoint
    from ace_tiny.engine.engine import Engine

    return Engine(checkpoint, self.choice)

  def label(self) -> str:
    return model_label(self.choice, self.checkpoint.fingerprint)

  def is_miniature(self) -> bool:
    return self.checkpoint.dit.folder == MINIATURE_FOLDER / TURBO

  def shipped(self) -> Path:
    return SHIPPED

  def require_reference(self, patterns: Sequence[str]) -> None:
    require_pytorch()
    select(oracle.CASE_MAKERS, patterns)

  def make_cases(self, folder: Path, patterns: Sequence[str]) -> list[str]:
    chosen = select(oracle.case_names(self.checkpoint), patterns)
    oracle.make_cases(self.checkpoint, folder, chosen)
    return chosen

  def run(self, cases: Sequence[Case], chosen: Sequence[str]) -> Iterator[CaseResult]:
    from evidence.gates.checks import run_cases

    return run_cases(self.engine, cases, chosen)

  def selfcheck(self) -> str:
    from ace_tiny.engine import selfcheck

    try:
      return selfcheck.summary(self.engine.selfcheck_misses())
    except Exception as error:  # A back end that failed a case may fail here too, and the report is still due.
      return f"not run ({error!r:.200})"


@dataclass
class StableAudioGates:
  """The gates of Stable Audio 3."""

  choice: ModelChoice
  reference: ClassVar[str] = "stable-audio-3"

  @functools.cached_property
  def checkpoint(self) -> StableAudioCheckpoint:
    return sa3_locate.locate(self.choice)

  @functools.cached_property
  def engine(self) -> "StableAudioEngine":
    checkpoint = self.checkpoint
    from ace_tiny.engine.sa3.engine import StableAudioEngine

    return StableAudioEngine(checkpoint, self.choice)

  def label(self) -> str:
    return f"sa3 {sa3_locate.variant(self.choice)} {model_label(self.choice, self.checkpoint.fingerprint)}"

  def is_miniature(self) -> bool:
    return self.choice.model.lower() == MINIATURE

  def shipped(self) -> Path:
    folder = SHIPPED / "sa3" / sa3_locate.variant(self.choice)
    if not folder.is_dir():
      names = ", ".join(sorted(path.name for path in folder.parent.iterdir()))
      raise BadInput(f"No cases are shipped for {folder.name}. Use --against {self.reference}, or --dit with one of: {names}.")
    return folder

  def require_reference(self, patterns: Sequence[str]) -> None:
    require_stable_audio()
    select(sa3_oracle.CASE_MAKERS, patterns)

  def make_cases(self, folder: Path, patterns: Sequence[str]) -> list[str]:
    chosen = select(sa3_oracle.CASE_MAKERS, patterns)
    sa3_oracle.make_cases(self.checkpoint, folder, chosen)
    return chosen

  def run(self, cases: Sequence[Case], chosen: Sequence[str]) -> Iterator[CaseResult]:
    from evidence.gates.sa3.checks import run_cases

    return run_cases(self.engine, cases, chosen)

  def selfcheck(self) -> str:
    return "not run (none have been logged for this model)"
