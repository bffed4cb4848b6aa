import contextlib
import errno
import hashlib
import json
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
import soundfile
from safetensors.numpy import load_file

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.main import run
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer import Client, events
from composer.archive import writer
from composer.archive.reader import DamagedArchive, read_takes, sounding_takes
from composer.archive.resume import last_requests, last_take, resume_point
from composer.archive.schema import MusicOptions, Segment, append
from composer.archive.writer import ArchiveWriter
from composer.cli.resume import resumption
from composer.protocol.control import Steer
from tests.composer.rig import CALM, RATE, click, command, first_heard_s, heard, is_gone, until

SAMPLE = Path(__file__).with_name("version_1")
SAMPLE_SHA256 = "fd0ba2bf1b75db414ea8366354b9280d3b31e67a18ee99e3fd42f7382e8b2f3b"

pytestmark = pytest.mark.usefixtures("cache")


def play(*arguments, **options):
  with command("play", *arguments, "--json", **options) as process:
    stdout, stderr = process.communicate()
  return process.returncode, stdout and json.loads(stdout), stderr.decode()


def read(path):
  return soundfile.read(path, dtype="float32")[0]


@pytest.fixture
def replay(capsys):
  def call(folder, *arguments):
    code = run(["replay", "--stored", str(folder), "--json", *map(str, arguments)])
    stdout, stderr = capsys.readouterr()
    return code, stdout and json.loads(stdout), stderr

  return call


@pytest.fixture(scope="module")
def played(tmp_path_factory):
  folder = tmp_path_factory.mktemp("played")
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv("ACE_TINY_CACHE", str(folder))
    code, status, _ = play(
      CALM, "--bpm", 90, "--seconds", 75, "--seed", 3, "--out", folder / "out.wav", "--archive", folder / "a"
    )
  assert code == 0
  return folder / "a", status, read(folder / "out.wav")


@pytest.fixture
def archive(played, tmp_path):
  return shutil.copytree(played[0], tmp_path / "archive")


def open_take(folder, **options):
  return contextlib.closing(ArchiveWriter(folder, "ace", ModelChoice(), **{"resumed": False, "paced": True} | options))


def cut_off(archive, segments):
  """As a power cut leaves it just after this many segments."""
  lines = (archive / "log.jsonl").read_bytes().splitlines(keepends=True)
  stop = [number for number, line in enumerate(lines) if b'"segment"' in line][segments - 1] + 1
  (archive / "log.jsonl").write_bytes(b"".join(lines[:stop]) + lines[stop][:20])


def test_replay_gives_the_sound_and_the_status_of_the_run(played, replay, tmp_path):
  folder, status, pcm = played
  code, report, _ = replay(folder, "--out", tmp_path / "all.flac")
  assert (code, report) == (0, status | {"takes": 1, "whole": True})
  assert np.array_equal(read(tmp_path / "all.flac"), pcm)
  assert report["pcm_sha256"] == hashlib.sha256(pcm.tobytes()).hexdigest()


@pytest.mark.parametrize(
  ("event", "failed"),
  [
    (events.Ended("The worker failed 5 times in a row."), ["error"]),
    (events.Judged(False, [{"name": "clicks", "status": "failed"}, {"name": "peak", "status": "passed"}]), ["clicks"]),
  ],
)
def test_the_whole_archive_of_a_run_that_failed_is_verified_and_does_not_pass(archive, replay, event, failed):
  append(archive / "log.jsonl", event)
  code, report, _ = replay(archive)
  assert (code, report["passed"], report["failed"]) == (0, False, failed)
  assert report["error"] == getattr(event, "error", None)


def test_the_files_need_no_reader_of_ours(played):
  folder, _, pcm = played
  log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
  assert (log[0]["kind"], log[0]["version"]) == ("opened", 2)
  assert [line["seed"] for line in log if line["kind"] == "requested"] == [3, 4, 5]
  assert [line["provenance"] for line in log if line["kind"] == "workerready"] == [{"backend": "scripted", "untrained": "yes"}]
  assert np.array_equal(np.concatenate([read(path) for path in sorted(folder.glob("audio/*"))]), pcm)
  assert load_file(folder / "latents/001-000001.safetensors")["latents"].shape == (750, 3)


