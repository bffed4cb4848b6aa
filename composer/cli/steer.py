"""`steer`, `status` and `stop`: the commands that talk to a running `play`.

Each option of `steer` is the field of `Steer` with the same name.
"""

from typing import Any, get_args

import click
import msgspec

from ace_tiny.cli.options import Finite, json_option, print_json
from ace_tiny.errors import BadInput
from ace_tiny.prompt import BPM_RANGE
from composer.cli.options import control_option, drive_option
from composer.client import DEFAULT_TIMEOUT_S, Client, call
from composer.drive.sources.live import open_live
from composer.protocol.control import DUCK_RANGE_S, GAIN_RANGE_DB, LOWPASS_RANGE_HZ, Sense, Steer, Steered, SteerTiming
from composer.protocol.sockets import control_address
from composer.status import printable, status_line


@click.command()
@click.option("--caption", help="Describe the new music.")
@click.option("--role", help="Hold a role, such as chorus. auto goes back to the arrangement.")
@click.option("--bpm", type=click.IntRange(*BPM_RANGE))
@click.option("--key", help='Such as "A minor".')
@click.option("--state", help="A state of the score.")
@click.option("--event", help="A stinger of the score, or click, tick, body, brush, riser or sweep.")
@click.option("--gain", "gain_db", type=Finite(*GAIN_RANGE_DB), metavar="DB", help="0 is the usual loudness.")
@click.option("--lowpass", "lowpass_hz", type=Finite(*LOWPASS_RANGE_HZ), metavar="HZ", help="20000 turns it off.")
@click.option("--duck", "duck_s", type=Finite(*DUCK_RANGE_S), metavar="SECONDS", help="Drop by 15 dB for this long.")
@click.option("--pause/--resume", "paused", default=None)
@click.option(
  "--at", type=click.Choice(get_args(SteerTiming), case_sensitive=False), help="Wait for the next beat or bar.  [default: now]"
)
@drive_option
@control_option
@json_option
def steer(drive: str | None, control: str | None, as_json: bool, **changes: Any) -> None:
  """Change the music that is playing."""
  command = Steer(**changes)
  if drive:
    if command != Steer() or as_json:
      raise BadInput("--drive passes readings on for as long as they come. Give the other options in a command of their own.")
    for reading in open_live(drive):
      call(control_address(control), Sense(reading), Steered)
    return

  if command == Steer(at=command.at):
    raise BadInput("There is nothing to change. Give an option such as --caption, --role or --gain.")
  reply = call(control_address(control), command, Steered)
  if as_json:
    print_json(msgspec.structs.asdict(reply))
  elif reply.heard_in_s is None:
    click.echo("Taken, with no time promised: the worker is reloading, or the music has not started, is paused, or ends first.")
  else:
    click.echo(f"Heard in {reply.heard_in_s:.2f} s.")


@click.command()
@control_option
@json_option
def status(control: str | None, as_json: bool) -> None:
  """Show what is playing, and how the composer is keeping up."""
  reply = Client(control, timeout_s=DEFAULT_TIMEOUT_S).status()
  if as_json:
    print_json(msgspec.to_builtins(msgspec.structs.asdict(reply)))
    return
  click.echo(status_line(reply))
  if reply.caption:
    click.echo(printable(f"{reply.state}: {reply.caption}" if reply.state else reply.caption))
  if coming := reply.coming:
    when = "" if coming.in_s is None else f" in {coming.in_s:.0f} s"
    click.echo(printable(f"Coming{when}: {coming.text}"))


@click.command()
@click.option("--now", is_flag=True, help="Fade out, with no outro.")
@control_option
@json_option
def stop(now: bool, control: str | None, as_json: bool) -> None:
  """End the music: with an outro if there is time to compose one, or else with a fade."""
  reply = Client(control, timeout_s=DEFAULT_TIMEOUT_S).stop(outro=not now)
  if as_json:
    print_json(msgspec.structs.asdict(reply))
  else:
    click.echo(f"Ending in {reply.ends_in_s:.0f} s, with {'an outro' if reply.outro else 'a fade'}.")
