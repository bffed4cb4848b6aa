"""The queue and the model process, with a script in the model's place that does as each job's file says."""

import asyncio
import contextlib
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.server import jobs as limits
from ace_tiny.server.jobs import JobQueue, ModelProcess
from ace_tiny.server.messages import ServerSettings

SETTINGS = ServerSettings(ModelChoice(), "adapters")


@pytest.fixture
def scenario(tmp_path, monkeypatch):
  monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))

  def run(steps, keep_loaded=True):
    async def main():
      jobs = JobQueue(tmp_path, ModelProcess(SETTINGS, "scripted_model"), keep_loaded)
      work = asyncio.create_task(jobs.work())
      try:
        await asyncio.wait_for(steps(jobs), 60)
      finally:
        work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
          await work

    asyncio.run(main())

  return run


def add(jobs, action, size_bytes=0):
  with jobs.reserve("synth", size_bytes) as job:
    (job.folder / "inputs" / "action").write_text(action)
  return job


async def until(condition):
  while not condition():
    await asyncio.sleep(0.01)


async def finished(jobs, action="finish"):
  job = add(jobs, action)
  await until(lambda: job.status != "running")
  return job


@pytest.mark.parametrize(("action", "keeps_its_process"), [("last", True), ("hang", False)])
def test_cancelling_frees_the_queue_and_kills_only_what_will_not_stop(scenario, monkeypatch, action, keeps_its_process):
  monkeypatch.setattr(limits, "CANCEL_GRACE_S", 60 if keeps_its_process else 0.05)
  if not keeps_its_process:
    monkeypatch.setattr(limits, "GRACE_S", 0.2)

  async def steps(jobs):
    first, second, third = add(jobs, action), add(jobs, "die"), add(jobs, "finish")
    await until(lambda: first.progress.stage == action)
    assert jobs.describe(third) == {"status": "running", "stage": "queued", "done": 0, "total": 0, "ahead": 2}
    jobs.cancel(second)
    jobs.cancel(first)
    assert jobs.describe(first) == {"status": "cancelled"}
    await until(lambda: third.status != "running")
    jobs.cancel(third)
    assert [job.status for job in (first, second, third)] == ["cancelled", "cancelled", "done"]
    assert (third.progress.done == first.progress.done) == psutil.pid_exists(first.progress.done) == keeps_its_process
    assert list(third.folder.parent.iterdir()) == [third.folder]

  scenario(steps)


@pytest.mark.parametrize(("action", "cause"), [("die", "lack of memory"), ("hang", "stood still")])
def test_a_lost_process_fails_its_job_alone(scenario, monkeypatch, action, cause):
  async def steps(jobs):
    await finished(jobs)
    with monkeypatch.context() as hurry:
      hurry.setattr(limits, "STALL_S", 0.2 if action == "hang" else 60)
      hurry.setattr(limits, "GRACE_S", 0.2)
      assert cause in jobs.describe(await finished(jobs, action))["error"]
    assert (await finished(jobs)).status == "done"

  scenario(steps)


def test_an_error_of_the_model_process_is_worded_for_the_client(scenario):
  async def steps(jobs):
    assert jobs.describe(await finished(jobs, "refuse")) == {"status": "failed", "error": "Use `synth_model` base."}

  scenario(steps)


def test_without_keep_loaded_the_process_lasts_while_jobs_wait(scenario):
  async def steps(jobs):
    first, second = add(jobs, "finish"), await finished(jobs)
    assert first.progress.done == second.progress.done
    await until(lambda: not psutil.pid_exists(first.progress.done))
    assert (await finished(jobs)).status == "done"

  scenario(steps, keep_loaded=False)


def test_the_queue_is_bounded_in_jobs_and_in_bytes(scenario):
  async def steps(jobs):
    with jobs.reserve("synth", 2 << 30) as uploading, pytest.raises(web.HTTPServiceUnavailable):
      add(jobs, "finish", 1)
    waiting = [uploading, *(add(jobs, "finish") for _ in range(63))]
    with pytest.raises(web.HTTPServiceUnavailable):
      add(jobs, "finish")
    for job in waiting:
      jobs.cancel(job)
    assert (await finished(jobs)).status == "done"

  scenario(steps)


@pytest.mark.parametrize(("limit", "value", "kept"), [("MAX_KEPT", 3, 3), ("MAX_KEPT_BYTES", 250, 2), ("MAX_KEPT_BYTES", 1, 1)])
def test_the_oldest_results_go_but_never_for_cancelled_jobs(scenario, monkeypatch, tmp_path, limit, value, kept):
  monkeypatch.setattr(limits, limit, value)

  async def steps(jobs):
    done, first_cancelled = [await finished(jobs) for _ in range(5)], add(jobs, "finish")
    jobs.cancel(first_cancelled)
    for _ in range(64):
      jobs.cancel(add(jobs, "finish"))
    assert set(tmp_path.iterdir()) == {jobs.find(job.id).folder for job in done[-kept:]}
    for gone in (done[-kept - 1], first_cancelled):
      with pytest.raises(web.HTTPNotFound):
        jobs.find(gone.id)

  scenario(steps)
