"""Sends audio and events to many HTTP listeners without waiting for any of them."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

import lameenc
import numpy as np
from aiohttp import web

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.live import icy

MAX_LISTENERS = 128
SEND_BUFFER_BYTES = 64 << 10  # Left to itself, the kernel would hide minutes of a stall.

Item = TypeVar("Item", bytes, str)

MP3_KBPS = 192
MAX_CHUNKS_BEHIND = 100  # chunks, of a tenth of a second each
FRAME_BYTES = 2 * CHANNELS
ENDLESS = 0xFFFFFFFF
WAV_HEADER = struct.pack(
  "<4sI4s4sIHHIIHH4sI",
  *(b"RIFF", ENDLESS, b"WAVE"),
  *(b"fmt ", 16, 1, CHANNELS, SAMPLE_RATE, SAMPLE_RATE * FRAME_BYTES, FRAME_BYTES, 16),
  *(b"data", ENDLESS),
)


class Broadcast(Generic[Item]):
  """Fans items out to listeners, and disconnects one that falls `max_behind` items behind. Their queues share the items."""

  def __init__(self, max_behind: int):
    self._max_behind = max_behind
    self._ended = False
    self._queues: dict[asyncio.Transport, asyncio.Queue[Item | None]] = {}
    self.dropped = 0

  def __len__(self) -> int:
    return len(self._queues)

  def send(self, item: Item) -> None:
    for transport, queue in list(self._queues.items()):
      if queue.qsize() < self._max_behind:
        queue.put_nowait(item)
      else:
        del self._queues[transport]
        self.dropped += 1
        transport.abort()

  def end(self) -> None:
    self._ended = True
    for queue in self._queues.values():
      queue.put_nowait(None)

  @contextlib.contextmanager
  def subscribe(self, request: web.Request) -> Iterator[AsyncIterator[Item]]:
    """Adds the request's sender as a listener, and yields an iterator over all that is sent from now on."""
    if len(self) >= MAX_LISTENERS:
      raise web.HTTPServiceUnavailable(text=f"There are already {MAX_LISTENERS} listeners. Serve more through a relay.")
    if (transport := request.transport) is None or transport.is_closing() or self._ended:
      raise web.HTTPServiceUnavailable(text="The music has ended. Start `play` again.")
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    queue = self._queues[transport] = asyncio.Queue()

    async def items() -> AsyncIterator[Item]:
      while (item := await queue.get()) is not None:
        yield item

    try:
      yield items()
    finally:
      self._queues.pop(transport, None)


class AudioStreams:
  """Serves the output as endless WAV and MP3 files, each encoded once for all of its listeners."""

  def __init__(self) -> None:
    self._wav, self._mp3 = Broadcast[bytes](MAX_CHUNKS_BEHIND), Broadcast[bytes](MAX_CHUNKS_BEHIND)
    self._encoder: lameenc.Encoder | None = None
    self.station = ""  # These two are for players that ask for ICY metadata.
    self.title = ""

  @property
  def listeners(self) -> int:
    return len(self._wav) + len(self._mp3)

  @property
  def dropped(self) -> int:
    return self._wav.dropped + self._mp3.dropped

  def write(self, pcm: Floats) -> None:
    """Sends PCM to every listener. The MP3 encoder runs only while someone listens to it."""
    samples = np.rint(pcm.clip(-1, 1) * 32767).astype("<i2").tobytes()
    self._wav.send(samples)
    self._encoder = (self._encoder or _mp3_encoder()) if len(self._mp3) else None
    if self._encoder:
      self._mp3.send(bytes(self._encoder.encode(samples)))

  def end(self) -> None:
    if self._encoder:
      self._mp3.send(bytes(self._encoder.flush()))
    self._wav.end()
    self._mp3.end()

  async def wav(self, request: web.Request) -> web.StreamResponse:
    return await _serve(request, self._wav, {"Content-Type": "audio/wav"}, WAV_HEADER)

  async def mp3(self, request: web.Request) -> web.StreamResponse:
    headers = {"Content-Type": "audio/mpeg", **icy.headers(self.station, MP3_KBPS)}
    if request.headers.get("Icy-MetaData", "").strip() != "1":
      return await _serve(request, self._mp3, headers)
    interleaver = icy.Interleaver()
    headers["icy-metaint"] = str(icy.INTERVAL_BYTES)
    return await _serve(request, self._mp3, headers, framed=lambda chunk: interleaver.add(chunk, self.title))


async def _serve(
  request: web.Request,
  broadcast: Broadcast[bytes],
  headers: dict[str, str],
  start: bytes = b"",
  framed: Callable[[bytes], bytes] = lambda chunk: chunk,
) -> web.StreamResponse:
  response = web.StreamResponse(headers=headers | {"Accept-Ranges": "none", "X-Accel-Buffering": "no"})
  if request.method == "HEAD":
    return response
  with broadcast.subscribe(request) as chunks:
    await response.prepare(request)
    await response.write(start)
    async for chunk in chunks:
      await response.write(framed(chunk))
  return response


def _mp3_encoder() -> lameenc.Encoder:
  encoder = lameenc.Encoder()
  encoder.set_in_sample_rate(SAMPLE_RATE)
  encoder.set_channels(CHANNELS)
  encoder.set_bit_rate(MP3_KBPS)
  encoder.set_quality(5)
  return encoder
