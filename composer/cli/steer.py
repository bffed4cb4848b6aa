"""`steer`, `status` and `stop`: the commands that talk to a running `play`.

Each option of `steer` is the field of `Steer` with the same name.
"""

import time
from typing import Any, get_args

import click
import msgspec

from ace_tiny.cli.options import Finite, json_option, print_json
from ace_tiny.errors import BadInput
from ace_tiny.prompt import BPM_RANGE
from composer.cli.options import control_option, drive_option
from composer.client import DEFAULT_TIMEOUT_S, Client, call
from composer.drive.sources.live import open_live
from composer.protocol.control import (
  ADAPTER_SCALE_RANGE,
  DUCK_RANGE_S,
  GAIN_RANGE_DB,
  HOLD_RANGE_S,
  INTENSITY_RANGE,
  LOWPASS_RANGE_HZ,
  OVER_RANGE_S,
  WEIGHT_RANGE,
  Coming,
  Sense,
  Steer,
  Steered,
  SteerTiming,
)
from composer.protocol.sockets import control_address
from composer.status import printable, status_line

SLIP_S = 1.0  # An estimate that moves by less is not printed again.


@click.command()
@click.option("--caption", help="Describe the new music.")
@click.option(
  "--weight", type=Finite(*WEIGHT_RANGE), help="Blend --caption into what plays by this much. Alone, it moves that blend."
)
@click.option("--role", help="Hold a role, such as chorus. auto goes back to the arrangement.")
@click.option("--bpm", type=click.IntRange(*BPM_RANGE))
@click.option("--key", help='Such as "A minor".')
@click.option("--state", help="A state of the score.")
@click.option("--intensity", type=Finite(*INTENSITY_RANGE), help="The score maps it to states, roles or layers.")
@click.option("--adapter", metavar="NAME", help="One of the adapters that `play --adapters` offers, or none.")
@click.option("--adapter-scale", type=Finite(*ADAPTER_SCALE_RANGE), help="The adapter's strength.")
@click.option("--event", help="A stinger of the score, or click, tick, body, brush, riser or sweep.")
@click.option("--gain", "gain_db", type=Finite(*GAIN_RANGE_DB), metavar="DB", help="0 is the usual loudness.")
@click.option("--lowpass", "lowpass_hz", type=Finite(*LOWPASS_RANGE_HZ), metavar="HZ", help="20000 turns it off.")
@click.option("--duck", "duck_s", type=Finite(*DUCK_RANGE_S), metavar="SECONDS", help="Drop by 15 dB for this long.")
@click.option("--pause/--resume", "paused", default=None)
@click.option(
  "--at", type=click.Choice(get_args(SteerTiming), case_sensitive=False), help="Wait for the next beat or bar.  [default: now]"
)
@click.option("--over", "over_s", type=Finite(*OVER_RANGE_S), metavar="SECONDS", help="Move there gradually.")
@click.option("--queue/--clear-queue", "queue", default=None, help="Make it a request that waits its turn, or drop all requests.")
@click.option("--hold", "hold_s", type=Finite(*HOLD_RANGE_S), metavar="SECONDS", help="How long a request plays.  [default: 120]")
@click.option("--wait", is_flag=True, help="Return once the change is heard, and tell of any delay.")
@drive_option
@control_option
@json_option
def steer(drive: str | None, wait: bool, control: str | None, as_json: bool, **changes: Any) -> None:
  """Change the music that is playing."""
  command = Steer(**changes)
  if drive:
    if command != Steer() or as_json or wait:
      raise BadInput("--drive passes readings on for as long as they come. Give the other options in a command of their own.")
    for reading in open_live(drive):
      call(control_address(control), Sense(reading), Steered)
    return

  if command == Steer(at=command.at):
    raise BadInput("There is nothing to change. Give an option such as --caption, --role or --gain.")
  if wait and (command.queue or command.over_s):
    raise BadInput("--wait follows one change, and not a request or a timed move. Leave it out, and watch `ace-tiny status`.")
  reply = call(control_address(control), command, Steered)
  if as_json:
    print_json(msgspec.structs.asdict(_wait(control, reply, quiet=True) if wait else reply))
    return
  if reply.heard_in_s is None:
    click.echo("Taken, with no time promised: the worker is reloading, or the music has not started, is paused, or ends first.")
  else:
    click.echo(f"Heard in {reply.heard_in_s:.2f} s.")
  if wait:
    waited_s = _wait(control, reply, quiet=False).heard_in_s
    click.echo("The music ended first." if waited_s is None else f"Heard after {waited_s:.2f} s.")


def _wait(control: str | None, promised: Steered, *, quiet: bool) -> Steered:
  """Returns how long the change really took."""
  began_s = time.monotonic()
  due_s = promised.heard_in_s

  def on_coming(coming: Coming) -> None:
    nonlocal due_s
    if coming.in_s is not None:
      now_due_s = time.monotonic() - began_s + coming.in_s
      if not quiet and (due_s is None or abs(now_due_s - due_s) > SLIP_S):
        due_s = now_due_s
        click.echo(f"Now expected in {coming.in_s:.2f} s.")

  status = Client(control, timeout_s=DEFAULT_TIMEOUT_S).wait(on_coming)
  return Steered(None if status.phase in ("ending", "ended") else time.monotonic() - began_s)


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
  if reply.blend:
    click.echo(printable(f"Blended by {reply.weight:.2f} with: {reply.blend}"))
  if reply.intensity is not None:
    click.echo(f"Intensity: {reply.intensity:.2f}")
  if reply.adapter:
    click.echo(printable(f"Adapter: {reply.adapter}" + ("" if reply.adapter_scale is None else f", at {reply.adapter_scale:g}")))
  if coming := reply.coming:
    when = "" if coming.in_s is None else f" in {coming.in_s:.0f} s"
    click.echo(printable(f"Coming{when}: {coming.text}"))
  for number, name in enumerate(reply.queue, 1):
    click.echo(printable(f"Request {number}: {name}"))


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
