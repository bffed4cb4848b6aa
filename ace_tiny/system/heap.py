"""Tunes glibc's malloc, so that the resident memory of a long run does not creep up."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
OWN_MAPPING_BYTES = 2 << 20  # less than the shortest section
SPARE_BYTES = 4 << 20


def limit_heap_growth() -> None:
  """Return each large block to the system when it is freed.

  glibc would keep freed sections on its heap, which then creeps up by 11 MB at a time as their lengths vary.
  """
  if platform.libc_ver()[0] == "glibc":
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
    mallopt(M_TRIM_THRESHOLD, SPARE_BYTES)
