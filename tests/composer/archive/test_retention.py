import contextlib
import json
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import soundfile

from ace_tiny.audio.files import round_to_24_bits
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.main import run
from ace_tiny.errors import BadInput
from composer import events
from composer.archive import retention, schema
from composer.archive.reader import DamagedArchive, read_takes
from composer.archive.resume import last_requests, last_take, last_target, resume_point
from composer.archive.retention import Retention, prune
from composer.archive.schema import MusicOptions
from composer.archive.writer import ArchiveWriter, AudioRecorder, WriterThread
from composer.protocol.control import Steer
from composer.protocol.renderer import Position
from evidence.cli.report import read_runs
from tests.composer.rig import RATE, WILD, Simulation, command, run_config

VERSION_1, VERSION_2 = (Path(__file__).with_name(f"version_{version}") for version in (1, 2))
LAST_MINUTE = Retention(max_age_s=60)
ROOM_BYTES = 30 * 316_800  # for 30 s of 24-bit noise, and a tenth more


def dated(folder):
  """As if the segments had been stored 10 s apart, the last at time 0."""
  for age, path in enumerate(sorted(folder.glob("audio/*"), reverse=True)):
    os.utime(path, (0, -10 * age))
  return folder


def names(folder):
  return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def size(folder):
  return sum(path.stat().st_size for path in folder.rglob("*.*"))


@pytest.fixture(scope="module")
def played(tmp_path_factory):
  """Four minutes that are steered early on and then cut off."""
  folder, simulation = tmp_path_factory.mktemp("played"), Simulation(run_config())
  with contextlib.closing(ArchiveWriter(folder, "ace", ModelChoice(), resumed=False, paced=False)) as writer:
    log = simulation.scheduler.log
    log.listeners.append(writer)
    log.add(events.WorkerReady(geometry=simulation.backend.geometry, provenance={"backend": "scripted"}, after_s=0))
    with contextlib.closing(AudioRecorder(writer.paths, paced=False)) as recorder:
      for until_s in range(5, 245, 5):
        written = len(simulation.blocks)
        recorder.write(round_to_24_bits(np.concatenate(simulation.run(until_s).blocks[written:])))
        log.add(events.Heard(simulation.mixer.position()))
        if until_s == 10:
          simulation.steering.steer(Steer(caption=WILD), 0)
          simulation.steering.steer(Steer(gain_db=-3), 0)
  return folder


@pytest.fixture
def archive(played, tmp_path):
  return dated(shutil.copytree(played, tmp_path / "archive"))


def test_requests_outlast_a_restart_and_then_give_way_to_the_music_that_they_interrupted(tmp_path):
  first = Simulation(run_config())
  with contextlib.closing(ArchiveWriter(tmp_path, "ace", ModelChoice(), resumed=False, paced=False)) as writer:
    log = first.scheduler.log
    log.listeners.append(writer)
    log.add(events.WorkerReady(geometry=first.backend.geometry, provenance={"backend": "scripted"}, after_s=0))
    first.run(1).steering.steer(Steer(caption="the station's own"), 0)
    for caption, hold_s in (("played", 5), ("playing", 600), ("cleared", 5), (None, None), ("waiting", 7), ("last", 9)):
      first.steering.steer(Steer(caption=caption, queue=bool(caption), hold_s=hold_s), 0)
      if caption == "playing":
        first.run(70)
    with contextlib.closing(AudioRecorder(writer.paths, paced=False)) as recorder:
      for _ in range(8):
        log.add(events.Heard(first.mixer.position()))
        recorder.write(np.zeros((10 * RATE, 2), np.float32))
  prune(dated(tmp_path), 1, Retention(max_age_s=1), 0)

  take = last_take(tmp_path)
  prompt, requests = resume_point(take)[1], last_requests(tmp_path, MusicOptions())
  assert [(each.name, each.hold_s) for each in requests] == [("playing", 600), ("waiting", 7), ("last", 9)]
  assert last_target(take, prompt).prompt.caption == "the station's own"
  second = Simulation(replace(run_config(), requests=requests))
  second.steering.resume()
  assert (second.scheduler.targets.wanted.prompt.caption, second.steering.playlist.names) == ("playing", ("waiting", "last"))


