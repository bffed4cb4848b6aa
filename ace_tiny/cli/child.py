"""Runs one command as a child process that ends with its parent. Its spec names a file that holds the arguments."""

import json
import sys
from pathlib import Path

from ace_tiny.cli.main import run
from ace_tiny.server.messages import CommandSpec
from ace_tiny.system.child_process import end_with_parent, read_spec

if __name__ == "__main__":
  spec = read_spec(CommandSpec, log_prefix="")  # The parent adds the prefix.
  end_with_parent()
  sys.exit(run(json.loads(Path(spec.arguments_file).read_bytes())))
