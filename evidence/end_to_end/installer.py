"""Runs install.cmd twice, and removes what it installed. It acts on this user's account, so only Wine runs it."""

import os
import platform
import sys
from pathlib import Path

from ace_tiny.errors import BadInput
from evidence.end_to_end.steps import POCKET, run_a_job
from evidence.end_to_end.terminal import Terminal, await_end, require, until

# Stands in for a browser, and notes what it was asked to open.
BROWSER = "import pathlib, sys; pathlib.Path(sys.argv[1]).write_text(sys.argv[2])"


class Installer:
  """`script` is an install.cmd with a wheel beside it."""

  def __init__(self, script: Path):
    if platform.system() != "Windows":
      raise BadInput("install.cmd is for Windows. Run tools/wine.")
    self._script = script
    self._folder = Path(os.environ["LOCALAPPDATA"], "Programs", "ace-tiny")
    self._menu = Path(os.environ["APPDATA"], "Microsoft", "Windows", "Start Menu", "Programs", "ace-tiny")
    os.environ.pop("PYTHONPATH", None)  # or the commands would run this checkout, and not the wheel
    if (self._folder / "bin").exists():
      raise BadInput(f"ace-tiny is installed in {self._folder}, and this check would remove it. Use another account.")

  @property
  def ace_tiny(self) -> list[str]:
    return [str(self._folder / "bin" / "ace-tiny.exe")]

  def install(self, terminal: Terminal) -> str:
    opened, browser = terminal.folder / "opened.txt", terminal.folder / "browser.py"
    opened.unlink(missing_ok=True)
    browser.write_text(BROWSER, encoding="utf-8")
    env = {"BROWSER": " ".join(f'"{Path(part).as_posix()}"' for part in (sys.executable, browser, opened)) + " %s"}
    shell = _shell(terminal)
    with shell.start(self._script, "", "--port", "0", *POCKET, env=env) as studio:
      url = run_a_job(studio, terminal.folder)
      require(until(lambda: opened.exists() and opened.read_text(encoding="utf-8"), "a browser", 120) == url, "the Studio")
      with shell.start(self._script) as again:
        require(b"is running" in again.finish(exit_codes=(1,)), "no update while it runs")
      family = studio.family()
      studio.press_ctrl_c()
      await_end(family)
    require((self._menu / "ace-tiny Studio.lnk").exists(), "a shortcut in the Start menu")
    return "from a wheel, to a job in the Studio"

  def update(self, terminal: Terminal) -> str:
    """A file of the installed package is taken away, and must come back."""
    [marker] = self._folder.glob("tools/*/Lib/site-packages/ace_tiny/py.typed")
    marker.unlink()
    self.install(terminal)
    require(marker.exists(), "the package to be installed again")
    return "the package was installed again"

  def uninstall(self, terminal: Terminal) -> str:
    library = Path(os.environ["LOCALAPPDATA"], "ace-tiny", "library")
    library.mkdir(exist_ok=True)
    _shell(terminal).run(self._folder / "uninstall.cmd")
    until(lambda: not self._folder.exists() and not self._menu.exists(), "the program and its shortcuts to be gone")
    require(library.exists(), "the library to stay")
    return "the program is gone, and the library stays"


def _shell(terminal: Terminal) -> Terminal:
  return Terminal([os.environ["COMSPEC"], "/c", "call"], terminal.folder)
