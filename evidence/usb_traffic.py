"""Counts the transfers and bytes that cross the link to a USB card, for a cold start and for a continuation.

Usage: DEV=USB+AMD python -m evidence.usb_traffic [--stock] [--record results]
"""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import click

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import SEEDED, ModelChoice
from ace_tiny.cli.options import model_options
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import Failure
from ace_tiny.kernels.internals import usb
from ace_tiny.kernels.internals.usb_link import Traffic
from ace_tiny.prompt import Prompt
from composer.backends.ace import AceBackend
from composer.backends.base import GEOMETRY
from composer.protocol.worker import Compose, Hello
from evidence import results

PROMPT = Prompt("warm synthwave, steady drums, night drive")


assert sys.platform != "win32"  # A card on USB needs tinygrad's AMD runtime.


def count(choice: ModelChoice) -> results.Report:
  """The traffic of each stage of a paced run, from opening the card to its second continuation."""
  stages: dict[str, dict[str, float]] = {}
  before = Traffic()

  @contextlib.contextmanager
  def stage(name: str) -> Iterator[None]:
    nonlocal before
    began_s = time.perf_counter()
    yield
    if (after := usb.traffic()) is None:
      raise Failure("The device is not on USB. Connect the card, and see what `ace-tiny doctor` says of it.")
    stages[name] = {key: total - vars(before)[key] for key, total in vars(after).items()}
    stages[name]["wall_s"] = round(time.perf_counter() - began_s, 3)
    before = after

  with stage("open"):
    engine = Engine(locate(choice), choice)
  # Conditions are encoded as on a first run, and those of an emulated card must not reach the user's cache.
  with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, ACE_TINY_CACHE=scratch):
    with stage("prepare"):
      backend = AceBackend(engine)
      timbre = backend.prepare(Hello(prompt=PROMPT, paced=True), lambda _: None)
    request = Compose(
      serial=1,
      prompt=PROMPT,
      seed=1,
      timbre=timbre,
      window_frames=GEOMETRY.window_frames[-1],
      guard_frames=GEOMETRY.guard_frames,
      prefix=engine.checkpoint.silence[: GEOMETRY.prefix_frames],
    )
    for name in ("first_continuation", "continuation"):
      with stage(name):
        backend.compose(request, lambda _: None)

  cold_start = {key: opening + stages["prepare"][key] for key, opening in stages["open"].items()}
  return {"passed": True, "provenance": engine.provenance(), "cold_start": cold_start, **stages}


@results.measuring_command("evidence.usb_traffic")
@model_options(SEEDED)
@click.option("--stock", is_flag=True, help="Leave out the patches that save transfers, for comparison.")
def main(choice: ModelChoice, stock: bool) -> tuple[str, results.Report]:
  with mock.patch.object(usb, "save_transfers") if stock else contextlib.nullcontext():
    return f"usb traffic{' stock' * stock}", count(choice)


if __name__ == "__main__":
  main()
