"""The real three processes, with the tone back end. Nothing here asserts a speed."""

import hashlib
import os
import signal
import threading

import psutil
import pytest
import soundfile
import zmq

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.child_process import ChildProcess
from composer import Client, events
from composer.daemon.supervisor import RemoteWorker
from composer.music import acceptance
from composer.protocol.control import Command
from composer.protocol.sockets import Server, control_address
from composer.status import StatusTracker
from composer.worker.service import Deadlines, WorkerSpec
from tests.composer.rig import (
  PATIENCE_S,
  RATE,
  WILD,
  EventRecorder,
  click,
  faulty,
  first_heard_s,
  heard,
  levels_db,
  run_config,
  running,
  session,
  until,
)

QUICK = Deadlines(silence_s=6, loading_s=3, min_step_s=2, first_back_off_s=0.01)


def children():
  return {child.pid for child in psutil.Process().children() if "composer" in " ".join(child.cmdline())}


def test_crashes_hangs_and_freezes_change_nothing_that_is_heard(tmp_path):
  clean = session(run_config(100), out=tmp_path / "clean.flac").run()
  log = EventRecorder()
  worker = faulty({0: ["hang"], 2: ["hang"], 3: ["crash"], 4: ["freeze"]}, tmp_path / "marks")
  status = session(run_config(100), worker, deadlines=QUICK, listeners=(log,)).run()
  assert len(list((tmp_path / "marks").iterdir())) == 4 <= status.worker_restarts
  assert [event.graphs for event in log.of(events.WorkerStarted)][:3] == [True, True, False]
  assert (status.passed, status.seconds, status.sections) == (True, 100, clean.sections)
  pcm, _ = soundfile.read(tmp_path / "clean.flac", dtype="float32")
  assert status.pcm_sha256 == clean.pcm_sha256 == hashlib.sha256(pcm.tobytes()).hexdigest()
  assert not children()
  assert StatusTracker.of(log).status() == status


def test_a_worker_that_never_starts_is_given_up_on_and_the_old_file_stays(tmp_path):
  (tmp_path / "out.wav").write_text("old")
  with pytest.raises(Failure, match="5 times in a row"):
    session(run_config(10), faulty({0: ["crash"] * 9}, tmp_path / "marks"), out=tmp_path / "out.wav").run()
  assert sorted(path.name for path in tmp_path.iterdir()) == ["marks", "out.wav"]
  assert (tmp_path / "out.wav").read_text() == "old" and not children()


def test_a_run_that_fails_midway_keeps_what_it_played(tmp_path):
  worker = faulty({serial: ["silence"] for serial in range(3, 20)}, tmp_path / "marks")
  status = session(run_config(900), worker, out=tmp_path / "out.flac", assumed_rtf=0.1).run()
  assert not status.passed and "unfit" in status.error
  assert soundfile.info(tmp_path / "out.flac").frames == round(status.seconds * RATE) > 20 * RATE


@pytest.mark.posix
def test_paced_music_goes_on_through_a_frozen_worker_and_bad_messages_and_obeys_a_client(tmp_path):
  client = Client()
  with running(session(run_config(), out=tmp_path / "out.flac", realtime=True, deadlines=QUICK)) as last:
    frozen = heard(0.5).worker_pid
    os.kill(frozen, signal.SIGSTOP)
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
      peer.linger = 0
      peer.connect(control_address())
      peer.send_multipart([b"ace-tiny/1", b"\xc1"])
      assert peer.poll(1000 * PATIENCE_S) and b"refused" in peer.recv_multipart()[1]
      peer.send_multipart([b"ace-tiny/1", bytes(2 << 20)])
    with pytest.raises(BadInput, match="no role"):
      client.steer(role="solo")
    with pytest.raises(BadInput, match="gain_db"):
      client.steer(gain_db=float("nan"))
    assert client.steer(caption=WILD).heard_in_s > 0
    status = until(lambda: (status := client.status()).caption == WILD and status)
    assert status.worker_restarts >= 1 and status.worker_pid != frozen and not psutil.pid_exists(frozen)
    paused_s = heard(status.seconds + 1.5).seconds
    client.pause()
    assert heard(paused_s + 1).phase == "paused"
    client.resume()
    assert not client.stop(outro=False).outro
    final = last.result(PATIENCE_S)
  pcm, _ = soundfile.read(tmp_path / "out.flac", dtype="float32")
  assert len(pcm) == round(final.seconds * RATE) and click(pcm) < 0.02
  assert status.seconds - 5 < first_heard_s(pcm, WILD) < status.seconds + 1.1
  assert levels_db(pcm[: round(paused_s * RATE)]).min() > -25 and levels_db(pcm[round(paused_s * RATE) : -RATE]).min() < -100


def test_a_remote_worker_may_drop_and_come_back_and_serves_one_daemon(runtime, tmp_path):
  spec = WorkerSpec(f"ipc://{runtime}/remote", faulty({3: ["crash"]}, tmp_path), Deadlines())
  workers = [ChildProcess("composer.worker", spec)]
  try:
    with running(session(run_config(100), RemoteWorker(spec.address))) as last:
      until(lambda: Client().status().sections)
      until(lambda: workers[0].exit_code)
      workers.append(ChildProcess("composer.worker", spec))
      status = last.result(PATIENCE_S)
    assert (
      status.worker_restarts >= 1 and status.pcm_sha256 == session(run_config(100), RemoteWorker(spec.address)).run().pcm_sha256
    )
    with running(session(run_config(), RemoteWorker(spec.address), realtime=True)):
      heard(0.1)
      with pytest.raises(Failure, match="serving another"):
        session(run_config(1), RemoteWorker(spec.address)).run()
  finally:
    for worker in workers:
      worker.end(0)


def test_an_absent_remote_worker_is_named(runtime):
  with pytest.raises(Failure, match="No worker answers at ipc"):
    session(run_config(1), RemoteWorker(f"ipc://{runtime}/absent"), deadlines=Deadlines(silence_s=0.5)).run()


def test_a_client_with_no_daemon_says_so():
  with pytest.raises(Failure, match="Start `ace-tiny play`"):
    Client().status()


def test_a_daemon_that_is_there_and_silent_is_not_called_absent():
  with Server(control_address(), Command), pytest.raises(Failure, match="is there, but has not replied"):
    Client(timeout_s=0.1).status()


def test_status_is_answered_while_the_daemon_is_busy_with_a_section(monkeypatch):
  def slowly(*arguments):
    busy.set()
    answered.wait(PATIENCE_S)
    return analysed(*arguments)

  analysed, busy, answered = acceptance.analysed, threading.Event(), threading.Event()
  monkeypatch.setattr(acceptance, "analysed", slowly)
  with running(session(run_config(1))):
    try:
      assert busy.wait(PATIENCE_S) and Client(timeout_s=PATIENCE_S / 2).status().seed == 7
    finally:
      answered.set()
