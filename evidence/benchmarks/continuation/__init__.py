"""`ace-tiny bench`: the speed and memory of a continuation and of its parts, alone or against diffusers."""
