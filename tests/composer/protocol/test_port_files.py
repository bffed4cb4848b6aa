"""The local sockets of Windows, which run on any system."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ace_tiny.errors import BadInput
from ace_tiny.system.private_files import is_private
from composer.protocol import sockets
from composer.protocol.sockets import AddressInUse, Peer, Server, is_served, parse_address, wait
from composer.protocol.worker import FromWorker, Ping, ToWorker


@pytest.fixture
def path(monkeypatch, runtime):
  monkeypatch.setattr(sockets, "HAS_SOCKET_FILES", False)
  return Path(runtime, "a 名")


def heard(server):
  assert wait([server.socket], 60)
  return [message for _, message in server.receive()]


def test_a_peer_may_come_first_and_one_without_the_file_is_not_heard(path):
  address = parse_address(str(path))
  with Peer(address, FromWorker) as early:
    early.send(Ping(1))
    assert not is_served(address)
    with Server(address, ToWorker) as server:
      assert is_private(path) and is_served(address) and heard(server) == [Ping(1)]
      keyless = Peer(f"tcp://127.0.0.1:{json.loads(path.read_bytes())['port']}", FromWorker)
      keyless.send(Ping(2))
      assert not wait([server.socket], 0.3)
      keyless.close(0)
      with pytest.raises(AddressInUse):
        Server(address, ToWorker)
  Peer(address, FromWorker).close()
  assert not path.exists()


def test_a_dead_servers_file_is_taken_over_though_its_port_has_gone_to_another(path):
  with subprocess.Popen([sys.executable, "-c", ""]) as dead:
    pass
  with socket.create_server(("127.0.0.1", 0)) as other:
    path.write_text(json.dumps({"version": 1, "port": other.getsockname()[1], "secret": "0" * 40, "pid": dead.pid}))
    with Server(f"ipc://{path}", ToWorker) as server, Peer(f"ipc://{path}", FromWorker) as peer:
      peer.send(Ping(1))
      assert heard(server) == [Ping(1)]


@pytest.mark.posix
def test_a_server_takes_no_key_from_a_file_that_others_can_read(path):
  with Peer(f"ipc://{path}", FromWorker):
    path.chmod(0o644)
    known = json.loads(path.read_bytes())["secret"]
    with Server(f"ipc://{path}", ToWorker):
      assert is_private(path) and json.loads(path.read_bytes())["secret"] != known


@pytest.mark.parametrize("end", [Server, Peer])
def test_a_file_of_the_users_is_left_alone(path, end):
  path.write_text("mine")
  with pytest.raises(BadInput, match="not a socket"):
    end(f"ipc://{path}", ToWorker)
  assert path.read_text() == "mine"
