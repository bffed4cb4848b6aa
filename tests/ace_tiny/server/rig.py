"""`ace-tiny serve` on a free port of loopback, and a client made of the standard library."""

import contextlib
import email
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import soundfile

from tests.composer.rig import until

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE_S = 300
BELL = {"caption": "a bell", "duration": 0.4, "seed": 7, "inference_steps": 1}


def form(**parts):
  """A body and its headers. A dict or a list is a JSON field, and bytes are a file."""
  body = b""
  for name, value in parts.items():
    file, content = ('; filename="f"', value) if isinstance(value, bytes) else ("", json.dumps(value).encode())
    body += f'--cut\r\nContent-Disposition: form-data; name="{name}"{file}\r\n\r\n'.encode() + content + b"\r\n"
  return body + b"--cut--\r\n", {"Content-Type": "multipart/form-data; boundary=cut"}


def wav(pcm, rate=48_000):
  soundfile.write(file := io.BytesIO(), pcm, rate, "FLOAT", format="WAV")
  return file.getvalue()


TONE = wav(np.sin(np.arange(8000) / 9) / 4, 8000)


def parts_of(response):
  """The type and the content of each, as the standard library's MIME parser reads them."""
  message = email.message_from_bytes(f"Content-Type: {response.headers['Content-Type']}\r\n\r\n".encode() + response.read())
  return [(part.get_content_type(), part.get_payload(decode=True)) for part in message.walk() if not part.is_multipart()]


@dataclass
class Server:
  process: psutil.Popen
  url: str
  scratch: Path
  log: Path
  library: Path

  def open(self, route, body=None, headers=(), method=None):
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    try:
      return OPENER.open(urllib.request.Request(self.url + route, data, dict(headers), method=method), timeout=PATIENCE_S)
    except urllib.error.HTTPError as refusal:
      return refusal

  def ask(self, *arguments, method=None):
    with self.open(*arguments, method=method) as response:
      return response.status, json.load(response)

  def add(self, id, request=None, audio=TONE, **notes):
    """Put a take in the library."""
    parts = {"take": {"id": id, "extension": "wav", **notes}, "audio": audio} | ({"request": request} if request else {})
    status, take = self.ask("library", *form(**parts))
    assert status == 200, take
    return take

  def submit(self, *arguments):
    status, answer = self.ask(*arguments)
    assert status == 200, answer
    return f"job?id={answer['id']}"

  def ended(self, job):
    return until(lambda: (state := self.ask(job)[1])["status"] != "running" and state)

  @contextlib.contextmanager
  def frozen(self):
    """No job ends inside the block, however slow the test."""
    self.result("synth", BELL)  # Now no job runs, and the process is none that a late cancel is about to end.
    [model] = self.process.children()
    model.suspend()
    try:
      yield
    finally:
      with contextlib.suppress(psutil.NoSuchProcess):
        model.resume()

  def result(self, *arguments):
    state = self.ended(job := self.submit(*arguments))
    assert state["status"] == "done", state
    return self.open(f"{job}&result=1")


@contextlib.contextmanager
def serving(folder, *options, model="miniature"):
  scratch, log = folder / "scratch", folder / "log"
  scratch.mkdir(exist_ok=True)
  command = [sys.executable, "-m", "ace_tiny", "serve", "--model", model, "--precision=fp32", "--port=0", *options]
  environment = {name: value for name, value in os.environ.items() if name != "ACE_TINY_TOKEN"} | {"TMPDIR": str(scratch)}
  environment |= {"ACE_TINY_LIBRARY": str(folder / "library"), "ACE_TINY_TRAINING": str(folder / "training")}
  with (
    tempfile.TemporaryDirectory() as sockets,  # of a live piece. Their paths must be short.
    log.open("wb") as stderr,
    psutil.Popen(
      list(map(str, command)), stdin=subprocess.DEVNULL, stderr=stderr, env=environment | {"XDG_RUNTIME_DIR": sockets}
    ) as process,
  ):
    try:
      until(lambda: "http://" in log.read_text() or process.poll() is not None)
      assert process.poll() is None, log.read_text()
      yield Server(process, re.search(r"http://[\d.:]+/", log.read_text())[0], scratch, log, folder / "library")
    finally:
      if process.poll() is None:
        process.terminate()
  assert "Traceback" not in log.read_text(), log.read_text()
