"""The streams alone, fed as fast as their listeners read, so that no clock is involved."""

import asyncio
import contextlib
import io

import av
import numpy as np
import soundfile

from ace_tiny.web.address import ListenAddress
from ace_tiny.web.app import guarded_app
from composer.live import broadcast
from composer.live.broadcast import AudioStreams
from evidence.soak.loopback import stall
from tests.composer.rig import RATE
from tests.web import connected


@contextlib.asynccontextmanager
async def served():
  streams, app = AudioStreams(), guarded_app(ListenAddress(0), 1)
  app.router.add_get("/wav", streams.wav)
  app.router.add_get("/mp3", streams.mp3)
  async with connected(app) as (url, session):
    yield streams, url, session


def test_a_stalled_listener_is_dropped_and_the_others_lose_nothing():
  pcm = (0.3 * np.sin(2 * np.pi * np.arange(20 * RATE)[:, None] * [440, 660] / RATE)).astype(np.float32)

  async def listen():
    async with served() as (streams, url, session):
      wav, mp3 = await session.get(url + "wav"), asyncio.create_task((await session.get(url + "mp3")).read())
      with stall(url, "wav"):
        while streams.listeners < 3:
          await asyncio.sleep(0.01)
        parts = [await wav.content.readexactly(44)]
        for chunk in np.split(pcm, 200):
          streams.write(chunk)
          parts.append(await wav.content.readexactly(4 * len(chunk)))
        assert (streams.listeners, streams.dropped) == (2, 1)
      streams.end()
      return b"".join(parts) + await wav.read(), await mp3

  (wav, wav_rate), (mp3, mp3_rate) = (soundfile.read(io.BytesIO(content)) for content in asyncio.run(listen()))
  assert wav_rate == mp3_rate == RATE and np.abs(wav - pcm).max() < 1e-4
  assert 0 <= len(mp3) - len(pcm) < 0.1 * RATE and list(np.abs(np.fft.rfft(mp3[-2 * RATE : -RATE].T)).argmax(axis=1)) == [
    440,
    660,
  ]


def test_ffmpeg_reads_the_title_as_text_and_the_sound_is_the_same():
  pcm = (0.3 * np.sin(2 * np.pi * np.arange(RATE // 10)[:, None] * [440, 660] / RATE)).astype(np.float32)
  station, title = "Rädio\r\nSet-Cookie: a=b", "rock';StreamUrl='http://127.0.0.1/';\n雨 isn't " + "x" * 5000

  def by_ffmpeg(url, icy):
    with av.open(url, options={"icy": icy, "http_proxy": ""}) as container:
      return container.metadata, b"".join(map(bytes, container.demux()))

  async def listen():
    async with served() as (streams, url, _):
      streams.station, streams.title = station, title
      players = asyncio.gather(*(asyncio.to_thread(by_ffmpeg, url + "mp3", icy) for icy in "10"))
      while streams.listeners < 2:
        await asyncio.sleep(0.01)
      for _ in range(90):
        streams.write(pcm)
      streams.end()
      return await players

  (metadata, sound), (_, plain) = asyncio.run(listen())
  assert sound == plain and len(sound) > 200_000
  assert metadata["icy-name"] == "Rädio Set-Cookie: a=b" and "StreamUrl" not in metadata
  assert metadata["StreamTitle"].startswith("rock’;StreamUrl='http://127.0.0.1/’; 雨 isn't xxx")


def test_a_listener_over_the_limit_is_refused_until_another_leaves(monkeypatch):
  monkeypatch.setattr(broadcast, "MAX_LISTENERS", 1)

  async def listen():
    async with served() as (streams, url, session):
      first = await session.get(url + "mp3")
      assert [first.status, (await session.get(url + "mp3")).status, (await session.head(url + "mp3")).status] == [200, 503, 200]
      first.close()
      while streams.listeners:
        await asyncio.sleep(0.01)
      async with session.get(url + "mp3") as second:
        assert second.status == 200

  asyncio.run(listen())
