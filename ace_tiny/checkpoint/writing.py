from ace_tiny.checkpoint.safetensors_writer import Plan as Plan
from ace_tiny.checkpoint.safetensors_writer import new_folder as new_folder
from ace_tiny.checkpoint.safetensors_writer import write_tensors as write_tensors
from ace_tiny.checkpoint.safetensors_writer import writing_bar as writing_bar
