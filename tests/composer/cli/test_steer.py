import inspect
import json
from types import SimpleNamespace

import pytest

from ace_tiny.cli.main import run
from composer import Client, Coming, Status, Steered, client
from composer.cli import steer as steer_command
from composer.live import osc
from composer.protocol.control import Steer


@pytest.fixture
def daemon(monkeypatch):
  """It promises 2 s, and gives these statuses in turn."""
  daemon = SimpleNamespace(commands=[], statuses=[])

  def call(address, command, kind, timeout_s=None):
    if kind is Status:
      return daemon.statuses.pop(0)
    daemon.commands.append(command)
    return Steered(2.0)

  for module in (client, steer_command):
    monkeypatch.setattr(module, "call", call)
  monkeypatch.setattr(client, "WAIT_POLL_EVERY_S", 0)
  return daemon


def test_every_front_end_reaches_every_field(daemon):
  fields = set(Steer.__struct_fields__)
  assert fields <= {option.name for option in steer_command.steer.params} and fields == set(osc.OPTIONS.values())
  given = {name: name for name in list(inspect.signature(Client.steer).parameters)[1:]}
  Client().steer(**given)
  assert daemon.commands == [Steer(**given)] and set(given) == fields - {"paused"}


def test_wait_tells_of_a_change_that_slips(daemon, capsys):
  slipping = [Status(coming=Coming(text="dub", in_s=in_s, state=None, role=None)) for in_s in (None, 60, 59.9)]
  daemon.statuses += [*slipping, Status(phase="playing"), Status(phase="ending")]
  assert run(["steer", "--caption", "dub", "--weight", "0.3", "--wait"]) == 0
  promised, corrected, heard = capsys.readouterr().out.splitlines()
  assert (promised, corrected, heard[:11]) == ("Heard in 2.00 s.", "Now expected in 60.00 s.", "Heard after")
  assert daemon.commands == [Steer(caption="dub", weight=0.3)]
  assert run(["steer", "--state", "x", "--wait", "--json"]) == 0 and json.loads(capsys.readouterr().out) == {"heard_in_s": None}
  assert run(["steer", "--state", "x", "--queue", "--wait"]) == 2
