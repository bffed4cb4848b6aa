"""Options that the composer's commands share."""

import sys
from pathlib import Path

import click

from ace_tiny.audio.files import require_audio_output
from ace_tiny.cli.options import OUTPUT_FOLDER, require_outputs
from ace_tiny.errors import BadInput
from composer.archive.schema import AUDIO
from composer.backends.base import BACKENDS
from composer.renderer.outputs import STEMS
from composer.renderer.spec import PIPE

composer_option = click.option(
  "--composer", type=click.Choice(list(BACKENDS), case_sensitive=False), default="ace", help="The back end."
)
control_option = click.option("--control", metavar="ADDR", help="The daemon's socket.  [default: in a folder private to you]")
drive_option = click.option(
  "--drive", metavar="SOURCE", help="Follow a live drive: - for JSON Lines on stdin, gpsd, or gpsd://HOST:PORT."
)
stems_option = click.option("--stems", type=OUTPUT_FOLDER, help="Also write music.flac and gestures.flac in this folder.")
curve_key_option = click.option(
  "--curve-key",
  type=click.Path(dir_okay=False, path_type=Path),
  help="A key file, the same for `worker` and `play`, which a worker beyond loopback needs. `worker` makes it if it is absent.",
)


def require_out(out: str | None, as_json: bool, stems: Path | None = None, archive: Path | None = None) -> None:
  if out == PIPE:
    if as_json:
      raise BadInput("--out - and --json both need stdout. Write the sound to a file, or leave out --json.")
    if sys.stdout.isatty():
      raise BadInput("--out - would write raw sound to the terminal. Pipe it to a player, or name a file.")
  if file := None if out is None or out == PIPE else Path(out):
    require_audio_output(file)
  stem_files = [stems / name for name in STEMS] if stems and stems.exists() else []
  require_outputs(file, *stem_files, inputs=archive.glob(f"{AUDIO}/*") if archive else ())
