"""Pages of runs whose every sound and event is known, and of the real commands."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
from PIL import Image

from ace_tiny.audio.files import round_to_24_bits
from ace_tiny.training.run_folder import RunFolder, StepEntry
from composer import events
from composer.archive import schema
from composer.archive.schema import TakePaths
from composer.archive.writer import AudioRecorder
from composer.drive.schema import DriveEvent
from composer.protocol.renderer import Position
from composer.protocol.worker import Timing
from evidence.cli.report import read_runs
from evidence.reports import page as report_page
from evidence.reports import spectrogram
from tests import browser
from tests.composer import rig
from tests.material import ROOT

RATE = rig.RATE
MARKUP = '"><img src=x onerror=alert(1)></style>{{ 7 * 7 }}'
CHECKS = [{"name": "loops", "status": "passed", "measure": "a"}, {"name": "gestures", "status": "failed", "measure": MARKUP}]


def section(serial, at_s, role, took_s):
  yield events.Composed(serial=serial, timing=Timing(took_s, 0, 0), busy_s=1, peak_host_bytes=0, device_bytes=0)
  fields = dict(samples=20 * RATE, new_s=10, gain_db=0, trimmed=False, final=False, caption=MARKUP, role=role, state=None)
  yield events.Spliced(serial=serial, at_sample=at_s * RATE, **fields)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
  """20 s: 100 Hz, then 1 kHz from 11 s. That join is at 9 s on the timeline, after a loop of 2 s. The bridge is never heard."""
  place = TakePaths(str(folder := tmp_path_factory.mktemp("drive")), 1)
  (folder / "audio").mkdir()
  schema.append(place.log, schema.Opened(version=1, composer="ace", model="miniature", dit="turbo"))
  t = np.arange(20 * RATE) / RATE
  recorder = AudioRecorder(place, paced=False)
  recorder.write(round_to_24_bits(np.tile(np.float32(np.sin(2 * np.pi * np.where(t < 11, 100, 1000) * t) / 4)[:, None], 2)))
  recorder.close()
  *_, segment = schema.read(place.log)
  looped = dict(queued=29 * RATE, fallback_loops=1)
  for event in (
    *(*section(1, 0, "intro", 2), *section(2, 12, "bridge", 9), *section(3, 9, "chorus", 4)),
    events.Playing(None, t_s=30),
    *(events.Sensed(DriveEvent(t_s, "speed", speed_mps=speed), t_s) for t_s, speed in ((0, 0), (10, 20))),
    events.Sensed(DriveEvent(5, "curve", "left"), 5),
    events.Heard(Position(played=8 * RATE, head=6 * RATE, committed=8 * RATE, **looped), t_s=38),
    events.Heard(Position(played=20 * RATE, head=18 * RATE, committed=18 * RATE, pcm_sha256=segment.pcm_sha256, **looped)),
    events.Ended(None),
    events.Judged(False, CHECKS),
  ):
    schema.append(place.log, event)
  return folder


@pytest.fixture
def training(tmp_path):
  folder = RunFolder(shutil.copytree(ROOT / "tests" / "samples" / "training-v1", tmp_path / "lora"))
  folder.preview(2).parent.mkdir(exist_ok=True)
  soundfile.write(folder.preview(2), np.full((RATE, 2), 0.1), RATE)
  return folder


def lanes(run):
  return {lane.name: lane for lane in run.chart.lanes}


def test_everything_lies_on_the_clock_of_the_sound(archive):
  [run] = read_runs(archive)
  drawn = lanes(run)
  assert list(drawn) == ["Speed", "Curves", "Steering and faults", "Sections", "Spectrogram", "Buffer", "RTF"]
  assert [(mark.text, mark.start, mark.stop) for mark in drawn["Sections"].marks] == [("intro", 0, 11), ("chorus", 11, 20)]
  assert [drawn[name].marks[0].hint for name in ("Curves", "Steering and faults")] == ["0:05 curve left", "0:08 fallback loop"]
  for name, want in {"Speed": [0, 0, 10, 72], "Buffer": [8, 21, 20, 11], "RTF": [0, 0.2, 11, 0.2, 11, 0.4, 20, 0.4]}.items():
    top = float(drawn[name].ticks[0][1])
    assert [value for x, y in drawn[name].lines[0].points for value in (x / 5, top - y * top / 100)] == pytest.approx(want, 1e-3)

  picture = np.array(Image.open(io.BytesIO(base64.b64decode(drawn["Spectrogram"].image.split(",")[1]))).convert("L"))
  tops = {label: top for top, label in drawn["Spectrogram"].ticks}
  for t_s, label in ((10.7, "0.1"), (11.3, "1")):
    column = picture[:, int(t_s / 20 * picture.shape[1])]
    assert 100 * np.flatnonzero(column > 0.9 * column.max()).mean() / len(column) == pytest.approx(tops[label], abs=2)

  [excerpt] = run.excerpts
  pcm = soundfile.read(io.BytesIO(excerpt.mp3))[0][:, 0]
  assert (excerpt.title, len(pcm) / RATE) == ("0:11 · intro → chorus", pytest.approx(6, abs=0.1))
  assert [np.abs(np.fft.rfft(pcm[int(t_s * RATE) :][:4800])).argmax() * 10 for t_s in (2.85, 3.05)] == [100, 1000]


def test_in_a_browser_text_stays_text_and_sound_waits_to_be_asked(archive, command, tmp_path):
  result = command("report", archive, "--out", out := tmp_path / "page.html")
  assert (result.code, result.report["runs"][0]["outcome"]) == (0, "failed") and MARKUP not in out.read_text(encoding="utf-8")
  with browser.open_page(out.as_uri()) as page:
    assert page.locator("header p").inner_text() == MARKUP and page.locator("img").count() == 1
    assert page.locator(".checks .badge").all_inner_texts() == ["failed", "passed"]
    assert page.locator("img").evaluate("img => img.naturalWidth > 0") and page.locator("audio").evaluate("audio => audio.paused")
    boxes = [plot.bounding_box() for plot in page.locator(".plot").all()]
    assert len({(box["x"], box["width"]) for box in boxes}) == 1
    assert page.locator(".span").last.bounding_box()["x"] == pytest.approx(boxes[0]["x"] + 0.55 * boxes[0]["width"], abs=1)
    page.locator("h1").click()  # A browser plays nothing before a click.
    assert page.locator("audio").evaluate("audio => audio.play().then(() => audio.duration)") == pytest.approx(6, abs=0.2)
    legend = [" ".join(text.split()) for text in page.locator(".legend span").all_inner_texts()]
    assert legend == ["◀ curve left", "▲ fallback loop", "intro", "chorus"]
    page.get_by_text("Each mark in words").click()
    assert page.get_by_text("0:08 fallback loop").is_visible()
    browser.assert_legible(page, "report-drive")
    (few := tmp_path / "few").mkdir()
    for path in {path.name.split("-")[0]: path for path in sorted((ROOT / "results").iterdir())}.values():  # one of each kind
      shutil.copy(path, few)
    assert command("report", few, "--out", out).code == 0
    page.reload()
    browser.assert_legible(page, "report-results")


@pytest.mark.parametrize("verdicts", [[], [events.Judged(True, CHECKS[:1])]])
def test_a_run_that_failed_says_why_whatever_verdict_was_stored(archive, tmp_path, verdicts):
  path = shutil.copytree(archive, tmp_path / "failed") / "log.jsonl"
  path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
  for event in (events.ArchiveStopped("The disk is full."), *verdicts):
    schema.append(path, event)
  [run] = read_runs(path.parent)
  assert (run.outcome, run.figures["In loops"]) == ("failed", "2 s") and "The disk is full." in run.notices[0]


def test_a_run_that_was_cut_off_is_shown_as_far_as_it_went(archive, command, tmp_path):
  path = shutil.copytree(archive, tmp_path / "cut") / "log.jsonl"
  whole = path.read_bytes()
  for kept in (1, 2, 9, 15):
    path.write_bytes(b"".join(whole.splitlines(keepends=True)[:kept]) + b'{"kind":"hea')
    assert command("report", path.parent, "--out", tmp_path / "page.html").report["runs"][0]["outcome"] == "unfinished"
  (path.parent / "audio" / "001-000002.flac").unlink()
  assert "001-000002.flac is missing" in command("report", path.parent, "--out", tmp_path / "page.html").err


@pytest.mark.parametrize("kind", ["Replay", "Soak"])
def test_the_commands_leave_their_verdicts_for_the_page(kind, tmp_path):
  (drive := tmp_path / "drive.csv").write_text("time_s,speed_mps\n" + "".join(f"{t},12\n" for t in range(36)))
  arguments = ["replay", drive, "--no-causality"] if kind == "Replay" else ["soak", "--seconds", 36]
  with rig.command(*arguments, "--archive", tmp_path / "run", "--record", tmp_path, "--json") as process:
    result = json.loads(process.communicate()[0])
  [archived], [recorded] = read_runs(tmp_path / "run"), read_runs(tmp_path)
  assert (archived.title, archived.outcome, len(archived.excerpts)) == (f"{kind}: run", "passed", 1)
  assert [(check.name, check.status) for check in archived.checks] == [
    (each["name"], each["status"]) for each in result["checks"]
  ]
  assert (recorded.checks, recorded.figures) == (archived.checks, archived.figures)


def test_a_training_run(training, command, tmp_path):
  [run] = read_runs(training.path)
  assert (run.outcome, list(lanes(run))) == ("passed", ["Loss", "Gradient norm", "Learning rate"])
  assert [excerpt.title for excerpt in run.excerpts] == ["Step 2"]
  training.begin(training.record(), [training.entries()[0], StepEntry(1, None, None, 1e-4, True, 1, [MARKUP])])
  assert command("report", training.path, "--out", out := tmp_path / "page.html").report["runs"][0]["outcome"] == "unfinished"
  assert 'data-lane="Skipped"' in (page := out.read_text(encoding="utf-8")) and MARKUP not in page


def test_every_stored_result_has_its_place_on_one_page(command, tmp_path):
  stored = [json.loads(path.read_bytes())["result"] for path in sorted((ROOT / "results").glob("*.json"))]
  runs = command("report", ROOT / "results", "--out", tmp_path / "page.html").report["runs"]
  assert stored and [run["outcome"] == "passed" for run in runs] == [each.get("passed") is True for each in stored]


def test_a_gate_and_a_benchmark_as_a_shell_saves_them(command, tmp_path):
  case = {"name": "dit", "status": "failed", "rel_rmse": 0.25, "limit": {"rel_rmse": 0.03}, "reason": "past its limit"}
  row = {"name": "vae", "seconds": 1.0, "peer_seconds": 4.0, "agrees": True, "device_bytes": 3_000_000}
  (tmp_path / "gate.JSON").write_text(json.dumps({"passed": False, "cases": [case]}), encoding="utf-16")
  (tmp_path / "bench.json").write_text(json.dumps({"passed": True, "rows": [row]}))
  (tmp_path / "other.json").write_text("[]")
  assert command("report", tmp_path, "--out", tmp_path / "page.html").code == 0
  page = (tmp_path / "page.html").read_text(encoding="utf-8")
  text = " ".join(re.sub("<[^>]*>", " ", page).split())
  assert "2 runs, of which 1 failed" in text and "failed dit 0.25 0.03 past its limit" in text and "vae 1 4 yes 3 MB" in text
  assert re.findall(r'<b style="width: (.*?)%', page) == ["18.75", "75.0"]


@pytest.mark.parametrize(
  ("text", "out", "cause"),
  [
    ("{}", "page.html", "holds no run"),
    ('{"passed": tr', "page.html", "as a result"),
    ('{"passed": true, "checks": [3]}', "page.html", "Expected `object`"),
    ('{"passed": true, "a": ' + "[" * 99 + "]" * 99 + "}", "page.html", "nested more than 16"),
    ('{"passed": true}', "result.json", "End its name in .html"),
    ('{"passed": true}', "absent/page.html", "there is no folder"),
  ],
)
def test_bad_input_is_refused_and_nothing_is_written(command, tmp_path, text, out, cause):
  (result := tmp_path / "result.json").write_text(text)
  refusal = command("report", tmp_path, "--out", tmp_path / out)
  assert refusal.code == 2 and cause in refusal.err and (list(tmp_path.iterdir()), result.read_text()) == ([result], text)


def test_a_long_run_keeps_its_extremes_and_its_first_and_last_join():
  points = [(x, {777: 0, 54_321: 9}.get(x, 5)) for x in range(100_000)]
  assert len(kept := report_page.thinned(points)) <= report_page.MAX_POINTS and {(777, 0), (54_321, 9)} <= set(kept)
  assert (len(set(chosen := spectrogram.choose_excerpts(range(1300)))), chosen[0], chosen[-1]) == (
    spectrogram.MAX_EXCERPTS,
    0,
    1299,
  )
