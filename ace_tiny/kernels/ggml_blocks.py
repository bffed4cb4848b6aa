from ace_tiny.kernels.quantization import FORMATS as FORMATS
from ace_tiny.kernels.quantization import BlockFormat as BlockFormat
from ace_tiny.kernels.quantization import Blocks as Blocks
