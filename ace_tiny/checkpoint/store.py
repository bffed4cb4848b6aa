from ace_tiny.checkpoint.tensors import FLOAT_TYPES as FLOAT_TYPES
from ace_tiny.checkpoint.tensors import TYPES as TYPES
from ace_tiny.checkpoint.tensors import TensorEntry as TensorEntry
from ace_tiny.checkpoint.tensors import WeightStore as WeightStore
