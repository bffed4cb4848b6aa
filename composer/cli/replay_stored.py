"""`replay --stored`."""

import contextlib
import logging
from pathlib import Path

import msgspec

from ace_tiny.audio.files import AudioWriter
from ace_tiny.cli.options import print_json
from ace_tiny.errors import Failure
from composer.archive.reader import DamagedArchive, Take, joined_status, sounding_takes
from composer.cli.options import require_out
from composer.cli.terminal import printable
from composer.renderer.mixer import BLOCK_SAMPLES
from composer.renderer.outputs import Outputs
from composer.renderer.speaker import describe_speaker
from composer.renderer.spec import Destination

log = logging.getLogger(__name__)


def play_stored(folder: Path, out: str | None, speaker: str | None, as_json: bool) -> None:
  takes = sounding_takes(folder)
  require_out(out, as_json, archive=folder)
  destination = Destination(out=out, speaker=describe_speaker(speaker) if speaker else None if out or as_json else _any_speaker())
  status = joined_status(takes)
  report = msgspec.structs.asdict(status) | {"takes": len(takes), "whole": all(take.whole for take in takes)}
  try:
    digest = _play(takes, destination)
  except BrokenPipeError:  # A reader that closes the pipe has heard enough.
    return
  except DamagedArchive as error:
    if as_json:
      print_json(report | {"passed": False, "failed": sorted({"archive", *status.failed}), "error": str(error), "pcm_sha256": ""})
    raise
  if as_json:
    print_json(report | {"pcm_sha256": digest})
  for take in takes:
    if not take.whole:
      log.warning("Take %d was cut off, and is here up to its last segment.", take.place.take)
  if not status.passed:
    log.warning("The stored run did not pass: %s.", printable(", ".join(status.failed)))
  log.info("Verified %g s, with the digest %s.", report["seconds"], digest)


def _any_speaker() -> str | None:
  try:
    return describe_speaker()
  except Failure as error:
    log.warning("Only verifying. %s", error)
    return None


def _play(takes: list[Take], destination: Destination) -> str:
  with contextlib.ExitStack() as stack:
    outputs = Outputs(destination, stack, lambda path: AudioWriter(path, keep_earlier=True))
    for take in takes:
      for pcm in take.sound():
        step = BLOCK_SAMPLES if destination.paced else len(pcm)
        for start in range(0, len(pcm), step):
          outputs.write(pcm[start : start + step])
  return outputs.digest.hexdigest()