def test_the_first_version_opens(replay):
  code, report, _ = replay(SAMPLE)
  assert (code, report["takes"], report["whole"], report["pcm_sha256"]) == (0, 2, True, SAMPLE_SHA256)
  resumed, prompt = resume_point(sounding_takes(SAMPLE)[-1])
  assert (resumed.rows.shape, prompt.caption, prompt.bpm) == ((300, 3), "calm", 90)


def test_a_log_cut_at_any_byte_opens_up_to_its_last_segment(archive):
  whole = (archive / "log.jsonl").read_bytes()
  for length in range(0, len(whole), 97):
    (archive / "log.jsonl").write_bytes(whole[:length] + bytes(length % 2 * 512))  # A power cut can leave zeros.
    segments = whole[:length].count(b'"until_sample"')
    assert sum(len(take.segments) for take in read_takes(archive)) in (segments, segments - 1)


@pytest.mark.parametrize("harm", ["sample", "truncate", "delete", "digest"])
def test_damage_is_found_and_nothing_is_written(archive, played, replay, tmp_path, harm):
  path, log = archive / "audio/001-000002.flac", archive / "log.jsonl"
  if harm == "sample":
    pcm = soundfile.read(path, dtype="int32")[0]
    pcm[1000, 0] += 256
    soundfile.write(path, pcm, RATE, "PCM_24")
  elif harm == "truncate":
    path.write_bytes(path.read_bytes()[:50_000])
  elif harm == "delete":
    path.unlink()
  else:
    log.write_text(log.read_text().replace(f'{played[1]["pcm_sha256"]}","ended', '0","ended'))
  code, report, stderr = replay(archive, "--out", tmp_path / "all.wav")
  assert (code, report["passed"], ("take 1" if harm == "digest" else path.name) in stderr) == (1, False, True)
  assert not list(tmp_path.glob("*.wav"))


@pytest.mark.parametrize(
  ("old", "new"),
  [
    ('{"kind":"workerready"', "cut off"),
    ('{"kind":"requested"', "cut off"),
    ('"state_width":3', '"state_width":4294967296'),
    ('"samples":', '"samples":-'),
    ('"played":', '"played":1' + "0" * 400),
    ('"trimmed"', '"grid":{"confidence":1},"trimmed"'),
    ('"trimmed"', '"grid":{"confidence":1,"bpm":1e300,"beats_s":[0]},"trimmed"'),
    ('"trimmed"', '"key":{"confidence":1,"tonic":12},"trimmed"'),
  ],
  ids=range(8),
)
def test_a_log_that_makes_no_sense_is_refused(tmp_path, old, new):
  archive = shutil.copytree(SAMPLE, tmp_path / "sample")
  (archive / "log.jsonl").write_text((SAMPLE / "log.jsonl").read_text().replace(old, new))
  with pytest.raises((BadInput, DamagedArchive), match="Restore"):
    resume_point(sounding_takes(archive)[-1])


def test_what_is_no_archive_of_this_version_is_refused(archive, replay, tmp_path):
  assert replay(archive, "--out", archive / "audio/001-000001.flac")[0] == 2
  assert replay(tmp_path)[0] == 2
  (archive / "log.jsonl").write_text((archive / "log.jsonl").read_text().replace('"version":2', '"version":3'))
  code, _, stderr = replay(archive)
  assert (code, "Upgrade" in stderr) == (2, True)


def test_kill_9_leaves_whole_segments(replay, tmp_path):
  with command("play", CALM, "--out", tmp_path / "out.wav", "--archive", tmp_path / "a") as process:
    until(lambda: (tmp_path / "a/audio/001-000004.flac").exists())
    family = [*psutil.Process(process.pid).children(), psutil.Process(process.pid)]
    for member in family:
      member.kill()
  until(lambda: all(map(is_gone, family)))
  code, report, _ = replay(tmp_path / "a")
  assert (code, report["whole"], report["passed"], report["seconds"] % 10) == (0, False, False, 0)
  assert report["seconds"] >= 10 * (len(list(tmp_path.glob("a/audio/001*"))) - 1)


