from ace_tiny.kernels.quantization import BFLOAT16 as BFLOAT16
from ace_tiny.kernels.quantization import HALF_INFINITY_BITS as HALF_INFINITY_BITS
from ace_tiny.kernels.quantization import SLICE_VALUES as SLICE_VALUES
from ace_tiny.kernels.quantization import Array as Array
from ace_tiny.kernels.quantization import Storage as Storage
from ace_tiny.kernels.quantization import int8_levels as int8_levels
