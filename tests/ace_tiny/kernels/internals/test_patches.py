"""The short cuts give what tinygrad's own functions give."""

import pytest
from tinygrad import UOp, dtypes
from tinygrad.uop.ops import shape_to_shape_arg

from ace_tiny.kernels.internals import patches

ROW = UOp.variable("row", 0, 8)


@pytest.mark.parametrize("shape", [(), (3,), (0, 0), (1, 5, 5), (ROW + 1 + 1, 4)])
def test_a_shape_is_simplified_as_before(shape):
  sizes = UOp.sink(shape_to_shape_arg(shape))
  assert patches._simplify_unless_constant(sizes) is patches._simplify(sizes, False)


@pytest.mark.parametrize("stored", [dtypes.int8, dtypes.half])
@pytest.mark.parametrize(("start", "size"), [(0, 64), (256, 4), (512, 512), (4 * ROW, 64)])
def test_a_view_has_the_same_buffer_and_offset(stored, start, size):
  view = UOp.new_buffer("CPU", 1024, stored).shrink(((start, start + size),)).bitcast(dtypes.float)
  assert patches._planned_view_or_other(view) == patches._contiguous_view(view)
