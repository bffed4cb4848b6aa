import subprocess
import sys

STOPPED_IN_AN_IMPORT = """
import signal
from ace_tiny.system.signals import exit_on_sigterm

class Attribute:
  def __set_name__(self, owner, name):
    signal.raise_signal(signal.SIGTERM)

exit_on_sigterm()
try:
  class Imported:
    attribute = Attribute()
  print("went on")
finally:
  print("cleaned up")
"""


def test_a_stop_while_a_class_is_being_defined_cleans_up_and_leaves_no_traceback():
  ended = subprocess.run([sys.executable, "-c", STOPPED_IN_AN_IMPORT], capture_output=True, text=True)
  assert (ended.stdout, ended.stderr) == ("cleaned up\n", "")
