"""The live ports at their limits, in front of a daemon that is slow to answer."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from pythonosc.osc_message import OscMessage
from pythonosc.osc_message_builder import build_msg

from ace_tiny.errors import BadInput
from ace_tiny.web.address import ListenAddress
from composer.live.commands import CommandQueue
from composer.live.osc import OscProtocol, parse_packet
from composer.live.server import LiveRoutes
from composer.protocol.control import Steered
from tests.web import connected


@contextlib.asynccontextmanager
async def served():
  answering = asyncio.Event()

  async def call(command, kind):
    await answering.wait()
    return Steered(0.25)

  async with connected(LiveRoutes(None, SimpleNamespace(call=call), None).app(ListenAddress(0))) as (url, session):
    yield url, session, answering


def test_32_commands_wait_and_the_next_is_refused():
  async def steer():
    async with served() as (url, session, answering):
      posts = [asyncio.ensure_future(session.post(url + "steer", json={"gain_db": -1})) for _ in range(33)]
      await asyncio.wait(posts, timeout=60, return_when=asyncio.FIRST_COMPLETED)
      answering.set()
      return sorted(answer.status for answer in await asyncio.gather(*posts))

  assert asyncio.run(steer()) == [200] * 32 + [429]


def test_a_command_may_have_64_kilobytes():
  async def steer():
    async with served() as (url, session, answering):
      answering.set()
      return [(await session.post(url + "steer", data=b'{"gain_db": -1}'.ljust(size))).status for size in (65_000, 65_537)]

  assert asyncio.run(steer()) == [200, 413]


def test_a_stream_has_128_listeners():
  async def listen():
    async with served() as (url, session, _):
      return [listener.status for listener in [await session.get(url + "stream.wav") for _ in range(129)]]

  assert asyncio.run(listen()) == [200] * 128 + [503]


def test_a_packet_may_have_8_kilobytes():
  fitting, over = (build_msg("/caption", ["a" * letters]).dgram for letters in (8175, 8176))
  assert len(fitting) == 8192 and len(list(parse_packet(fitting))) == 1
  with pytest.raises(BadInput, match="over 8192 bytes"):
    list(parse_packet(over))


def test_32_packets_wait_and_the_next_is_refused():
  replies, osc = [], OscProtocol(CommandQueue(None))
  osc.connection_made(SimpleNamespace(sendto=lambda packet, sender: replies.append((sender, OscMessage(packet).address))))
  for sender in range(33):
    osc.datagram_received(build_msg("/event", [f"hit{sender}"]).dgram, sender)
  assert replies == [(32, "/refused")]
