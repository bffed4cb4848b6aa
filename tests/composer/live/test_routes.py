"""`play --http --osc`, as a program would use it."""

import asyncio
import io
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import numpy as np
import pytest
import soundfile
from pythonosc.osc_message import OscMessage
from pythonosc.osc_message_builder import build_msg

from ace_tiny.cli.main import run as run_command
from tests.composer.live.rig import live_run
from tests.composer.rig import PATIENCE_S, RATE, WILD, until


async def last_events(run):
  async with aiohttp.ClientSession() as session:
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
      await session.ws_connect(run.url + "events", origin="http://other.example")
    async with session.ws_connect(run.url + "events") as events:
      assert run.ask("stop", {"outro": False})[0] == 200
      return [message.json() async for message in events]


def test_a_run_is_heard_steered_and_stopped_over_its_ports(cache, tmp_path):
  with ThreadPoolExecutor(1) as pool, live_run("--score", "adventure", "--out", tmp_path / "out.wav") as run:
    stream = pool.submit(run.open("stream.wav").read)
    until(lambda: run.now()["state"] == "explore")
    assert "battle" in run.ask("score")[1]["states"]
    for body, cause in [
      ({}, "nothing to change"),
      ({"volume": 1}, "volume"),
      ({"state": "x"}, "no state"),
      (b"[" * 9999, "valid"),
    ]:
      code, answer = run.ask("steer", body)
      assert (code, cause in answer["error"]) == (400, True)
    assert "Open it as one" in run.ask("events")[1]["error"]
    code, answer = run.ask("steer", {"caption": WILD})
    assert code == 200 and answer["heard_in_s"] > 0
    until(lambda: (now := run.now())["caption"] == WILD and not now["coming"])
    with socket.socket(type=socket.SOCK_DGRAM) as game:
      game.settimeout(PATIENCE_S)
      game.sendto(build_msg("/gain", [-6.0]).dgram, ("127.0.0.1", run.osc_port))
      assert OscMessage(game.recv(999)).address == "/steered"
    last = [event for event in asyncio.run(last_events(run)) if event["type"] == "now"][-1]
    run.process.wait(PATIENCE_S)
    assert (last["phase"], last["gain_db"], last["caption"]) == ("ended", -6, WILD)
    assert b"Traceback" not in run.process.stderr.read()
  streamed, written = soundfile.read(io.BytesIO(stream.result()))[0], soundfile.read(tmp_path / "out.wav")[0]
  assert (
    len(streamed) > 3 * RATE and np.abs(streamed[-3 * RATE :] - written[-3 * RATE - 239 : -239]).max() < 1e-4
  )  # the limiter's lag


@pytest.mark.parametrize(("flag", "kind"), [("--http", socket.SOCK_STREAM), ("--osc", socket.SOCK_DGRAM)])
def test_a_port_that_is_taken_is_refused_before_anything_starts(cache, tmp_path, monkeypatch, capsys, flag, kind):
  monkeypatch.setattr(signal, "signal", lambda *_: None)
  with socket.socket(type=kind) as taken:
    taken.bind(("127.0.0.1", 0))
    options = flag, taken.getsockname()[1], "--out", tmp_path / "o.wav", "--archive", tmp_path / "a"
    assert run_command(["play", "x", "--model", "miniature", *map(str, options)]) == 2
  assert "in use" in capsys.readouterr().err and not list(tmp_path.iterdir())
