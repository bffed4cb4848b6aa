"""Reads openpilot's rlogs and qlogs: Cap'n Proto messages end to end, plain or compressed, a file for each minute."""

import bz2
import contextlib
import heapq
import itertools
import logging
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.system.packages import install_command
from composer.drive.bridge import SERVICES, OpenpilotTranslator
from composer.drive.motion import PARKED_AFTER_S
from composer.drive.schema import Reading

BZ2, ZSTD = b"BZh", b"\x28\xb5\x2f\xfd"
NAME = re.compile(r"(^|[-_.])([rq])log(\.bz2|\.zst)?$", re.IGNORECASE)
SCHEMA_PLACES = ("", "cereal", "openpilot/cereal")
CAR_PLACES = ("opendbc_repo/opendbc/car", "opendbc/car")  # of car.capnp, from the root of a checkout
MAX_SEGMENTS, MAX_MESSAGE_BYTES = 512, 64 << 20
MAX_FILE_BYTES = 4 << 30  # unpacked
REBOOT_S = 60.0  # A clock that falls by more began again, with another route.
SORTED_MESSAGES = 30_000  # more than a segment holds of those that are wanted

TimedMessage = tuple[float, str, bytes]  # a message, with its time and its service

log = logging.getLogger(__name__)


def segments(folder: Path) -> list[Path]:
  """Returns a route's log files in order, and for each segment its rlog if it has one."""
  found: dict[str, Path] = {}
  for path in sorted([*folder.glob("*"), *folder.glob("*/*")], key=lambda path: path.name.lower()):  # q, then r
    if path.is_file() and NAME.search(path.name):
      found[NAME.sub("", str(path))] = path
  return [found[name] for name in sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))]


def load_schema(folder: Path) -> Any:
  """Loads log.capnp. It returns the whole module, since its types crash the process once it is freed."""
  try:
    import capnp
    import zstandard  # noqa: F401
  except ImportError as error:
    raise BadInput(f"openpilot's logs need an extra. Run: {install_command('openpilot')}") from error
  if not (path := next(filter(Path.is_file, (folder / place / "log.capnp" for place in SCHEMA_PLACES)), None)):
    raise BadInput(f"--schema {folder} holds no log.capnp. Name the cereal folder of the openpilot that wrote the log.")

  imports = [path.parent, *(root / place for root in path.absolute().parents[:3] for place in CAR_PLACES)]
  try:
    return capnp.SchemaParser().load(str(path), imports=[str(place) for place in imports if place.is_dir()])
  except capnp.KjException as error:
    cause = getattr(error, "description", error)
    raise BadInput(f"Cannot load {path}: {cause}. Check that car.capnp is beside it; it links into opendbc.") from error


def read_rlogs(paths: list[Path], schema: Any) -> Iterator[Reading]:
  """Yields the readings of these files, timed from the first."""
  import capnp

  translator = OpenpilotTranslator()
  offset_s, last_t = None, 0.0
  damaged = capnp.KjException, RuntimeError, UnicodeDecodeError, msgspec.ValidationError
  for t, service, message in (timed for path in paths for timed in _sort_by_time(_service_messages(path, schema))):
    reading = None
    with schema.Event.from_bytes(message) as event, contextlib.suppress(*damaged):
      if fields := translator.fields(service, getattr(event, service), getattr(event, "valid", True)):
        reading = msgspec.convert(fields, Reading)

    if reading:
      if offset_s is None or t + offset_s < last_t - REBOOT_S:
        offset_s = (0.0 if offset_s is None else last_t + 2 * PARKED_AFTER_S) - t
      reading.t = last_t = max(round(t + offset_s, 6), last_t)
      yield reading


def _sort_by_time(messages: Iterator[TimedMessage]) -> Iterator[TimedMessage]:
  """Sorts messages by time, since the logger writes each service in batches."""
  heap = sorted(itertools.islice(messages, SORTED_MESSAGES))
  yield from (heapq.heappushpop(heap, message) for message in messages)
  yield from sorted(heap)


def _service_messages(path: Path, schema: Any) -> Iterator[TimedMessage]:
  """Yields the messages of the services that the translator reads, up to any damage in the file."""
  import capnp
  import zstandard

  messages = 0
  try:
    with _open_decompressed(path) as file:
      for message in _split_messages(file):
        # A fork's own kind of message has no name in another schema.
        with schema.Event.from_bytes(message) as event, contextlib.suppress(capnp.KjException):
          if (service := str(event.which())) in SERVICES:
            yield event.logMonoTime / 1e9, service, message
        messages += 1
  except AttributeError as error:
    raise BadInput(
      "The schema's Event is not openpilot's. Name the cereal folder of the openpilot that wrote the log."
    ) from error
  except (EOFError, OSError, zstandard.ZstdError, capnp.KjException) as error:
    if isinstance(error, OSError) and error.errno:
      raise
    log.warning("%s is cut off or damaged. Read the %d messages before that.", path, messages)


@contextlib.contextmanager
def _open_decompressed(path: Path) -> Iterator[Any]:
  import zstandard

  with path.open("rb") as file:
    magic = file.peek(4)
    if magic.startswith(BZ2):
      yield bz2.BZ2File(file)
    elif magic.startswith(ZSTD):
      yield zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    else:
      yield file


def _split_messages(file: IO[bytes]) -> Iterator[bytes]:
  """Splits a file into messages. Each begins with its count of segments less one, and their sizes, padded to a word."""

  def read_exactly(size: int) -> bytes:
    if size > MAX_MESSAGE_BYTES or len(data := file.read(size)) < size:
      raise EOFError
    return data

  total = 0
  while head := file.read(4):
    if len(head) < 4 or (count := int.from_bytes(head, "little") + 1) > MAX_SEGMENTS:
      raise EOFError
    sizes = read_exactly(4 * (count | 1))
    if not (size := 8 * sum(struct.unpack_from(f"<{count}I", sizes))):  # A power cut leaves zeros.
      raise EOFError
    if (total := total + size) > MAX_FILE_BYTES:
      raise BadInput(f"A file unpacks to more than {MAX_FILE_BYTES >> 30} GB. Name a folder of one-minute segments.")
    yield head + sizes + read_exactly(size)
