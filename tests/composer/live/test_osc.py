import asyncio
import contextlib
import struct
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pythonosc.osc_message import OscMessage
from pythonosc.osc_message_builder import build_msg

from ace_tiny.errors import BadInput
from composer.live.commands import CommandQueue
from composer.live.osc import OscProtocol, command, parse_packet
from composer.protocol.control import Ask, Steer, Steered, Stop


def bundle(*elements):
  return b"#bundle\0" + struct.pack(">Q", 1) + b"".join(struct.pack(">i", len(each)) + each for each in elements)


@pytest.mark.parametrize(
  ("address", "values", "meant"),
  [
    ("/state", ["battle"], Steer(state="battle")),
    ("/State/battle", [], Steer(state="battle")),
    ("/event/hit", [1.0], Steer(event="hit")),
    ("/event/hit", [0.0], None),
    ("/event", ["hit", "bar"], Steer(event="hit", at="bar")),
    ("/gain", [-6], Steer(gain_db=-6)),
    ("/lowpass", ["800"], Steer(lowpass_hz=800)),
    ("/bpm", [127.8], Steer(bpm=128)),
    ("/pause", [1.0], Steer(paused=True)),
    ("/pause", [False], Steer(paused=False)),
    ("/caption", ["pluie d'été"], Steer(caption="pluie d'été")),
    ("/intensity", [0.5], Steer(intensity=0.5)),
    ("/caption", ["dub", "weight", 0.25, "Over", 8], Steer(caption="dub", weight=0.25, over_s=8)),
    ("/caption", ["over", "queue", 1.0, "hold", 60], Steer(caption="over", queue=True, hold_s=60)),
    ("/queue/battle", [1.0], Steer(state="battle", queue=True)),
    ("/queue/battle", ["hold", 300], Steer(state="battle", queue=True, hold_s=300)),
    ("/state/battle", [1.0, "over", 8], Steer(state="battle", over_s=8)),
    ("/queue", [0], Steer(queue=False)),
    ("/adapter", ["jazz", "adapter_scale", 0.5, "at", "bar"], Steer(adapter="jazz", adapter_scale=0.5, at="bar")),
    ("/coming", [], Ask()),
    ("/stop", [], Stop()),
    ("/stop", [0], None),
  ],
)
def test_messages_are_read_as_controllers_send_them(address, values, meant):
  assert command(build_msg(address, values)) == meant


@pytest.mark.parametrize(
  ("address", "values", "cause"),
  [
    ("/volume", [1], "no address"),
    ("/gain/3", [], "no address"),
    ("/gain", [], "one value"),
    ("/weight", [0.5, 8], "in pairs"),
    ("/weight", [0.5, "over", -1], "over_s"),
    ("/gain", [99], "<= 12"),
    ("/bpm", [float("nan")], "cannot be nan"),
    ("/state", [3], "Expected `str"),
  ],
)
def test_a_wrong_message_is_refused_with_its_cause(address, values, cause):
  with pytest.raises(BadInput, match=cause):
    command(build_msg(address, values))


def test_bundles_are_read_in_order_and_one_with_a_negative_size_ends():
  one, two, three = (build_msg("/gain", [number]).dgram for number in (1, 2, 3))
  assert [message.params for message in parse_packet(bundle(one, bundle(two), three))] == [[1], [2], [3]]
  with pytest.raises(BadInput, match="not OSC"):
    list(parse_packet(bundle() + struct.pack(">i", -4)))


@given(st.sampled_from([b"", bundle(), b"/gain\0\0\0,", b"/caption\0\0\0\0,s\0\0", b"/gain\0\0\0,t\0\0"]), st.binary(max_size=24))
def test_any_packet_is_a_command_or_is_refused(start, rest):
  with contextlib.suppress(BadInput):
    assert all(isinstance(command(message), Steer | Stop | Ask | None) for message in parse_packet(start + rest))


def test_a_sweep_of_a_fader_collapses_and_loses_no_stinger_or_request():
  forwarded, replies = [], []

  async def call(steer, kind):
    forwarded.append(steer)
    return Steered(0.25)

  async def sweep():
    osc = OscProtocol(commands := CommandQueue(SimpleNamespace(call=call)))
    osc.connection_made(SimpleNamespace(sendto=lambda packet, sender: replies.append(OscMessage(packet))))
    for address, value in [("/event", "hit"), *(("/gain", -step / 10) for step in range(501)), ("/event", "riser"), ("/what", 1)]:
      osc.datagram_received(build_msg(address, [value]).dgram, None)
    for _ in range(2):
      osc.datagram_received(build_msg("/queue/town", []).dgram, None)
    task = asyncio.create_task(commands.forward())
    await asyncio.sleep(0)
    task.cancel()

  asyncio.run(sweep())
  assert forwarded == [Steer(event="hit"), Steer(gain_db=-50), Steer(event="riser"), *[Steer(state="town", queue=True)] * 2]
  assert [reply.address for reply in replies] == ["/refused", *["/steered"] * 5] and replies[-1].params == [0.25]
