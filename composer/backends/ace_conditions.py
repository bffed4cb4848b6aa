from composer.backends.ace import Conditions as Conditions  # TEMPORARY
