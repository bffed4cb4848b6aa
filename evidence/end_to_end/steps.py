"""What a user does with each command, and what must come of it. Every name has a space and another script in it."""

import contextlib
import hashlib
import json
import re
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile

from ace_tiny.errors import Failure
from ace_tiny.system.private_files import JOBS_PREFIX
from ace_tiny.units import SAMPLE_RATE
from composer.client import Client
from composer.protocol.control import Status
from evidence.end_to_end.terminal import Program, Terminal, await_end, require, until

CAPTION, STEERED = "warm synthwave, 夜のドライブ, 100% $HOME *", "tense strings, Überholspur"
POCKET = "--model", "pocket", "--precision", "bf16"  # One precision for all, so that the kernels are compiled once.
MINIATURE = "--model", "miniature", "--precision", "fp32", "--kernels", "tuned"
CLIPS = "клипы 1"
FILES = "--composer", "files", "--model", CLIPS
CLIP_S = 20


def write_clips(folder: Path) -> None:
  """Two chords that pulse twice a second."""
  (folder / CLIPS).mkdir()
  t = np.arange(CLIP_S * SAMPLE_RATE) / SAMPLE_RATE
  for name, hz in (("曲 a.flac", 220), ("曲 b.wav", 262)):
    wave = 0.1 * (0.4 + np.exp(-8 * (t % 0.5))) * sum(np.sin(2 * np.pi * hz * ratio * t) for ratio in (1, 1.25, 1.5))
    soundfile.write(folder / CLIPS / name, np.stack([wave, wave], axis=1), SAMPLE_RATE)


def _sound(path: Path, seconds: float | None = None) -> np.ndarray:
  """Read by libsndfile, and so not by our own decoder."""
  pcm: np.ndarray = soundfile.read(path, dtype="float32")[0]
  require(np.abs(pcm).max() > 0.01, f"sound in {path.name}")
  require(seconds is None or abs(len(pcm) / SAMPLE_RATE - seconds) < 0.2, f"{seconds} s in {path.name}")
  return pcm


def doctor(terminal: Terminal) -> str:
  checks = {check["name"]: check for check in terminal.report("doctor", *POCKET)["checks"]}
  require(checks["kernels"]["detail"].startswith("tuned"), f"the tuned kernels, not {checks['kernels']}")
  return f"{checks['compiler']['detail']}; {checks['kernels']['detail']}"


def gate(terminal: Terminal) -> str:
  report = terminal.report("gate", *MINIATURE)
  require(report["passed"] and report["provenance"]["kernels"] == "tuned", "the tuned kernels to pass")
  return f"{len(report['cases'])} cases passed on the tuned kernels, in FP32"


def generate(terminal: Terminal) -> str:
  out = terminal.folder / "песня 1.flac"
  out.write_text("an earlier file", encoding="utf-8")
  terminal.report("generate", CAPTION, "--duration", "10", "--seed", "1", "--out", out, *POCKET)
  pcm = _sound(out, 10)
  require(json.loads(Path(f"{out}.json").read_bytes())["caption"] == CAPTION, "the caption to arrive as it was typed")
  require(out.with_stem(f"{out.stem}.old-1").exists(), "the earlier file to be kept")
  return f"PCM {hashlib.sha256(pcm.data).hexdigest()[:16]}"


def _status(play: Program, control: Path, wanted: Callable[[Status], object], expected: str) -> Status:
  def find() -> Status | None:
    with contextlib.suppress(Failure):  # It may not listen yet.
      return status if wanted(status := Client(str(control)).status()) else None
    return None

  return play.until(find, expected)


