"""Stands in for the model process. Each job's input `action` says what to do, and its progress carries this process's id."""

import json
import os
import signal
import sys
import time
from pathlib import Path

for line in sys.stdin:
  folder = Path(line.strip())
  action = (folder / "inputs" / "action").read_text()
  if action == "hang":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
  print(json.dumps({"type": "JobProgress", "stage": action, "done": os.getpid()}), flush=True)
  if action == "die":
    os.kill(os.getpid(), signal.SIGKILL)
  if action == "refuse":
    error = ["Use ", {"type": "Setting", "name": "dit", "value": "base"}, "."]
    print(json.dumps({"type": "JobResult", "error": error}), flush=True)
    continue
  while action == "hang" or (action == "last" and not (folder / "cancel").exists()):
    time.sleep(0.01)
  (folder / "results").mkdir()
  (folder / "results" / "0.mp3").write_bytes(bytes(100))
  print(json.dumps({"type": "JobResult", "files": ["0.mp3"]}), flush=True)
