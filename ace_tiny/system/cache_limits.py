"""The caches of results that can be computed again: what each holds, how large it may grow, and trimming it.

Only files with a name that ace-tiny gives are counted or deleted, since ACE_TINY_CACHE may be a folder with other things in it.
"""

import contextlib
import functools
import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ace_tiny.system.files import cache_folder
from ace_tiny.system.locks import Lock

KEY = "[0-9a-f]{32}"
VERDICT = r"[^/]+-[0-9a-f]{12}(\.variants|\.trial|\.variants-trial)?"  # with the record of a trial that crashed
MB, GB = 10**6, 10**9
TRIMS = 16  # A process trims a cache at its first write, and then this many times while it writes the limit's worth.


class Cache(NamedTuple):
  """One kind of cached file."""

  folder: str
  files: str  # a pattern for their paths in it
  max_bytes: int | None  # None where the bank keeps a limit of its own
  holds: str


class CachedFile(NamedTuple):
  """One file of a cache. They sort from the least recently used."""

  used_s: float
  size_bytes: int
  path: Path


CACHES = {
  "kernels": Cache("kernels", rf"[^/]+/{KEY}|[^/]+\.db(-wal|-shm)?", 1 * GB, "compiled kernels"),
  "verdicts": Cache("verdicts", VERDICT, 1 * MB, "whether the tuned kernels are right on a device"),
  "speeds": Cache("speeds", KEY, 1 * MB, "predicted speeds"),
  "trials": Cache("trials", KEY, 1 * MB, "which precisions are accurate enough"),
  "selfcheck": Cache("selfcheck", KEY, 1 * MB, "checks of the published weights"),
  "calibration": Cache("calibration", rf"{KEY}\.v\d+", 100 * MB, "INT8 calibrations"),
  "conditions": Cache("conditions", KEY, 400 * MB, "encoded captions, lyrics and timbres"),
  "openings": Cache("openings", KEY, 200 * MB, "what plays while a model loads"),
  "training": Cache("training", KEY, 20 * GB, "clips encoded for training"),
  "references": Cache("references", KEY, 100 * MB, "the benchmarks' FP32 results"),
  "cases": Cache("cases", rf"{KEY}/(\w+\.safetensors|requests\.json)", 2 * GB, "the gates' cases"),
  "bank": Cache("bank", r"[0-9a-f]+/[0-9a-f]+\.played\.safetensors", None, "what `play` banked, up to ACE_TINY_BANK_GB"),
  "prepared": Cache("bank", r"[0-9a-f]+/[0-9a-f]+\.prepared\.safetensors", None, "music that you composed with `prepare`"),
}

_written_bytes = Counter[Path]()  # since this process last trimmed each folder


def files_in(name: str) -> list[CachedFile]:
  root, pattern = cache_folder(CACHES[name].folder), re.compile(CACHES[name].files)
  found = []
  for folder, _, names in os.walk(root):  # It follows no link.
    for path in (Path(folder, each) for each in names):
      if pattern.fullmatch(path.relative_to(root).as_posix()):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
          status = path.lstat()
          found.append(CachedFile(status.st_mtime, status.st_size, path))
  return sorted(found)


def trim(name: str, max_bytes: int) -> int:
  """Delete the least recently used files down to `max_bytes`, and return the bytes freed.

  If a process holds the cache, it raises BlockingIOError. Folders stay, since running processes write in them.
  """
  with Lock(cache_folder(CACHES[name].folder), wait=False):
    files = files_in(name)
    total_bytes, freed_bytes = sum(file.size_bytes for file in files), 0
    for file in files:
      if max_bytes and total_bytes - freed_bytes <= max_bytes:
        break
      with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows deletes no open file.
        file.path.unlink()
        freed_bytes += file.size_bytes
    return freed_bytes


def keep_within_limit(name: str) -> None:
  if max_bytes := CACHES[name].max_bytes:
    with contextlib.suppress(OSError):
      trim(name, max_bytes)


def note_written(path: Path, size_bytes: int) -> None:
  """Count a new entry towards the limit of the cache that it is in, if it is in one."""
  for folder in path.parents[:2]:
    if (cache := CACHES.get(folder.name)) and cache.max_bytes and folder == cache_folder(cache.folder):
      is_first = folder not in _written_bytes
      _written_bytes[folder] += size_bytes
      if is_first or _written_bytes[folder] * TRIMS > cache.max_bytes:
        _written_bytes[folder] = 0
        keep_within_limit(folder.name)


def held_folder(name: str) -> Path:
  """The folder of a cache whose entries this process cannot do without. Until it ends, nobody trims or clears that cache."""
  folder = cache_folder(name)
  _hold(folder)
  return folder


@functools.cache
def _hold(folder: Path) -> Lock:
  keep_within_limit(folder.name)
  return Lock(folder, shared=True)
