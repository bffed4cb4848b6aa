"""The entry point of `ace-tiny`, and its table of commands.

A command is imported only when it is run, so the light ones never load tinygrad.
"""

import pkgutil
import sys

import click

from ace_tiny import __version__
from ace_tiny.errors import Failure, as_flag
from ace_tiny.system.logs import log_to_stderr

COMMANDS = {
  "play": "composer.cli.play:play",
  "steer": "composer.cli.steer:steer",
  "status": "composer.cli.steer:status",
  "stop": "composer.cli.steer:stop",
  "replay": "evidence.cli.replay:replay",
  "prepare": "composer.cli.prepare:prepare",
  "worker": "composer.cli.worker:worker",
  "generate": "ace_tiny.cli.generate:generate",
  "quantize": "ace_tiny.cli.weights:quantize",
  "models": "ace_tiny.cli.models:models",
  "encode": "ace_tiny.cli.audio:encode",
  "decode": "ace_tiny.cli.audio:decode",
  "convert": "ace_tiny.cli.audio:convert",
  "events": "composer.cli.events:events",
  "plan": "ace_tiny.cli.generate:plan",
  "understand": "ace_tiny.cli.generate:understand",
  "serve": "ace_tiny.cli.serve:serve",
  "analyze": "ace_tiny.cli.audio:analyze",
  "train": "ace_tiny.cli.train:train",
  "export": "composer.cli.export:export",
  "gate": "evidence.cli.gate:gate",
  "soak": "evidence.cli.soak:soak",
  "bench": "evidence.cli.bench:bench",
  "report": "evidence.cli.report:report",
  "doctor": "evidence.cli.doctor:doctor",
}
INTERRUPTED = 130  # the exit code after Ctrl-C


class LazyGroup(click.Group):
  """Finds its commands in COMMANDS."""

  def list_commands(self, ctx: click.Context) -> list[str]:
    return list(COMMANDS)

  def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
    return pkgutil.resolve_name(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None


@click.group("ace-tiny", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
def commands() -> None:
  """ACE-Step 1.5 in tinygrad: an endless soundtrack from a caption."""


def run(arguments: list[str] | None = None) -> int:
  """Run one command and return its exit code. A command reports a failed run with `ctx.exit(1)`, or by raising."""
  try:
    # On Windows, click would expand the $, %, ? and * of a caption.
    return commands.main(arguments, "ace-tiny", standalone_mode=False, windows_expand_args=False) or 0
  except click.exceptions.NoArgsIsHelpError as error:
    error.show()
    return error.exit_code
  except click.UsageError as error:
    return _print_error(f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'ace-tiny'} --help`.", 2)
  except Failure as error:
    return _print_error(error.worded(as_flag), error.exit_code)
  except click.Abort:
    return INTERRUPTED


def _print_error(message: str, exit_code: int) -> int:
  click.echo(f"ace-tiny: error: {' '.join(message.split())}", err=True)
  return exit_code


def main() -> None:
  log_to_stderr()
  sys.exit(run())