def test_resume_takes_up_the_music_where_its_sound_was_cut_off(archive, played, replay, tmp_path):
  cut_off(archive, 3)
  code, status, _ = play("--resume", "--archive", archive, "--seconds", 30, "--out", tmp_path / "more.wav")
  more, lost = read(tmp_path / "more.wav"), played[2][30 * RATE :]
  assert (code, status["caption"], first_heard_s(more[13 * RATE :], "calm, verse, steady groove, medium energy")) == (0, CALM, 0)
  assert np.corrcoef(more[RATE : 11 * RATE, 0], lost[RATE : 11 * RATE, 0])[0, 1] > 0.999
  assert click(more[RATE:]) < 0.01
  assert read_takes(archive)[1].of(events.Requested)[0].prompt.bpm == 90
  code, report, _ = replay(archive, "--out", tmp_path / "all.wav")
  assert (code, report["takes"]) == (0, 2)
  assert np.array_equal(read(tmp_path / "all.wav"), np.concatenate([played[2][: 30 * RATE], more]))


@pytest.mark.posix
def test_one_command_line_serves_every_start_and_resumes_the_state(replay, tmp_path):
  line = "--score", "adventure", "--state", "town", "--archive", tmp_path / "a", "--out", tmp_path / "out.wav"
  with command("play", *line, "--realtime") as process:
    heard(0.1)
    Client().steer(state="battle", bpm=150, gain_db=-9)
    process.terminate()  # before the change has landed
    process.wait()
  code, status, _ = play(*line, "--seconds", 5)
  assert (code, status["state"], status["role"], status["gain_db"]) == (0, "battle", "chorus", -9)
  assert [(request.prompt.bpm, request.prefix_frames) for request in read_takes(tmp_path / "a")[1].of(events.Requested)] == [
    (150, 300)
  ]


def resumed_opening(take, **named):
  _, score, _ = resumption(take, MusicOptions(**named), None)
  return score.opening.prompt.caption, score.opening.role, score.opening.state, list(score.states)


def test_a_restart_keeps_what_was_steered_unless_the_command_line_names_something_new(archive, tmp_path):
  def take_of(music, **target):
    (take,) = read_takes(archive)
    steered = events.Commanded(
      Steer(), None, events.TargetRecord(**{"bpm": None, "key": None, "role": "auto", "state": None} | target)
    )
    return replace(take, opened=msgspec.structs.replace(take.opened, music=music), events=[*take.events, steered])

  take = take_of(MusicOptions(prompt=Prompt(CALM)), caption="wild", role="verse")
  assert resumed_opening(take) == resumed_opening(take, prompt=Prompt(CALM)) == ("wild", "verse", None, [])
  assert resumed_opening(take, role="bridge") == ("wild", "bridge", None, [])
  assert resumed_opening(take, prompt=Prompt("new")) == ("new", "auto", None, [])
  (score := tmp_path / "s.toml").write_text('[states.one]\ncaption = "first"\n[states.two]\ncaption = "reworded"')
  take = take_of(MusicOptions(score=str(score)), caption="second", state="two")
  assert resumed_opening(take) == resumed_opening(take, score=str(score)) == ("reworded", "auto", "two", ["one", "two"])
  assert resumed_opening(take, state="one")[2] == "one"
  score.unlink()
  assert resumed_opening(take) == ("second", "auto", None, [])


def test_a_take_of_nothing_but_warm_up_sound_is_passed_over(archive):
  with open_take(archive, resumed=True) as opened:
    opened(Segment(until_sample=10 * RATE, pcm_sha256=""), None)
  assert last_take(archive).paths.take == 1


@pytest.mark.parametrize("has_music", [True, False])
def test_what_is_steered_while_the_worker_warms_up_outlasts_a_restart(archive, tmp_path, has_music):
  folder, music = archive if has_music else tmp_path / "new", read_takes(archive)[0].opened.music
  with open_take(folder, resumed=True, music=music) as opened:
    opened(events.Commanded(Steer(gain_db=-9), None), None)
    opened(events.Queued(0, Steer(caption="blues"), 60), None)
    opened(events.QueueMoved(1), None)
  assert not last_requests(folder, MusicOptions(prompt=Prompt("other")))
  _, status, _ = play(CALM, "--bpm", 90, "--archive", folder, "--seconds", 1, "--out", tmp_path / "more.wav")
  assert [(each.steer.caption, each.hold_s) for each in read_takes(folder)[-1].of(events.Queued)] == [("blues", 60)]
  assert status["gain_db"] == (-9 if has_music else 0)


