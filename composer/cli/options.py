"""The flags that several of the composer's commands share. It imports little, so that `steer` starts quickly."""

import functools
from pathlib import Path
from typing import Any

import click

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import OUTPUT_FOLDER, Command
from composer.backends.base import BACKENDS, MODEL_BACKENDS, resolved

adapters_option = click.option(
  "--adapters",
  type=click.Path(exists=True, file_okay=False, resolve_path=True),
  metavar="DIR",
  help="A folder of adapters that `steer --adapter NAME` may switch to.",
)
bank_option = click.option(
  "--bank/--no-bank",
  default=None,
  help="Play and add to the music that was composed ahead.  [default: in a paced run of a score or a drive]",
)
archive_option = click.option("--archive", type=OUTPUT_FOLDER, help="Keep the sound, the latents and a log in this folder.")
composer_option = click.option(
  "--composer", type=click.Choice(list(BACKENDS), case_sensitive=False), default="ace", help="The back end."
)
control_option = click.option("--control", metavar="ADDR", help="The daemon's socket.  [default: in a folder private to you]")
curve_key_option = click.option(
  "--curve-key",
  type=click.Path(dir_okay=False, path_type=Path),
  help="A key file, the same for `worker` and `play`, which a worker beyond loopback needs. `worker` makes it if it is absent.",
)
drive_option = click.option(
  "--drive", metavar="SOURCE", help="Follow a live drive: - for JSON Lines on stdin, gpsd, or gpsd://HOST:PORT."
)
stems_option = click.option("--stems", type=OUTPUT_FOLDER, help="Also write music.flac and gestures.flac in this folder.")
yield_to_option = click.option(
  "--yield-to",
  type=click.Path(dir_okay=False, resolve_path=True),
  metavar="FILE",
  help="Pause between steps while another process holds a lock (flock) on this file.",
)


def model_composer_option(command: Command) -> Command:
  """`--composer`, for a command that needs a model. It goes under `model_options`, whose `choice` it completes."""

  @functools.wraps(command)
  def with_choice(*args: Any, composer: str, choice: ModelChoice, **options: Any) -> Any:
    return command(*args, choice=resolved(composer, choice)[1], **options)

  names = click.Choice(MODEL_BACKENDS, case_sensitive=False)
  return click.option("--composer", type=names, default="ace", help="ACE-Step or Stable Audio 3.")(with_choice)
