import numpy as np

from ace_tiny.prompt import Prompt
from ace_tiny.system.child_process import ChildProcess
from composer.backends.base import BackendSpec
from composer.protocol.sockets import Peer
from composer.protocol.worker import Compose, FromWorker, Heartbeat, Hello, Ping, Ready
from composer.worker.service import Deadlines, StageTimer, WorkerSpec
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


def test_a_worker_refuses_bad_requests_and_answers_only_the_last_of_a_burst(runtime):
  spec = WorkerSpec(f"ipc://{runtime}/w", BackendSpec(TONE_BACKEND.module, options={"rtf": 0.03}), Deadlines())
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
      assert answer(*map(compose, range(4, 9))).serial == 8
      assert [answer(Ping(None)).lost, answer(Ping(8)).lost] == [False, True]
  finally:
    worker.end(5)
  assert worker.exit_code == 0
