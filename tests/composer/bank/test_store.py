import errno
import os
import pathlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.bank.clip import Sound
from composer.bank.folder import ClipFolder, limit_bytes
from composer.bank.store import Bank
from composer.music.roles import ROLES
from tests.composer.bank.rig import CALM, WILD, grow, open_bank, score_of, sound_of


def files(bank):
  return sorted(bank.folder.path.glob("*/*"))


def test_the_states_grow_from_one_opening_and_each_clip_follows_the_last(bank, filled):
  opening, other, *later = filled[1]
  assert opening.prefix is None and all(request.prefix is not None for request in (other, *later))
  assert other.prompt.caption.startswith("wild") and set(other.prefix[:, 1]) == {103}
  for target in (CALM, WILD):
    first, second = sorted(bank.clips(target), key=lambda clip: bank.read(clip).rows[0, 0])
    rows = np.concatenate([bank.read(clip).rows[: clip.frames] for clip in (first, second)])
    assert second.after == first.before and set(np.diff(rows[:, 0])) == {1}
    assert set(rows[:, 1]) == {target.prompt.bpm}  # What still sounded of the other state is left out.
    assert np.abs(np.concatenate([bank.read(first).pcm, bank.read(second).pcm]) - sound_of(rows)).max() < 1e-4


def test_only_a_change_of_content_loses_a_state_its_music(bank):
  renamed, changed = replace(CALM, state="quiet"), replace(WILD, prompt=Prompt("wilder", bpm=137))
  assert [request.prompt.caption[:6] for request in grow(open_bank(renamed, changed), 20)] == ["wilder"]

  reworded = Bank(replace(bank.score, roles=ROLES | {"chorus": "louder"}), "band")
  assert reworded.clips(CALM) and not reworded.clips(WILD)
  assert not Bank(bank.score, "other weights").clips(CALM) and not Bank(bank.score, "band", np.ones((9, 2), "f")).clips(CALM)


def test_a_drive_finds_the_music_of_its_roles_and_a_run_the_tempo_of_the_piece(cache):
  free = replace(CALM, prompt=Prompt("calm"), state=None)
  grow(bank := Bank(replace(score_of(free), states={}), "band"), 1)
  assert bank.clips(replace(free, role="auto", arrangement=("bridge", "verse")))
  assert not bank.clips(replace(free, role="auto", arrangement=("chorus",)))
  assert bank.tempo_and_key() == (103, "C major")


@pytest.mark.parametrize(
  "damage",
  [
    lambda content: content[: len(content) // 2],
    lambda content: b"",
    lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
    lambda content: content.replace(b'frames\\":7', b'frames\\":6'),
    lambda content: content.replace(b'"version":"1"', b'"version":"2"'),
  ],
  ids=["cut", "empty", "a bit of the sound", "the description", "a later version"],
)
def test_a_damaged_clip_counts_as_absent(bank, damage):
  for path in files(bank):
    path.write_bytes(damage(path.read_bytes()))
  assert not any(map(bank.read, bank.clips(CALM))) and not bank.clips(CALM)


def test_a_full_disk_loses_nothing_and_leaves_nothing(bank, monkeypatch, caplog):
  def write_some(path, content):
    with path.open("wb") as file:
      file.write(content[:999])
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

  before = files(bank)
  monkeypatch.setattr(pathlib.Path, "write_bytes", write_some)
  grow(bank, 55)
  assert files(bank) == before and "No space left" in bank.error and "ACE_TINY_CACHE" in caplog.text


def test_the_limit_takes_played_music_first_and_prepared_music_only_for_prepare(bank, tmp_path):
  clip = bank.clips(CALM)[0]
  sound = Sound(np.ones((50_000, 2), "f"), np.ones((9, 3), "f"), np.ones((9, 3), "f"))
  folder = ClipFolder(tmp_path, 650_000)  # room for three

  def write(key, prepared, into=folder, number=0):
    into.write(key, msgspec.structs.replace(clip, role=f"{key} {number}"), sound, prepared=prepared)
    os.utime(tmp_path / key, (ord(key), ord(key)))
    return "".join(sorted(path.parent.name for path in tmp_path.glob("*/*")))

  assert [write(key, key in "aef") for key in "abcdef"] == ["a", "ab", "abc", "acd", "ade", "aef"]
  with pytest.raises(OSError, match="limit"):
    write("g", False)
  (left_by_a_crash := tmp_path / "f" / ".1.scratch").touch()
  os.utime(left_by_a_crash, (0, 0))
  assert write("h", True) == "efh"

  def add(number):  # as another process would: it shares nothing but the files
    own = ClipFolder(tmp_path, 650_000)
    own.write("i", msgspec.structs.replace(clip, role=str(number)), sound, prepared=True)
    return all(found is None or np.allclose(found.pcm, 1) for found in map(own.read, own.clips("i")))

  with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(add, range(24)))
  assert 1 <= len(list(tmp_path.glob("*/*"))) <= 3


def test_what_another_process_adds_or_removes_is_seen(bank):
  gone = bank.clips(WILD)[0]
  next(path for path in files(bank) if gone.id in path.name).unlink()
  assert bank.read(gone) is None and len(bank.clips(WILD)) == 1
  grow(open_bank(WILD), 40)
  assert len(bank.clips(WILD)) == 2


def test_the_limit_as_people_type_it(monkeypatch):
  for text, expected in {"": 8e9, " 0.5 ": 5e8, "2GB": 2e9, "0": 0}.items():
    monkeypatch.setenv("ACE_TINY_BANK_GB", text)
    assert limit_bytes() == expected
  for text in ("-1", "nan", "inf", "lots", "1,5"):
    monkeypatch.setenv("ACE_TINY_BANK_GB", text)
    with pytest.raises(BadInput, match="number of gigabytes"):
      limit_bytes()


def test_play_leaves_more_of_the_disk_than_prepare_and_both_outlast_a_deleted_bank(bank, monkeypatch):
  clip, sound = (clip := bank.clips(CALM)[0]), bank.read(clip)
  shutil.rmtree(bank.folder.path)
  monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=90e9, free=8e9))
  assert bank.folder.write("key", clip, sound, prepared=True)
  with pytest.raises(OSError, match="9 GB"):
    bank.folder.write("key", clip, sound, prepared=False)
