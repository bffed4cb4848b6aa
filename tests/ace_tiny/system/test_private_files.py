"""Files that other users cannot open. `tools/wine short` runs these on Windows too."""

import sys

import pytest

from ace_tiny.errors import Failure
from ace_tiny.system.private_files import create_private, is_private, private_folder


def open_to_everyone(path):
  if sys.platform == "win32":
    import win32security

    everyone = win32security.ConvertStringSecurityDescriptorToSecurityDescriptor("D:(A;;FA;;;WD)", 1)
    win32security.SetFileSecurity(str(path), win32security.DACL_SECURITY_INFORMATION, everyone)
  else:
    path.chmod(0o777)


def test_a_secret_is_private_even_in_a_public_folder_and_replaces_nothing(tmp_path):
  open_to_everyone(tmp_path)
  with create_private(path := tmp_path / "key") as file:
    file.write(b"secret\n")
  with pytest.raises(FileExistsError):
    create_private(path)
  assert is_private(path) and path.read_bytes() == b"secret\n"
  open_to_everyone(path)
  assert not is_private(path)


def test_a_private_folder_that_others_can_open_is_refused(tmp_path):
  open_to_everyone(tmp_path)
  folder = private_folder(tmp_path, "TMPDIR")
  assert private_folder(tmp_path, "TMPDIR") == folder
  open_to_everyone(folder)
  with pytest.raises(Failure, match="Others can open"):
    private_folder(tmp_path, "TMPDIR")
