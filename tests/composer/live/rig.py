"""A paced run with its ports open, on the scripted back end."""

import contextlib
import json
import re
import urllib.error
import urllib.request
from dataclasses import dataclass

from tests.composer.rig import PATIENCE_S, command

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Run:
  process: object
  url: str
  osc_port: int
  query: str

  def open(self, route, body=None):
    return OPENER.open(f"{self.url}{route}{self.query}", body, PATIENCE_S)

  def ask(self, route, body=None):
    """The status code and the JSON."""
    try:
      with self.open(route, json.dumps(body).encode() if isinstance(body, dict) else body) as response:
        return response.status, json.load(response)
    except urllib.error.HTTPError as error:
      return error.code, json.load(error)

  def now(self):
    return self.ask("now")[1]


@contextlib.contextmanager
def live_run(*arguments, token=None):
  with command("play", *arguments, "--http", 0, "--osc", 0, *(["--token", token] if token else [])) as process:
    said = b"".join(process.stderr.readline() for _ in range(2)).decode()
    osc_port, url = re.search(r"UDP port (\d+).*?(http://[\d.:]+/)", said, re.DOTALL).groups()
    try:
      yield Run(process, url, int(osc_port), f"?token={token}" if token else "")
    finally:
      process.terminate()
      process.wait(PATIENCE_S)
