"""A damaged cache entry costs time, and nothing else."""

import pytest

from ace_tiny.system.cache import cached, write_entry

DAMAGES = {
  "empty": lambda data: b"",
  "cut": lambda data: data[: len(data) // 2],
  "one byte": lambda data: data[: (at := len(data) // 2)] + bytes([data[at] ^ 0x55]) + data[at + 1 :],
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
  write_entry(path := tmp_path / "entry", b"passed" * 9)
  assert cached(path, lambda: b"unused") == b"passed" * 9
  path.write_bytes(damage(path.read_bytes()))
  assert cached(path, lambda: b"again") == b"again" == cached(path, lambda: b"unused")


def test_a_cache_that_cannot_be_written_is_told_once(tmp_path, caplog):
  assert [cached(tmp_path / "absent" / name, name.encode) for name in "ab"] == [b"a", b"b"] and len(caplog.records) == 1