def test_what_is_kept_plays_resumes_and_reports_as_before(archive):
  before, log_bytes, latents = last_take(archive), (archive / "log.jsonl").stat().st_size, len(names(archive / "latents"))
  resumed, prompt = resume_point(before)
  newest = sorted(archive.glob("audio/*"))[-7:]
  (archive / "audio/favourite.flac").touch()
  for now_s in (-100, 0, 0):
    prune(archive, 1, LAST_MINUTE, now_s)

  after = last_take(archive)
  assert sorted(archive.glob("audio/*")) == [*newest, archive / "audio/favourite.flac"]
  assert (archive / "log.jsonl").stat().st_size < 0.7 * log_bytes and len(names(archive / "latents")) < latents
  assert np.array_equal(np.concatenate(list(after.sound())), np.concatenate([soundfile.read(path)[0] for path in newest]))
  assert np.array_equal(resume_point(after)[0].rows, resumed.rows) and len(resumed.rows) == 300
  assert (last_target(after, prompt).prompt.caption, after.status.gain_db, after.status.caption) == (WILD, -3, WILD)
  (report,) = read_runs(archive)
  assert report.chart.ticks[0] == (0, "2:50") and "before 2:50 has been deleted" in " ".join(report.notices)
  assert report.excerpts and all(excerpt.mp3 for excerpt in report.excerpts)

  shutil.copy(newest[0], newest[1])
  with pytest.raises(DamagedArchive, match=newest[1].name):
    list(after.sound())


def test_a_pruning_in_the_middle_of_a_report_is_no_damage(archive, monkeypatch):
  def read_and_prune(folder):
    takes = read_takes(folder)
    prune(archive, 1, LAST_MINUTE, 0)
    return takes

  monkeypatch.setattr("evidence.cli.report.read_takes", read_and_prune)
  assert read_runs(archive)[0].chart.ticks[0] == (0, "2:50")


def test_a_size_counts_every_file_and_an_age_spares_what_a_restart_needs(archive):
  resumed, _ = resume_point(last_take(archive))
  wanted = size(archive) / 2
  prune(archive, 1, Retention(max_bytes=wanted + ROOM_BYTES), 0)
  assert 0.8 * wanted < size(archive) < 1.02 * wanted
  prune(archive, 1, LAST_MINUTE, 1e9)
  assert len(names(archive / "audio")) == 2 and np.array_equal(resume_point(last_take(archive))[0].rows, resumed.rows)


def test_sound_that_was_deleted_by_hand_costs_no_more_of_it(archive):
  (archive / "latents/001-000001.safetensors").write_bytes(bytes(size(archive)))
  for path in sorted(archive.glob("audio/*"))[:-6]:
    path.unlink()
  prune(archive, 1, Retention(max_bytes=0.6 * size(archive) + ROOM_BYTES), 0)
  assert len(names(archive / "audio")) == 6 and "001-000001.safetensors" not in names(archive / "latents")


def test_files_with_names_much_like_its_own_are_left_alone(archive):
  audio = "20250101-120000.flac", "250101-120000.flac", "0001-000001.flac", "000-000001.flac", "001-000001.safetensors"
  others = [*(f"audio/{name}" for name in audio), "latents/100-000500.safetensors", "latents/001-000001.flac"]
  for name in others:
    (archive / name).touch()
  newest = [f"audio/001-0000{number}.flac" for number in (23, 24)]
  ArchiveWriter(archive, "ace", ModelChoice(), resumed=True, paced=False, retention=LAST_MINUTE, wall_clock=lambda: 1e12).close()
  assert {*others, *newest} <= set(names(archive)) and len(names(archive / "audio")) == len(audio) + 2


