"""What the GPU path compiles to, counted without a card, and the limits on those counts."""

MAX_STEP_KERNELS, MAX_CONTINUATION_KERNELS = 340, 3200
MAX_ATTENTION_REGISTERS = 232  # of 255, so that another version of a compiler does not spill it
MAX_INT8_INSTRUCTIONS = 200  # other vector instructions, beside 64 on the tensor cores