def test_resume_stays_clear_of_the_outro(archive):
  (take,) = read_takes(archive)
  assert [section.role for section in take.of(events.Spliced)] == ["intro", "verse", "outro"]
  verse = load_file(archive / "latents/001-000002.safetensors")["latents"]
  assert np.array_equal(resume_point(take)[0].rows, verse[-324:-24])


def test_resume_reads_across_a_join_of_banked_music_that_is_off_the_frames(archive):
  (take,) = read_takes(archive)
  intro, verse, _ = take.of(events.Spliced)
  at_frame, prompt = verse.at_sample // 1920, Prompt("banked", bpm=77)
  shortened = msgspec.structs.replace(intro, samples=verse.at_sample - 700)
  banked = msgspec.structs.replace(
    verse, at_sample=verse.at_sample - 700, at_frame=at_frame, samples=100 * 1920 + 700, prompt=prompt
  )
  opened = events.BankOpened(geometry=take.of(events.WorkerReady)[0].geometry, provenance={})
  resumed, asked = resume_point(replace(take, events=[opened, shortened, banked, *take.segments]))
  before, after = (load_file(archive / f"latents/001-00000{serial}.safetensors")["latents"] for serial in (1, 2))
  assert np.array_equal(resumed.rows, np.concatenate([before[at_frame - 200 : at_frame], after[:100]])) and asked.bpm == 77


def test_damaged_latents_give_a_fresh_opening_and_nothing_stored_is_lost(archive, played, replay, tmp_path):
  os.truncate(path := archive / "latents/001-000002.safetensors", 50)
  code, status, stderr = play("--resume", "--archive", archive, "--seconds", 5, "--out", tmp_path / "more.wav")
  assert (code, status["seconds"], status["caption"]) == (0, 5, CALM) and path.name in stderr and "fresh opening" in stderr
  request = read_takes(archive)[1].of(events.Requested)[0]
  assert (request.prefix_frames, request.prompt.bpm, path.stat().st_size) == (0, 90, 50)
  assert replay(archive)[1]["seconds"] == 80


@pytest.mark.posix
def test_a_restart_on_a_full_disk_plays_without_the_archive(archive):
  def fill_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (len(stored), len(stored)))

  stored, line = (archive / "log.jsonl").read_bytes(), ("play", "--resume", "--archive", archive, "--seconds", 2, "--out", "-")
  with command(*line, preexec_fn=fill_disk, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}) as process:
    pcm, stderr = process.communicate()
  assert (process.returncode, len(pcm), (archive / "log.jsonl").read_bytes()) == (1, 2 * RATE * 8, stored)
  assert b"Playing without the archive" in stderr and b"The archive stopped" in stderr


@pytest.mark.parametrize("table", ["", "[states.other]\ncaption = 'other'\n[states.one]\n"])
def test_a_restart_obeys_an_edited_score_and_else_keeps_what_was_steered(table, tmp_path):
  def opening():
    prompt = resumption(read_takes(tmp_path / "a")[0], MusicOptions(score=str(score)), None)[1].opening.prompt
    return prompt.caption, prompt.bpm, prompt.keyscale

  (score := tmp_path / "s.toml").write_text(f"{table}caption = 'old'\nbpm = 80\nkey = 'C major'")
  state = ("--state", "one") if table else ()
  play("--score", score, *state, "--archive", tmp_path / "a", "--seconds", 5, "--out", tmp_path / "out.wav")
  target = events.TargetRecord(caption="old", bpm=99, key="C major", role="auto", state="one" if table else None)
  append(tmp_path / "a/log.jsonl", events.Commanded(Steer(bpm=99), None, target))
  score.write_text(score.read_text() + "\n# Only a comment.")
  assert opening() == ("old", 99, "C major")
  score.write_text(f"{table}caption = 'new'\nbpm = 140\nkey = 'A minor'")
  assert opening() == ("new", 140, "A minor")