@pytest.mark.parametrize("latents_bytes", [0, 4_000_000], ids=["no latents", "latents as large as the sound"])
def test_a_run_stays_within_a_size_and_uses_most_of_it(tmp_path, played, monkeypatch, latents_bytes):
  monkeypatch.setattr(WriterThread, "submit", lambda self, job: job())  # as on a disk that keeps up
  monkeypatch.setattr("composer.archive.writer.sync_to_disk", lambda path: None)
  monkeypatch.setattr(retention, "STEP", 0.25)
  monkeypatch.setattr(retention, "RESUME_SAMPLES", 0)
  spliced, limit, sizes = last_take(played).of(events.Spliced)[0], 100e6, []
  writer = ArchiveWriter(tmp_path, "ace", ModelChoice(), resumed=False, paced=True, retention=Retention(max_bytes=limit))
  with contextlib.closing(writer):
    for number in range(1, 61):
      at_sample = 10 * RATE * number
      with writer.paths.segment(number).open("wb") as file:
        file.truncate(10 * RATE * 2 * 3)  # as large as noise
      schema.append(writer.paths.log, schema.Segment(number=number, until_sample=at_sample, pcm_sha256=""))
      sizes.append(size(tmp_path))
      writer(events.Heard(Position(played=at_sample, head=at_sample, committed=at_sample)), None)
      section = SimpleNamespace(serial=number, state=np.zeros((latents_bytes // 4, 1), np.float32))
      writer(msgspec.structs.replace(spliced, serial=number, at_sample=at_sample), section)
  assert max(sizes) <= limit and min(sizes[40:]) > 0.6 * limit


def test_a_take_of_the_first_version_is_cut_in_its_middle(archive):
  lines = [json.loads(line) for line in (archive / "log.jsonl").read_text().splitlines()]
  lines = [{name: line[name] for name in line if name not in ("take", "number", "own_sha256")} for line in lines]
  (archive / "log.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in [lines[0] | {"version": 1}, *lines[1:]]))
  rows = resume_point(last_take(archive))[0].rows
  for now_s in (-100, 0):
    prune(archive, 1, LAST_MINUTE, now_s)
  take = last_take(archive)
  assert (take.start_sample, sum(map(len, take.sound()))) == (170 * RATE, 70 * RATE)
  assert np.array_equal(resume_point(take)[0].rows, rows)


def test_no_line_is_lost_while_the_log_is_replaced(archive):
  def append():
    for number in range(300):
      schema.append(archive / "log.jsonl", events.Late(number))

  (writer := threading.Thread(target=append)).start()
  for now_s in range(-170, 0, 10):
    prune(archive, 1, LAST_MINUTE, now_s)
  writer.join()
  assert [late.serial for late in last_take(archive).of(events.Late)] == list(range(300))


def test_the_first_version_opens_with_its_oldest_sound_deleted_by_hand(tmp_path, capsys):
  folder = shutil.copytree(VERSION_1, tmp_path / "old")
  (folder / "audio/001-000001.flac").unlink()
  assert run(["replay", "--stored", str(folder), "--json"]) == 0
  assert json.loads(capsys.readouterr().out)["takes"] == 1 and len(read_runs(folder)) == 2
  before = names(folder), (folder / "log.jsonl").read_bytes()
  prune(folder, 2, LAST_MINUTE, 0)
  assert (names(folder), (folder / "log.jsonl").read_bytes()) == before  # The sound may be put back.
  prune(dated(folder), 2, LAST_MINUTE, 61)
  assert names(folder) == ["audio/002-000001.flac", "latents/002-000001.safetensors", "log.jsonl"]
  (take,) = read_takes(folder)
  assert (take.paths.take, sum(map(len, take.sound())), len(resume_point(take)[0].rows)) == (2, take.samples, 300)


def test_the_second_version_opens():
  (take,) = read_takes(VERSION_2)
  assert (take.paths.take, take.start_sample, take.whole) == (2, 10 * RATE, True)
  assert (sum(map(len, take.sound())), len(resume_point(take)[0].rows)) == (take.samples - 10 * RATE, 300)


def test_play_deletes_only_when_it_is_asked_to(archive, cache):
  stored = names(archive)
  ArchiveWriter(archive, "ace", ModelChoice(), resumed=True, paced=False).close()
  assert names(archive) == stored
  with command("play", "--archive", archive, "--seconds", 11, "--out", "-", "--keep", "7 days") as process:
    stderr = process.communicate()[1]
  assert process.returncode == 0, stderr
  assert names(archive / "audio") == ["003-000001.flac", "003-000002.flac"]
  assert [(take.paths.take, take.whole) for take in read_takes(archive)] == [(3, True)]


def test_limits_as_people_type_them():
  assert Retention.parse(["7d", "2 Weeks", "1.5 GB"]) == Retention.parse(["168h", "1,5g", "1TB"]) == Retention(604_800, 1.5e9)
  assert Retention.parse(["1GiB"]).max_bytes == Retention.parse(["1024 mib"]).max_bytes == 2**30
  for text, cause in [("500M", "minutes, months or megabytes"), ("7", "neither"), ("-1d", "neither"), ("1MB", "too little")]:
    with pytest.raises(BadInput, match=cause):
      Retention.parse([text])
