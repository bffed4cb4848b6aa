"""Stands in for the process of a task. It notes its start and end beside its folder, and works until asked to stop."""

import json
import sys
from pathlib import Path

spec = json.loads(sys.argv[1])
folder = Path(spec["folder"])


def note(event):
  with (folder.parent / "events").open("a") as file:
    print(folder.name, event, file=file)


note("starts")
if folder.name == "dying":
  sys.exit("out of luck")
if spec["kind"] == "tag":
  print(json.dumps({"type": "Guess", "song": "a.wav", "tags": {"bpm": 90}}))
  state = "finished"
else:
  print(json.dumps({"type": "TaskProgress", "stage": "training", "done": 3, "total": 9}), flush=True)
  note(sys.stdin.readline().strip())
  state = "stopped"
print(json.dumps({"type": "Outcome", "state": state}))
