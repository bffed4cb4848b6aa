"""Makes pipes and the standard streams behave alike on each system."""

import contextlib
import errno
import functools
import io
import os
import sys
import threading
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
  import asyncio

if sys.platform == "win32":
  from ace_tiny.system import windows

STDIN, STDOUT, STDERR = 0, 1, 2


def set_up_console() -> None:
  """Let the process print any text, and a status line.

  A Windows console takes Unicode whatever its code page. A file or a pipe would get that code page, which lacks most scripts.
  """
  if sys.platform == "win32":
    for stream in (sys.stdout, sys.stderr):
      if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        windows.enable_escape_codes(stream.fileno())


@functools.cache
def stdin_descriptor() -> int:
  """The descriptor of stdin, for a thread that will wait on it.

  On Windows a library that is loading examines stdin, and would hang behind that read, so stdin moves to another descriptor.
  """
  if sys.platform != "win32":
    return STDIN
  descriptor = os.dup(STDIN)
  with open(os.devnull, "rb") as nothing:  # noqa: PTH123
    os.dup2(nothing.fileno(), STDIN)
  return descriptor


@contextlib.contextmanager
def writing_to_pipe() -> Iterator[None]:
  """Within the block, a pipe with no reader raises BrokenPipeError. Windows calls that an invalid argument."""
  try:
    yield
  except OSError as error:
    if sys.platform == "win32" and error.errno == errno.EINVAL:
      raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
    raise


def write_to_pipe(descriptor: int, data: bytes | memoryview) -> None:
  """Write all of the bytes, with no buffer in between."""
  with writing_to_pipe(), open(descriptor, "wb", closefd=False) as pipe:
    pipe.write(data)


async def stream_reader(pipe: IO[bytes], max_line_bytes: int) -> "asyncio.StreamReader":
  """Read a child's unbuffered output in the running loop. The pipe closes itself once the child is gone."""
  import asyncio  # Late, since every process imports this module.

  loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(max_line_bytes)
  if sys.platform == "win32":  # There, a loop cannot wait on an ordinary pipe.

    def relay() -> None:
      with pipe, contextlib.suppress(RuntimeError):  # The loop may close first.
        while data := pipe.read(1 << 16):
          loop.call_soon_threadsafe(reader.feed_data, data)
        loop.call_soon_threadsafe(reader.feed_eof)

    threading.Thread(target=relay, daemon=True).start()
  else:
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
  return reader
