"""The queue and the model process, with a script in the model's place that does as each job's file says."""

import asyncio
import contextlib
import sys

import psutil
import pytest
from aiohttp import web

from ace_tiny.server import jobs as limits
from ace_tiny.server import model_process
from ace_tiny.server.jobs import JobQueue
from ace_tiny.server.model_process import ModelProcess

SCRIPT = """
import json, os, pathlib, signal, sys, time
for line in sys.stdin:
  folder = pathlib.Path(line.strip())
  wish = (folder / "inputs" / "wish").read_text()
  if wish == "hang":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
  print(json.dumps({"type": "Step", "stage": wish, "done": os.getpid()}), flush=True)
  if wish == "die":
    os.kill(os.getpid(), signal.SIGKILL)
  while wish == "hang" or (wish == "last" and not (folder / "cancel").exists()):
    time.sleep(0.01)
  (folder / "results").mkdir()
  (folder / "results" / "0.mp3").write_bytes(bytes(100))
  print(json.dumps({"type": "Outcome", "files": ["0.mp3"]}), flush=True)
"""


@pytest.fixture
def scenario(tmp_path):
  def run(story, keep_loaded=True):
    async def main():
      jobs = JobQueue(tmp_path, ModelProcess([sys.executable, "-S", "-c", SCRIPT]), keep_loaded)
      work = asyncio.create_task(jobs.work())
      try:
        await asyncio.wait_for(story(jobs), 60)
      finally:
        work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
          await work

    asyncio.run(main())

  return run


def add(jobs, wish, size_bytes=0):
  with jobs.place("synth", size_bytes) as job:
    (job.folder / "inputs" / "wish").write_text(wish)
  return job


async def until(condition):
  while not condition():
    await asyncio.sleep(0.01)


async def finished(jobs, wish="finish"):
  await (job := add(jobs, wish)).ended.wait()
  return job


@pytest.mark.parametrize(("wish", "keeps_its_process"), [("last", True), ("hang", False)])
def test_cancelling_frees_the_queue_and_kills_only_what_will_not_stop(scenario, monkeypatch, wish, keeps_its_process):
  if not keeps_its_process:
    monkeypatch.setattr(model_process, "CANCEL_GRACE_S", 0.05)
    monkeypatch.setattr(model_process, "TERM_GRACE_S", 0.2)

  async def story(jobs):
    first, second, third = add(jobs, wish), add(jobs, "die"), add(jobs, "finish")
    await until(lambda: first.step.stage == wish)
    assert jobs.describe(third) == {"status": "running", "stage": "queued", "done": 0, "total": 0, "ahead": 2}
    jobs.cancel(second)
    jobs.cancel(first)
    assert jobs.describe(first) == {"status": "cancelled"}
    await third.ended.wait()
    jobs.cancel(third)
    assert [job.status for job in (first, second, third)] == ["cancelled", "cancelled", "done"]
    assert (third.step.done == first.step.done) == psutil.pid_exists(first.step.done) == keeps_its_process
    assert list(third.folder.parent.iterdir()) == [third.folder]

  scenario(story)


@pytest.mark.parametrize(("wish", "cause"), [("die", "lack of memory"), ("hang", "stood still")])
def test_a_lost_process_fails_its_job_alone(scenario, monkeypatch, wish, cause):
  async def story(jobs):
    await finished(jobs)
    with monkeypatch.context() as hurry:
      hurry.setattr(model_process, "STALL_S", 0.2 if wish == "hang" else 60)
      hurry.setattr(model_process, "TERM_GRACE_S", 0.2)
      assert cause in jobs.describe(await finished(jobs, wish))["error"]
    assert (await finished(jobs)).status == "done"

  scenario(story)


def test_without_keep_loaded_the_process_lasts_while_jobs_wait(scenario):
  async def story(jobs):
    first, second = add(jobs, "finish"), await finished(jobs)
    assert first.step.done == second.step.done
    await until(lambda: not psutil.pid_exists(first.step.done))
    assert (await finished(jobs)).status == "done"

  scenario(story, keep_loaded=False)


def test_the_queue_is_bounded_in_jobs_and_in_bytes(scenario):
  async def story(jobs):
    with jobs.place("synth", 2 << 30) as uploading, pytest.raises(web.HTTPServiceUnavailable):
      add(jobs, "finish", 1)
    waiting = [uploading, *(add(jobs, "finish") for _ in range(63))]
    with pytest.raises(web.HTTPServiceUnavailable):
      add(jobs, "finish")
    for job in waiting:
      jobs.cancel(job)
    assert (await finished(jobs)).status == "done"

  scenario(story)


@pytest.mark.parametrize(
  ("limit", "value", "kept"), [("MOST_KEPT", 3, 3), ("MOST_KEPT_BYTES", 250, 2), ("MOST_KEPT_BYTES", 1, 1)]
)
def test_the_oldest_results_go_but_never_for_cancelled_jobs(scenario, monkeypatch, tmp_path, limit, value, kept):
  monkeypatch.setattr(limits, limit, value)

  async def story(jobs):
    done, first_cancelled = [await finished(jobs) for _ in range(5)], add(jobs, "finish")
    jobs.cancel(first_cancelled)
    for _ in range(64):
      jobs.cancel(add(jobs, "finish"))
    assert set(tmp_path.iterdir()) == {jobs.find(job.id).folder for job in done[-kept:]}
    for gone in (done[-kept - 1], first_cancelled):
      with pytest.raises(web.HTTPNotFound):
        jobs.find(gone.id)

  scenario(story)
