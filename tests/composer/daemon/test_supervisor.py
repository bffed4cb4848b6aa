"""A USB card that drops, stays away and hangs, under the real three processes."""

import contextlib
import time
from unittest import mock

import psutil
import pytest

from ace_tiny.errors import Failure
from ace_tiny.system import child_process, usb_cards
from composer import events
from composer.backends.base import BackendSpec
from composer.daemon import supervisor
from composer.protocol.worker import Ready
from composer.worker.service import Deadlines, StageTimer
from evidence.soak.faulty_backend import with_faults
from tests.composer.rig import TONE_BACKEND, faulty, run_config, session

CARD = "USB+AMD:LLVM:gfx1200"


def test_the_card_is_awaited_with_growing_pauses_and_only_hangs_cost_the_graphs(tmp_path, monkeypatch):
  monkeypatch.delenv("DEV", raising=False)
  starts, losses = [], []

  def note(event, section):
    if isinstance(event, events.WorkerStarted):
      starts.append((time.monotonic(), event.graphs, psutil.Process(event.pid).environ().get("DEV")))
    elif isinstance(event, events.WorkerLost):
      losses.append((time.monotonic(), event.reason))

  faults = {0: ["timeout"], 2: ["unplug", "absent", "timeout"]}
  worker = with_faults(BackendSpec(TONE_BACKEND.module, options={"device": CARD}), faults, tmp_path)
  status = session(run_config(40), worker, deadlines=Deadlines(first_back_off_s=0.1), listeners=(note,)).run()

  assert (status.passed, status.seconds, status.fallback_loops) == (True, 40, 0)
  assert [reason for _, reason in losses] == ["hung", "lost its device", "refused a request (No card is connected.)", "hung"]
  assert [graphs for _, graphs, _ in starts] == [True, True, True, True, False]
  assert [device for _, _, device in starts] == [None, None, CARD, CARD, CARD]
  for (lost_s, _), (started_s, *_), pause_s in zip(losses, starts[1:], (0.1, 0.1, 0.2, 0.4), strict=True):
    assert started_s - lost_s > 0.9 * pause_s


def devices_until_ready(worker, runtime, has_listener=False):
  """The DEV of each worker that is started."""
  log, hello = events.EventLog(time.monotonic, []), run_config().hello(paced=True)
  workers = supervisor.WorkerSupervisor(worker, f"ipc://{runtime}/w", hello, log, Deadlines(first_back_off_s=0))
  with contextlib.closing(workers), mock.patch.object(child_process, "ChildProcess", wraps=child_process.ChildProcess) as start:
    while not any(isinstance(message, Ready) for message in workers.poll(has_listener=has_listener)):
      time.sleep(0.01)
  return [call.kwargs["env"].get("DEV") for call in start.call_args_list]


def test_a_card_that_is_absent_at_the_start_is_awaited_only_while_there_is_music(runtime, tmp_path):
  worker = faulty({0: ["absent"] * 2}, tmp_path)
  with pytest.raises(Failure, match="No card is connected"):
    devices_until_ready(worker, runtime)
  assert devices_until_ready(worker, runtime, has_listener=True) == [None, None]


@pytest.mark.parametrize(("faults", "seen_open"), [(["unplug", "absent"], False), (["crash"], True)])
def test_a_card_that_fails_in_the_first_warm_up_is_not_left_for_the_cpu(runtime, tmp_path, monkeypatch, faults, seen_open):
  monkeypatch.delenv("DEV", raising=False)
  monkeypatch.setattr(supervisor, "PING_EVERY_S", 0.05)
  monkeypatch.setattr(usb_cards, "has_card_open", lambda pid: seen_open)
  assert devices_until_ready(faulty({0: faults}, tmp_path), runtime) == [None] + ["USB+AMD"] * len(faults)


def test_a_cold_start_of_many_minutes_is_no_hang():
  """On a small computer with the card on USB: loading, the first two shapes' compilation, and the decoder's."""
  now_s = 0.0
  timer = StageTimer(Deadlines(), lambda: now_s)
  for lap_s in (39, 285, 124, 205):
    timer.begin("loading")
    now_s += lap_s
    assert timer.overdue() is None
  now_s += 900
  assert timer.overdue()
