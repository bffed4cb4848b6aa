"""Divides a matmul into jobs for the thread pool: blocks of its rows times shares of its outputs."""

import functools
from typing import NamedTuple

from ace_tiny.kernels.quantization import ceil_div

MIN_BLOCK_ROWS = 96  # Under this, the weights cannot come from memory as fast as they are used.
STAGING_OUTPUTS = 32  # Each job stages its rows, which costs as much as this many outputs.
MAX_ROUNDS = 8


class Split(NamedTuple):
  """How a matmul is divided."""

  block_rows: int
  blocks: int
  shares: int


def target_jobs(threads: int) -> int:
  """Enough jobs that a slow core holds nobody up for long. Only processors with many cores have efficiency cores."""
  return threads * (2 if threads <= 4 else 4)


@functools.cache
def split(rows: int, tile_rows: int, max_rows: int, panels: int, panel_outputs: int, threads: int) -> Split:
  """The split that should end soonest, of those with `target_jobs` jobs or as near to it as the sizes allow."""
  fewest_blocks = ceil_div(rows, max_rows)
  heights = {ceil_div(rows, blocks * tile_rows) * tile_rows for blocks in range(fewest_blocks, fewest_blocks + 4 * threads)}
  splits = [
    Split(height, ceil_div(rows, height), shares)
    for height in sorted(heights, reverse=True)
    for shares in range(1, min(panels, MAX_ROUNDS * threads) + 1)
  ]

  def cost(option: Split) -> float:
    jobs = option.blocks * option.shares
    outputs = ceil_div(panels, option.shares) * panel_outputs
    job = max(option.block_rows, min(rows, MIN_BLOCK_ROWS)) * outputs + option.block_rows * STAGING_OUTPUTS
    lateness = max(0.0, 1 - jobs / target_jobs(threads))  # of a slow core's last job
    return job * (ceil_div(jobs, threads) + lateness)

  return min(splits, key=cost)
