"""The CPU device's memory: huge pages for large buffers, and one scratch area that all captured graphs share."""

import contextlib
import mmap
import sys
import weakref

from tinygrad import helpers
from tinygrad.device import Buffer, BufferSpec
from tinygrad.runtime.ops_cpu import CPUAllocator
from tinygrad.runtime.support.hcq import HCQBuffer, MMIOInterface

HUGE_PAGE_BYTES = 2 << 20
SHARED_BYTES = 256 << 20  # A graph that needs more scratch has its own, which goes when it does.

_allocate_shared = CPUAllocator._alloc


def _private_pages(size: int) -> mmap.mmap:
  if sys.platform == "win32":
    return mmap.mmap(-1, size)
  pages = mmap.mmap(-1, size, mmap.MAP_ANON | mmap.MAP_PRIVATE)
  if sys.platform == "linux":
    with contextlib.suppress(OSError):  # Not every kernel is built with them.
      pages.madvise(mmap.MADV_HUGEPAGE)
  return pages


def allocate_on_cpu(self: CPUAllocator, size: int, options: BufferSpec) -> HCQBuffer:
  """Private memory can have huge pages, which tinygrad's shared memory cannot. They halve the time to load a model."""
  if options.external_ptr is not None or size < HUGE_PAGE_BYTES or sys.platform != "linux":
    return _allocate_shared(self, size, options)
  pages = _private_pages(size)
  address = helpers.mv_address(pages)
  return HCQBuffer(address, size, meta=pages, view=MMIOInterface(address, size, fmt="B"), owner=self.dev)


class SharedScratch:
  """Address space, of which only as much as the largest graph uses ever becomes memory. That much counts as allocated."""

  def __init__(self) -> None:
    self.pages = _private_pages(SHARED_BYTES)
    self.used_bytes = 0

  def __del__(self) -> None:
    self.count(0)

  def count(self, used_bytes: int) -> None:
    helpers.GlobalCounters.mem_used_per_device["CPU"] += used_bytes - self.used_bytes
    self.used_bytes = used_bytes


_users: weakref.WeakKeyDictionary[Buffer, SharedScratch] = weakref.WeakKeyDictionary()  # It lives as long as any of them.


def share_scratch(*arenas: Buffer) -> None:
  """Allocate all of a graph's scratch buffers in the shared area. Graphs run one at a time, and keep nothing there between runs.

  tinygrad gives what a graph copies a buffer of its own, which is in use together with the other, so they lie side by side.
  """
  offset = 0
  for arena in arenas:
    if arena.device == "CPU" and offset + arena.nbytes <= SHARED_BYTES:
      scratch = _users[arena] = next(iter(_users.values()), None) or SharedScratch()
      arena.allocate(external_ptr=helpers.mv_address(scratch.pages) + offset)
      offset += arena.nbytes
      scratch.count(max(scratch.used_bytes, offset))
