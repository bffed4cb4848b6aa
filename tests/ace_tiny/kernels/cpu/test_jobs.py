"""Dividing a matmul among threads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ace_tiny.kernels.cpu.jobs import split


@given(rows=st.integers(1, 20_000), tiles=st.integers(1, 40), panels=st.integers(1, 200), threads=st.integers(1, 16))
def test_the_blocks_cover_the_rows_in_whole_tiles_and_fit_the_stack(rows, tiles, panels, threads):
  block_rows, blocks, shares = split(rows, 6, 6 * tiles, panels, 64, threads)
  assert block_rows % 6 == 0 and block_rows <= 6 * tiles and 1 <= shares <= panels
  assert (blocks - 1) * block_rows < rows <= blocks * block_rows


@pytest.mark.parametrize("threads", [2, 4, 6, 8, 12, 16])
@pytest.mark.parametrize("panels", [32, 64, 192])
def test_the_dits_matmuls_keep_every_thread_busy(threads, panels):
  block_rows, blocks, shares = split(600, 6, 126, panels, 64, threads)
  rounds = -(-blocks * shares // threads)
  assert rounds >= 2 and 600 * panels / (threads * rounds * block_rows * -(-panels // shares)) > 0.85
