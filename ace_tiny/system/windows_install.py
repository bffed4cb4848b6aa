"""The part of install.cmd that needs Python: the Start menu's shortcuts, the entry in Settings, and the script that removes all.

`python -m ace_tiny.system.windows_install FOLDER` registers the copy in FOLDER. `--idle` only fails if that is running, and
`--remove` then also removes all that lies outside it.
"""

import contextlib
import os
import shutil
import sys
import winreg
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs
import pythoncom
from win32comext.shell import shell

from ace_tiny.system.streams import set_up_console

assert sys.platform == "win32"  # so that mypy skips the rest on other systems

IS_RUNNING = 3  # the exit code, which the scripts test
UNINSTALL_KEY = r"Software\Microsoft\Windows\CurrentVersion\Uninstall\ace-tiny"
START_MENU = r"%APPDATA%\Microsoft\Windows\Start Menu\Programs\ace-tiny"

# The scripts name no folder of this machine, so they are ASCII, which cmd.exe reads alike in every code page.
SCRIPTS = {
  "studio.cmd": r"""
cd /d "%LOCALAPPDATA%\ace-tiny"
"%~dp0bin\ace-tiny.exe" serve --open %*
if errorlevel 1 pause
""",
  "prompt.cmd": r"""
set "PATH=%~dp0bin;%PATH%"
cd /d "%USERPROFILE%"
"%COMSPEC%" /k ace-tiny --help
""",
  "uninstall.cmd": rf"""
cd /d "%TEMP%"
"%~dp0tools\ace-tiny\Scripts\python.exe" -P -m ace_tiny.system.windows_install "%~dp0." --remove
if "%errorlevel%"=="{IS_RUNNING}" goto running
rem In another process, since the folder cannot go while this file is open.
start "" /b "%COMSPEC%" /c rmdir /s /q "%LOCALAPPDATA%\Programs\ace-tiny" & exit 0
:running
pause
exit /b 1
""",
}
SHORTCUTS = {"ace-tiny Studio": "studio.cmd", "ace-tiny Prompt": "prompt.cmd"}


def register(folder: Path) -> None:
  for name, script in SCRIPTS.items():
    (folder / name).write_text(f"@echo off{script}", encoding="ascii", newline="\r\n")
  platformdirs.user_data_path("ace-tiny", False).mkdir(parents=True, exist_ok=True)

  entry = {
    "DisplayName": "ace-tiny",
    "DisplayVersion": version("ace-tiny"),
    "InstallLocation": str(folder),
    "UninstallString": f'"{folder / "uninstall.cmd"}"',
  }
  with winreg.CreateKey(winreg.HKEY_CURRENT_USER, UNINSTALL_KEY) as key:
    for name, value in entry.items():
      winreg.SetValueEx(key, name, 0, winreg.REG_SZ, value)

  menu = Path(os.path.expandvars(START_MENU))
  menu.mkdir(parents=True, exist_ok=True)
  for name, script in SHORTCUTS.items():
    link: Any = pythoncom.CoCreateInstance(shell.CLSID_ShellLink, None, pythoncom.CLSCTX_INPROC_SERVER, shell.IID_IShellLink)
    link.SetPath(str(folder / script))
    link.QueryInterface(pythoncom.IID_IPersistFile).Save(str(menu / f"{name}.lnk"), 0)


def unregister() -> None:
  """Of the usual cache only the bank stays, which took hours to compose. A folder elsewhere is the user's own."""
  with contextlib.suppress(FileNotFoundError):
    winreg.DeleteKey(winreg.HKEY_CURRENT_USER, UNINSTALL_KEY)
  shutil.rmtree(os.path.expandvars(START_MENU), ignore_errors=True)
  cache = platformdirs.user_cache_path("ace-tiny", False)
  is_link = cache.resolve().parent != cache.parent.resolve()  # A junction to another disk may lead to more than the cache.
  for part in () if is_link else cache.glob("*"):
    if part.name != "bank":
      shutil.rmtree(part, ignore_errors=True)
  print(f"Removing ace-tiny and its models. Your music and adapters stay in {platformdirs.user_data_path('ace-tiny', False)}.")


def is_running(folder: Path) -> bool:
  """Windows lets nobody write to a program that is running. It could then neither replace nor remove all of the folder."""
  for program in (folder / "bin" / "ace-tiny.exe", folder / "tools" / "ace-tiny" / "Scripts" / "ace-tiny.exe"):
    try:
      program.open("r+b").close()
    except PermissionError:
      return True
    except FileNotFoundError:
      continue
  return False


if __name__ == "__main__":
  set_up_console()
  installed = Path(sys.argv[1]).resolve()
  if not sys.argv[2:]:
    register(installed)
  elif is_running(installed):
    print("ace-tiny is running. Close its windows, and try again.")
    sys.exit(IS_RUNNING)
  elif sys.argv[2:] == ["--remove"]:
    unregister()