def play(terminal: Terminal, model: tuple[str, ...] = POCKET) -> str:
  """Live, through a killed worker and a new caption, to Ctrl-C."""
  out, control = terminal.folder / "запись 1.flac", terminal.folder / "c 1"
  with terminal.start("play", CAPTION, "--realtime", "--out", out, "--control", control, "--no-bank", "--json", *model) as run:
    first = _status(run, control, lambda status: status.phase == "playing" and status.seconds > 1, "music")
    psutil.Process(first.worker_pid).kill()
    _status(run, control, lambda status: status.worker_restarts and status.worker_ready, "a new worker")
    terminal.run("steer", "--caption", STEERED, "--control", control)
    _status(run, control, lambda status: status.caption == STEERED, "the new caption to be heard")
    require(STEERED in terminal.run("status", "--control", control).decode(), "`status` to print the caption")

    family = run.family()
    require(len(family) > 1, "to find the renderer and the worker")
    run.press_ctrl_c()
    last = json.loads(run.finish(exit_codes=(0, 1)))  # A busy machine has underruns.
    await_end(family)
  require((last["phase"], last["error"], last["worker_restarts"]) == ("ended", None, 1), f"a clean end, not {last}")
  pcm = _sound(out)
  require(hashlib.sha256(pcm.data).hexdigest() == last["pcm_sha256"], "the recording to hold all that was played")
  require(np.abs(pcm[-48:]).max() < 0.01 and not control.exists(), "a fade, and no socket left behind")
  return f"{last['seconds']:.0f} s, through a killed worker and a new caption, to a fade at Ctrl-C"


def play_files(terminal: Terminal) -> str:
  return play(terminal, FILES)


def killed_daemon(terminal: Terminal) -> str:
  control, out = terminal.folder / "c 2", terminal.folder / "запись 2.wav"
  with terminal.start("play", CAPTION, "--realtime", "--out", out, "--control", control, *FILES) as run:
    status = _status(run, control, lambda status: status.phase == "playing" and status.seconds > 1, "music")
    worker, family = psutil.Process(status.worker_pid), run.family()
    psutil.Process(worker.ppid()).kill()
    await_end(family)
  played_s = len(_sound(out)) / SAMPLE_RATE
  require(
    played_s > status.seconds + status.buffer_s / 2,
    f"the renderer to play out {status.buffer_s:.0f} s, and it ended at {played_s:.0f} s",
  )
  return f"no process left, and the recording went on from {status.seconds:.0f} s to {played_s:.0f} s"


def pipe_and_archive(terminal: Terminal) -> str:
  """The same music down a pipe, from a resident worker, and from an archive that is then resumed."""
  archive, address, out = "архив 1", terminal.folder / "w 1", terminal.folder / "архив 1.flac"
  piped = terminal.run("play", CAPTION, "--seconds", "25", "--seed", "1", "--out", "-", "--archive", archive, *FILES)
  require(len(piped) == 25 * SAMPLE_RATE * 8, "25 s down the pipe")
  terminal.run("replay", "--stored", archive, "--out", out)
  require(_sound(out).tobytes() == piped, "the archive to hold the pipe's bytes")
  terminal.report("play", CAPTION, "--seconds", "15", "--out", out, "--archive", archive, "--keep", "1d", *FILES)
  terminal.run("report", archive, "--out", "отчёт 1.html")

  with terminal.start("worker", "--bind", address, *FILES) as worker:
    worker.until(lambda: "is ready" in worker.log, "a worker")
    remote = terminal.run("play", CAPTION, "--seconds", "25", "--seed", "1", "--out", "-", "--worker", address)
    worker.press_ctrl_c()
    worker.finish()
  require(remote == piped, "the same bytes from a resident worker")
  return f"PCM {hashlib.sha256(piped).hexdigest()[:16]}"


def run_a_job(server: Program, folder: Path) -> str:
  """Ask a starting server for its page and for a track. Returns its URL."""
  url: str = server.until(lambda: re.search(r"Studio at (http://127\.0\.0\.1:\d+/)", server.log), "the server's address")[1]
  opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

  def ask(path: str, body: Any = None) -> bytes:
    with opener.open(url + path, body and json.dumps(body).encode(), timeout=120) as response:
      return bytes(response.read())

  require(b"<title>" in ask(""), "the page")
  job = "job?id=" + json.loads(ask("synth", {"caption": CAPTION, "duration": 10, "seed": 1}))["id"]
  ended = server.until(lambda: (state := json.loads(ask(job)))["status"] != "running" and state, "the job to end")
  require(ended["status"] == "done", f"the job to be done, not {ended}")
  (folder / "take.mp3").write_bytes(ask(f"{job}&result=1&file=0.mp3"))
  _sound(folder / "take.mp3", 10)
  return url


def serve(terminal: Terminal) -> str:
  with tempfile.TemporaryDirectory() as temporary:
    env = dict.fromkeys(("TMPDIR", "TEMP"), temporary)
    folders = "--library", "библиотека 1", "--training", "обучение 1"
    with terminal.start("serve", "--port", "0", "--keep-loaded", *folders, *POCKET, env=env) as server:
      run_a_job(server, terminal.folder)
      family = server.family()
      require(any(Path(temporary).glob(f"{JOBS_PREFIX}*")), "a folder of jobs")
      server.press_ctrl_c()
      server.finish()
      await_end(family)
    until(lambda: not any(Path(temporary).glob(f"{JOBS_PREFIX}*")), "the folder of jobs to go", 60)
  return "a job's MP3, and nothing left after Ctrl-C"


