"""The options by which `prepare` and `export` name a bank. They are those that `play` finds it by."""

from dataclasses import dataclass
from pathlib import Path

import click

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import INPUT_FILE, Command, with_options
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.backends.base import BackendSpec
from composer.backends.identity_file import read_identity
from composer.bank.growth import bank_targets
from composer.bank.store import Bank, bankable
from composer.cli.run_options import chosen_score
from composer.daemon.run_config import RunConfig, read_reference
from composer.music.score import MusicTarget, Score, shipped_scores

state_option = click.option(
  "--state", "states", multiple=True, help="Only this state of the score. It may be given more than once."
)


@dataclass(frozen=True)
class BankOptions:
  """The music, its timbre and its model."""

  prompt: Prompt | None
  score_name: str | None
  identity_file: Path | None
  ref_audio: Path | None
  choice: ModelChoice

  def config(self, seed: int = 0) -> RunConfig:
    if self.identity_file and (self.prompt or self.ref_audio):
      raise BadInput("An identity already holds its caption and timbre. Leave out --identity, or the caption and --ref-audio.")
    if not (self.prompt or self.score_name or self.identity_file):
      raise BadInput("There is no music to compose. Give a --score, or a caption.")
    identity = read_identity(self.identity_file) if self.identity_file else None
    score = chosen_score(self.prompt, identity, self.score_name)
    if not bankable(score.opening.prompt):
      raise BadInput("Banked music is played in any order, so it cannot have lyrics. Leave them out.")
    return RunConfig(
      score=score, seed=seed, reference=read_reference(self.ref_audio) if self.ref_audio else None, identity=identity
    )

  def bank(self, config: RunConfig, *, prepared: bool = False) -> Bank:
    """Open the bank. It downloads the weights if need be, since their fingerprint is part of each key."""
    fingerprint = BackendSpec.of(self.choice).fetch()
    assert fingerprint
    timbre = config.identity.rows["timbre"] if config.identity else config.reference
    return Bank(config.score, fingerprint, timbre, prepared=prepared)


def chosen_targets(score: Score, states: tuple[str, ...]) -> list[MusicTarget]:
  """The states that were named, or else all that the score's bank holds."""
  return list(dict.fromkeys(score.state(name)[0] for name in states)) or bank_targets(score)


def bank_options(command: Command) -> Command:
  """Declare the flags of `BankOptions`, but for the prompt's and the model's."""
  return with_options(
    command,
    click.option("--score", "score_name", metavar="FILE", help=f"A TOML score, or one of: {', '.join(shipped_scores())}."),
    click.option("--identity", "identity_file", type=INPUT_FILE, help="A file from `prepare --out`, as `play` is given."),
    click.option("--ref-audio", type=INPUT_FILE, help="Take the timbre from this recording."),
  )
