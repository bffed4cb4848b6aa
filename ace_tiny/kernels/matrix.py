from ace_tiny.kernels.plain import HALF_MAX as HALF_MAX
from ace_tiny.kernels.plain import Fusion as Fusion
from ace_tiny.kernels.plain import Matrix as Matrix
from ace_tiny.kernels.plain import Snake as Snake