def test_an_archive_from_before_the_guard_tail_resumes(tmp_path):
  folder = shutil.copytree(SAMPLE, tmp_path / "old")
  assert read_takes(folder)[-1].of(events.WorkerReady)[0].geometry.window_frames == (500, 750, 1000)
  code, status, _ = play("--resume", "--archive", folder, "--seconds", 50, "--out", tmp_path / "more.wav")
  assert (code, status["seconds"], len(sounding_takes(folder))) == (0, 50, 3) and click(read(tmp_path / "more.wav")[RATE:]) < 0.02


def test_resume_goes_on_from_the_line_that_was_reached(tmp_path):
  """The first take's verse ends at 57 s, so the next starts at 45 s. Line n is sung at 8 + 4 n s."""
  lyrics = "\n".join(f"line {number}" for number in range(40))
  play(CALM, "--lyrics", lyrics, "--seconds", 91, "--archive", tmp_path / "a", "--out", tmp_path / "one.wav")
  play("--resume", "--archive", tmp_path / "a", "--seconds", 5, "--out", tmp_path / "two.wav")
  sung = read_takes(tmp_path / "a")[1].of(events.Requested)[0].prompt.lyrics.splitlines()
  assert sung[1:] == [f"line {number}" for number in range(9, 21)]


def test_resume_refuses_another_model(archive, tmp_path):
  log = archive / "log.jsonl"
  log.write_text(log.read_text().replace('"backend":"scripted"', '"backend":"scripted","weights":"other"'))
  code, _, stderr = play("--resume", "--archive", archive, "--seconds", 5, "--out", tmp_path / "more.wav")
  assert (code, "another model" in stderr, len(sounding_takes(archive))) == (2, True, 1)


def test_an_archive_is_neither_overwritten_nor_shared(archive, tmp_path):
  with pytest.raises(BadInput, match="already holds"):
    open_take(archive)
  with open_take(tmp_path / "new"), pytest.raises(BadInput, match="still writing"):
    open_take(tmp_path / "new", resumed=True)
  with open_take(tmp_path / "new") as retry:  # A run that made no sound is not in the way.
    assert retry.paths.take == 2


def test_a_full_disk_stops_the_archive_and_not_the_music(tmp_path):
  (tmp_path / "a/audio/001-000002.flac").mkdir(parents=True)  # The renderer cannot write its second segment,
  (tmp_path / "a/latents/001-000003.safetensors").mkdir(parents=True)  # nor the daemon its third latents.
  code, status, stderr = play(CALM, "--seconds", 65, "--out", tmp_path / "out.wav", "--archive", tmp_path / "a")
  assert (code, status["seconds"], len(read(tmp_path / "out.wav")), stderr.count("stores no more")) == (1, 65, 65 * RATE, 2)
  assert (status["passed"], status["failed"], "The archive stopped" in stderr) == (False, ["archive"], True)
  (take,) = read_takes(tmp_path / "a")
  assert (sum(map(len, take.sound())), take.whole) == (10 * RATE, False)


@pytest.mark.parametrize("trouble", ["full", "stuck"])
def test_the_audio_thread_never_waits_for_the_disk(monkeypatch, tmp_path, caplog, trouble):
  freed = threading.Event()

  def sync_to_disk(path):
    if trouble == "stuck":
      freed.wait()
    raise OSError(errno.ENOSPC, "No space left on device")

  monkeypatch.setattr(writer, "SEGMENT_SAMPLES", 100)
  monkeypatch.setattr(writer, "sync_to_disk", sync_to_disk)
  with open_take(tmp_path) as opened, contextlib.closing(writer.AudioRecorder(opened.paths, paced=True)) as sink:
    sink.write(np.zeros((100 * (1 if trouble == "full" else 2 * writer.MAX_QUEUED_SEGMENTS), 2), np.float32))
    freed.set()
  assert ("No space" if trouble == "full" else "does not keep up") in caplog.records[0].getMessage()
  assert caplog.records[0].name == writer.__name__
  assert not read_takes(tmp_path)[0].segments
