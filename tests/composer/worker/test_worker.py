import time
from pathlib import Path

import filelock
import msgspec
import numpy as np
import pytest

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.system.child_process import ChildProcess
from composer.backends.ace import AceBackend
from composer.backends.base import GEOMETRY, BackendSpec
from composer.protocol.sockets import Peer
from composer.protocol.wire import decode
from composer.protocol.worker import Cancel, Compose, FromWorker, Heartbeat, Hello, Ping, Ready, ToWorker
from composer.worker.service import Deadlines, StageTimer, WorkerSpec, _validate
from tests.composer.rig import TONE_BACKEND, until


def test_the_deadline_follows_the_speed_of_the_machine():
  now = [0.0]
  timer = StageTimer(Deadlines(), lambda: now[0])

  def overdue_after(stage, seconds):
    timer.begin(stage)
    now[0] += seconds
    return timer.overdue() is not None

  assert [overdue_after("loading", 600), overdue_after("composing", 12), overdue_after("composing", 10)] == [False] * 3
  timing = timer.stop(whole=True)
  assert (timing.compose_s, timing.prepare_s, timing.step_s) == (22, 0, 12)
  now[0] += 1e6
  assert timer.overdue() is None
  assert [overdue_after("composing", 95), overdue_after("composing", 97), overdue_after("loading", 901)] == [False, True, True]


ROWS = np.zeros((400, 64), np.float32)
REVISION = Compose(serial=1, prompt=Prompt("x"), seed=0, window_frames=384, prefix=ROWS[:50], draft=ROWS[:334], preview_frames=44)


@pytest.mark.parametrize(
  ("change", "words"),
  [
    ({"draft": ROWS[:335]}, "draft has the shape"),
    ({"draft": ROWS[:9] + np.inf}, "draft has the shape"),
    ({"draft": None}, "not one of"),
    ({"window_frames": 700}, "not one of"),
    ({"prefix": None}, "needs a prefix"),
    ({"final": True}, "needs a prefix"),
    ({"guard_frames": 200}, "guard"),
    ({"prefix": ROWS[:300], "guard_frames": 75}, "preview"),
    ({"adapter_scale": np.nan}, "finite"),
  ],
)
def test_a_bad_revision_is_refused(change, words):
  _validate(REVISION, AceBackend.geometry)
  with pytest.raises(BadInput, match=words):
    _validate(msgspec.structs.replace(REVISION, **change), AceBackend.geometry)


def test_a_back_end_is_given_only_what_its_geometry_offers():
  plain = Compose(serial=1, prompt=Prompt("x"), seed=0, window_frames=700)
  for change in ({"blend": Prompt("y")}, {"window_frames": 2200}, msgspec.structs.asdict(REVISION)):
    _validate(request := msgspec.structs.replace(plain, **change), AceBackend.geometry)
    with pytest.raises(BadInput):
      _validate(request, GEOMETRY)


def test_the_messages_of_the_first_release_are_understood_and_offer_nothing_new():
  def decoded(expected, **fields):
    return decode([b"ace-tiny/1", msgspec.msgpack.encode(fields)], expected)

  sizes = {"frame_samples": 1920, "state_width": 64, "window_frames": [500, 750, 1000], "opening_frames": 750}
  geometry = sizes | {"prefix_frames": 300, "loose_prefix_frames": 75, "lag_frames": 24}
  ready = decoded(FromWorker, type="ready", geometry=geometry, provenance={}, timbre=None, prepare_s=0)
  assert not (ready.cancels or ready.adapters or ready.geometry.revision or ready.geometry.blends)
  assert not (ready.geometry.long_window_frames or ready.geometry.guard_frames)
  request = decoded(ToWorker, type="compose", serial=1, prompt={"caption": "x"}, seed=0, window_frames=950, opening=True)
  _validate(request, AceBackend.geometry)
  assert (request.span(AceBackend.geometry), request.preview_frames) == ((0, 950 - 24), 0)


def test_a_worker_refuses_bad_requests_answers_only_the_last_of_a_burst_and_yields_to_a_lock(runtime):
  lock = Path(runtime, "gpu.lock")
  backend = BackendSpec(TONE_BACKEND.module, options={"rtf": 0.003}, yield_to=str(lock))
  spec = WorkerSpec(f"ipc://{runtime}/w", backend, Deadlines())
  worker = ChildProcess("composer.worker", spec)

  def answer(*messages):
    for message in messages:
      link.send(message)
    [reply] = until(lambda: list(link.receive()))
    return reply

  def compose(serial, window_frames=950, **rest):
    return Compose(serial=serial, prompt=Prompt("x"), seed=0, window_frames=window_frames, **rest)

  try:
    with Peer(spec.address, FromWorker) as link:
      assert answer(compose(1)) == Heartbeat(1, lost=True)
      assert isinstance(answer(Hello(prompt=Prompt("x"))), Ready)
      assert "not one of" in answer(compose(2, 10**9)).message
      for prefix in (np.zeros((300, 4)), np.zeros((3, 3)), np.full((300, 3), np.nan)):
        assert "prefix" in answer(compose(3, prefix=prefix.astype(np.float32))).message
      with filelock.FileLock(lock):
        assert not answer(*map(compose, range(4, 9)), Cancel(7), Ping(8)).lost
        time.sleep(0.4)  # long enough to compose it three times
        assert answer(Ping(8)) == Heartbeat(8, lost=False)
      assert answer().serial == 8
      with filelock.FileLock(lock):
        assert answer(compose(9), Cancel(9), Ping(9)).lost
      time.sleep(0.4)
      assert [answer(Ping(None)).lost, answer(Ping(8)).lost] == [False, True]
  finally:
    worker.end(5)
  assert worker.exit_code == 0
