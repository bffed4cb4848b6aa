import os
import socket
from pathlib import Path

import pytest
import zmq

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.private_files import is_private
from composer.client import Client
from composer.protocol.control import MAX_COMMAND_BYTES
from composer.protocol.sockets import AddressInUse, Peer, Server, control_address, parse_address, read_key, wait
from composer.protocol.worker import FromWorker, Ping, ToWorker
from tests.composer.rig import until


@pytest.mark.posix
@pytest.mark.parametrize(
  ("given", "address"),
  [
    ("/a/b", "ipc:///a/b"),
    ("ipc:///a/b", "ipc:///a/b"),
    ("tcp://LocalHost:5", "tcp://127.0.0.1:5"),
    ("tcp://[::1]:5", "tcp://[::1]:5"),
  ],
)
def test_addresses_are_read_as_people_write_them(given, address):
  assert parse_address(given) == address


@pytest.mark.parametrize(
  ("given", "cause"),
  [
    ("tcp://*:5", "loopback"),
    ("tcp://192.0.2.1:5", "loopback"),
    ("tcp://127.0.0.1", "port"),
    ("host:5", "not an address"),
    ("/" + "x" * 200, "longer"),
  ],
)
def test_a_bad_address_is_refused(given, cause):
  with pytest.raises(BadInput, match=cause):
    parse_address(given)


@pytest.mark.posix
def test_a_server_takes_neither_a_file_nor_a_live_socket_but_does_take_a_dead_one(runtime):
  path = Path(runtime) / "s"
  path.write_text("mine")
  with pytest.raises(BadInput, match="not a socket"):
    Server(f"ipc://{path}", ToWorker)
  path.unlink()
  with socket.socket(socket.AF_UNIX) as dead:
    dead.bind(os.fspath(path))
  with Server(f"ipc://{path}", ToWorker), pytest.raises(AddressInUse):
    Server(f"ipc://{path}", ToWorker)
  assert not path.exists()


def test_a_server_with_a_key_hears_only_those_who_hold_it(tmp_path):
  key, other = read_key(tmp_path / "key", make=True), read_key(tmp_path / "other", make=True)
  assert is_private(tmp_path / "key") and read_key(tmp_path / "key") == key
  with Server("tcp://127.0.0.1:*", ToWorker, key) as server:
    address = server.socket.getsockopt_string(zmq.LAST_ENDPOINT)
    peers = [Peer(address, FromWorker, held) for held in (None, other, type(key)(key.public, other.secret), key)]
    for number, peer in enumerate(peers):
      peer.send(Ping(number))
    assert [message for _, message in until(lambda: list(server.receive()))] == [Ping(3)]
    assert not wait([server.socket], 0.3)
    for peer in peers:
      peer.close(0)


@pytest.mark.parametrize(("options", "limit"), [({"max_bytes": MAX_COMMAND_BYTES}, 1 << 20), ({}, 128 << 20)])
def test_a_frame_past_the_limit_drops_its_sender_alone(options, limit):
  with Server("tcp://127.0.0.1:*", ToWorker, **options) as server:
    address = server.socket.getsockopt_string(zmq.LAST_ENDPOINT)
    with Peer(address, FromWorker) as greedy, Peer(address, FromWorker) as modest:
      drops = greedy.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
      greedy.socket.send(bytes(limit + 1), copy=False)
      until(lambda: drops.poll(0))
      modest.send(Ping(1))
      assert [message for _, message in until(lambda: list(server.receive()))] == [Ping(1)]


def test_a_file_that_is_no_key_is_refused(tmp_path):
  (tmp_path / "key").write_text("hello")
  with pytest.raises(BadInput, match="does not hold a CURVE key"):
    read_key(tmp_path / "key", make=True)


def test_a_client_that_finds_no_daemon_names_the_one_that_started_later(runtime):
  later = Server(f"{control_address()}-123", ToWorker)
  try:
    with pytest.raises(Failure, match=r"give --control .*control-123$"):
      Client().status()
  finally:
    later.close()
