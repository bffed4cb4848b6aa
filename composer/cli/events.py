"""`events`: lists the events in a recorded drive. `replay` shares its options for reading one."""

from pathlib import Path

import click
import msgspec

from ace_tiny.cli.options import Command, json_option, print_json
from composer.drive.sources.log_files import DriveLog

DRIVE = click.Path(exists=True, path_type=Path)


def reading_options(command: Command) -> Command:
  """Give the command `columns` and `schema`."""
  column = click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="QUANTITY=HEADER[:UNIT][:SIDE]",
    help="Say what a CSV column holds, as in speed=v:km/h or yaw_rate=gz:deg/s:left. May be repeated.",
  )
  schema = click.option(
    "--schema", type=click.Path(exists=True, file_okay=False, path_type=Path), help="openpilot's cereal folder, for its logs."
  )
  return column(schema(command))


@click.command()
@click.argument("drive", type=DRIVE)
@reading_options
@json_option
def events(drive: Path, columns: tuple[str, ...], schema: Path | None, as_json: bool) -> None:
  """List what happens in DRIVE: a CSV, TSV, GPX, NMEA or JSON Lines file, or an openpilot log or route."""
  recording = DriveLog(drive, columns, schema).recording
  found = recording.notable
  if as_json:
    print_json(
      {
        "duration_s": round(recording.duration_s, 3),
        "skipped_s": recording.skipped_s,
        "top_speed_mps": recording.top_speed_mps,
        "events": msgspec.to_builtins(found),
      }
    )
    return
  for event in found:
    click.echo(f"{event.t:9.1f} s  {event.kind} {event.direction or ''}".rstrip())
  click.echo(f"{len(found)} events in {recording.duration_s:.1f} s, at up to {3.6 * recording.top_speed_mps:.0f} km/h.")
