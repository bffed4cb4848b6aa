"""Who has the memory when, with a script for the task's process."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.server.jobs import ModelProcess
from ace_tiny.server.messages import ServerSettings
from ace_tiny.server.training import tasks
from ace_tiny.server.training.messages import Guess, TaskProgress, TaskSpec
from ace_tiny.server.training.tasks import Task, TaskQueue
from tests.material import ROOT


def task_on(folder, kind="train", **hooks):
  return Task(TaskSpec(kind, ModelChoice(), "", str(folder)), **hooks)


async def until(condition):
  async with asyncio.timeout(120):
    while not condition():
      await asyncio.sleep(0.005)


def test_a_run_makes_way_for_the_studio_a_live_piece_and_tagging_and_saves_at_the_end(tmp_path, monkeypatch):
  def note(event):
    with (tmp_path / "events").open("a") as file:
      print("studio", event, file=file)

  monkeypatch.setenv("PYTHONPATH", str(ROOT))
  monkeypatch.setattr(tasks, "STUDIO_IDLE_S", 3600)
  monkeypatch.setattr(tasks, "LOOK_EVERY_S", 0.005)
  monkeypatch.setattr(ModelProcess, "run", AsyncMock(side_effect=lambda *_: note("works")))
  monkeypatch.setattr(ModelProcess, "end", AsyncMock(side_effect=lambda: note("unloads")))
  run, dying, tagging = (
    task_on(tmp_path / "run"),
    task_on(tmp_path / "dying"),
    task_on(tmp_path / "set", "tag", on_guess=AsyncMock()),
  )

  async def scenario():
    queue = TaskQueue(ServerSettings(ModelChoice(), ""), "tests.ace_tiny.server.training.scripted_worker")

    def state(task):
      return queue.describe(task)["state"], queue.describe(task)["behind"]

    async with queue.working():
      for task in (dying, run, dropped := task_on(tmp_path / "dropped")):
        queue.submit(task)
      await until(lambda: run.step)
      assert state(dropped) == ("queued", "train")
      queue.stop(dropped)

      stages = []
      await queue.studio.run(tmp_path, stages.append)
      assert state(run) == ("paused", "studio") and [each.stage for each in stages] == ["pausing training"]
      queue.is_live = lambda: True
      queue.hurry()
      await asyncio.sleep(0.05)
      assert state(run) == ("paused", "live")
      queue.is_live = lambda: False
      await until(lambda: run.progress and run.step)

      queue.submit(tagging)
      await until(lambda: tagging.outcome and run.progress and run.step)
    assert [state(each)[0] for each in (dying, dropped, tagging, run)] == ["failed", "stopped", "finished", "stopped"]

  asyncio.run(scenario())
  starts = ["studio unloads", "run starts"]
  assert (tmp_path / "events").read_text().splitlines() == [
    *("studio unloads", "dying starts"),
    *(*starts, "run pause", "studio works"),
    *(*starts, "run pause", "studio unloads", "set starts"),
    *(*starts, "run stop"),
  ]
  tagging.on_guess.assert_awaited_once_with(Guess("a.wav", {"bpm": 90}))
  assert "ended with code 1" in dying.outcome.error and list(dying.lines) == ["out of luck"]


def test_the_time_left_counts_checkpoints_and_not_the_first_step(tmp_path):
  task = task_on(tmp_path)
  task.begin()
  for now_s, stage, done in [(0, "training", 50), (100, "training", 51), (101, "training", 51)]:
    task.advance(TaskProgress(stage, done, 100), now_s)
  assert task.left_s is None
  for now_s, stage, done in [(102, "training", 52), (104, "previewing", 0), (110, "training", 53)]:
    task.advance(TaskProgress(stage, done, 100), now_s)
  assert task.left_s == pytest.approx(47 * 10 / 2)