def replay(terminal: Terminal) -> str:
  drive, out = terminal.folder / "поездка 1.jsonl", terminal.folder / "поездка 1.flac"
  readings = ({"t": n / 10, "speed_mps": min(n / 10, 12), "yaw_rate_rps": 0.3 * (200 < n < 250)} for n in range(400))
  drive.write_text("".join(json.dumps(reading) + "\n" for reading in readings), encoding="utf-8")
  terminal.report("events", drive)
  report = terminal.report("replay", drive, "--out", out, *POCKET)
  require(hashlib.sha256(_sound(out).data).hexdigest() == report["pcm_sha256"], "the file to hold what was played")
  return f"{sum(check['status'] == 'passed' for check in report['checks'])} checks passed on a drive of 40 s"


def train(terminal: Terminal) -> str:
  """Two steps, two more after a resume, and the adapter in use."""
  lora, outs = terminal.folder / "лора 1", [terminal.folder / name for name in ("с лорой.flac", "без лоры.flac")]
  for steps in ("2", "4"):
    terminal.report("train", CLIPS, "--out", lora, "--steps", steps, "--crop", "10", "--preview-seconds", "0", *POCKET)
  for out, adapter in zip(outs, (("--adapter", lora), ()), strict=True):
    terminal.run("generate", CAPTION, "--duration", "10", "--seed", "1", "--out", out, *adapter, *POCKET)
  require((_sound(outs[0]) != _sound(outs[1])).any(), "the adapter to change the sound")
  terminal.run("export", lora, "--comfyui", "лора 1.safetensors", "--model", "pocket")
  return "4 steps with a resume, and an adapter that changes the sound"


def audio_files(terminal: Terminal) -> str:
  clip, folder = Path(CLIPS, "曲 a.flac"), terminal.folder
  terminal.run("convert", clip, "--out", "клип 1.mp3")
  terminal.run("analyze", "клип 1.mp3")
  terminal.run("encode", "клип 1.mp3", "--out", "клип 1.vae", *POCKET)
  terminal.run("decode", "клип 1.vae", "--out", "клип 1.wav", *POCKET)
  _sound(folder / "клип 1.wav", CLIP_S)
  terminal.run("quantize", "--model", "pocket", "--out", "модель 1")
  return "convert, analyze, encode, decode and quantize"


def bank(terminal: Terminal) -> str:
  control = terminal.folder / "c 3"
  terminal.run("prepare", "--score", "focus", "--minutes", "1", *POCKET)
  terminal.run("export", "--score", "focus", "--out", "петли 1", "--model", "pocket")
  with terminal.start("play", "--score", "focus", "--realtime", "--out", "банк 1.flac", "--control", control, *POCKET) as run:
    _status(run, control, lambda status: status.banked, "music from the bank")
    terminal.run("stop", "--now", "--control", control)
    run.finish(exit_codes=(0, 1))
  return "prepare, export, a start from the bank, and stop"


def planner(terminal: Terminal) -> str:
  terminal.run("plan", CAPTION, "--duration", "10", "--seed", "1", "--out", "план 1.json", *MINIATURE)
  terminal.run("understand", Path(CLIPS, "曲 a.flac"), "--seed", "1", "--out", "разбор 1.json", *MINIATURE)
  return "plan and understand"


def soak_and_bench(terminal: Terminal) -> str:
  soak = terminal.report("soak", "--seconds", "120", *POCKET)
  terminal.report("bench", "--rows", "block", "--repeats", "1", *POCKET)
  return f"{sum(check['status'] == 'passed' for check in soak['checks'])} checks passed in a soak of 120 s, unpaced"


Step = Callable[[Terminal], str]  # It returns what it found, or raises Failure.

SHORT: tuple[Step, ...] = (play_files,)  # It compiles no kernel.
ALL: tuple[Step, ...] = (
  *(doctor, generate, play, serve, replay, train, gate),
  *(killed_daemon, pipe_and_archive, audio_files, bank, soak_and_bench, planner),
)
