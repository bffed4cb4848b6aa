"""The calls into Windows that the rest of this package needs. Only Windows imports this, and each failure is an OSError."""

import contextlib
import ctypes
import errno
import functools
import msvcrt
import os
import sys
import winreg
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import pywintypes
import win32api
import win32con
import win32file
import win32job
import win32security
import winerror

assert sys.platform == "win32"  # so that mypy skips the rest on other systems

# They can read any file anyway: the system, the administrators, and the two names for a file's owner.
TRUSTED_SIDS = ("S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4")
ALL_BYTES = 0xFFFFFFFF, 0x7FFFFFFF  # a lock's length, as its low and high halves
ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4
PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
PROCESSOR_FEATURES = {"avx2": 40, "avx512f": 41}  # IsProcessorFeaturePresent's numbers
DISPLAY_CLASS_KEY = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
  try:
    yield
  except pywintypes.error as error:
    raise OSError(None, error.strerror.rstrip("."), None, error.winerror) from error


class Job:
  """A process and all that it starts, as a process group is on POSIX."""

  def __init__(self, pid: int, *, ends_with_this_process: bool):
    with _as_os_error():
      self._handle = cast(int, win32job.CreateJobObject(None, ""))
      if ends_with_this_process:
        limits = win32job.QueryInformationJobObject(self._handle, win32job.JobObjectExtendedLimitInformation)
        limits["BasicLimitInformation"]["LimitFlags"] |= win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        win32job.SetInformationJobObject(self._handle, win32job.JobObjectExtendedLimitInformation, limits)
      process = win32api.OpenProcess(win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE, False, pid)
      win32job.AssignProcessToJobObject(self._handle, process)

  def kill(self, exit_code: int) -> None:
    with _as_os_error():
      win32job.TerminateJobObject(self._handle, exit_code)


def on_console_event(handler: Callable[[int], bool]) -> None:
  """Windows calls the handler on a new thread, for Ctrl-C, Ctrl-Break and a closing console. False passes the event on."""
  with _as_os_error():
    win32api.SetConsoleCtrlHandler(handler, True)


def enable_escape_codes(descriptor: int) -> None:
  """The classic console prints them as text until it is asked. A file or a pipe is left alone."""
  handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_uint32()
  if kernel32.GetConsoleMode(handle, ctypes.byref(mode)):
    kernel32.SetConsoleMode(handle, mode.value | ENABLE_VIRTUAL_TERMINAL_PROCESSING)


def lock(descriptor: int, *, shared: bool, wait: bool) -> None:
  """Lock a whole file, which conflicts with a lock on any part of it. Raises BlockingIOError rather than wait."""
  flags = (0 if shared else win32con.LOCKFILE_EXCLUSIVE_LOCK) | (0 if wait else win32con.LOCKFILE_FAIL_IMMEDIATELY)
  try:
    with _as_os_error():
      win32file.LockFileEx(msvcrt.get_osfhandle(descriptor), flags, *ALL_BYTES, pywintypes.OVERLAPPED())
  except OSError as error:
    if error.winerror == winerror.ERROR_LOCK_VIOLATION:
      raise BlockingIOError(errno.EAGAIN, error.strerror) from error
    raise


def unlock(descriptor: int) -> None:
  """Where the descriptor holds both kinds of lock, the exclusive one goes first."""
  with _as_os_error():
    win32file.UnlockFileEx(msvcrt.get_osfhandle(descriptor), *ALL_BYTES, pywintypes.OVERLAPPED())


@functools.cache
def user_sid() -> str:
  token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32security.TOKEN_QUERY)
  return str(win32security.ConvertSidToStringSid(win32security.GetTokenInformation(token, win32security.TokenUser)[0]))


def _for_user_alone(inheritance: str = "") -> Any:
  """Security attributes that give the user and the system full access, and inherit nothing from the folder above."""
  rules = "".join(f"(A;{inheritance};FA;;;{sid})" for sid in (user_sid(), "SY"))
  attributes: Any = pywintypes.SECURITY_ATTRIBUTES()
  attributes.bInheritHandle = False
  attributes.SECURITY_DESCRIPTOR = win32security.ConvertStringSecurityDescriptorToSecurityDescriptor(
    f"O:{user_sid()}D:P{rules}", win32security.SDDL_REVISION_1
  )
  return attributes


def make_private_folder(folder: Path) -> None:
  with _as_os_error():
    win32file.CreateDirectoryW(str(folder), _for_user_alone("OICI"))


def create_private_file(path: Path) -> int:
  """The descriptor of a new file, open for writing."""
  with _as_os_error():
    handle = win32file.CreateFileW(str(path), win32con.GENERIC_WRITE, 0, _for_user_alone(), win32con.CREATE_NEW, 0)
  return msvcrt.open_osfhandle(int(cast(Any, handle).Detach()), os.O_WRONLY | os.O_NOINHERIT)


def is_private(path: Path) -> bool:
  """Whether no other user owns it or is allowed anything."""
  wanted = win32security.OWNER_SECURITY_INFORMATION | win32security.DACL_SECURITY_INFORMATION
  with _as_os_error():
    security: Any = win32security.GetFileSecurity(str(path), wanted)
  if (rules := security.GetSecurityDescriptorDacl()) is None:  # Everyone may do anything, as on a FAT disk.
    return False
  entries = map(rules.GetAce, range(rules.GetAceCount()))
  allowed = [entry[-1] for entry in entries if entry[0][0] != win32security.ACCESS_DENIED_ACE_TYPE]
  sids = map(win32security.ConvertSidToStringSid, (security.GetSecurityDescriptorOwner(), *allowed))
  return set(sids) <= {user_sid(), *TRUSTED_SIDS}


def processor() -> tuple[str, str]:
  """The processor's name, and its family, model and features."""
  with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, PROCESSOR_KEY) as key:
    name, model = (winreg.QueryValueEx(key, value)[0].strip() for value in ("ProcessorNameString", "Identifier"))
  features = (flag for flag, number in PROCESSOR_FEATURES.items() if kernel32.IsProcessorFeaturePresent(number))
  return name, " ".join([model, *features])


def wine_version() -> str | None:
  if (version := getattr(ctypes.CDLL("ntdll"), "wine_get_version", None)) is None:
    return None
  version.restype = ctypes.c_char_p
  return f"Wine {version().decode()}"


def graphics_drivers() -> list[str]:
  """The name and the driver's version of each graphics card."""
  drivers = []
  with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, DISPLAY_CLASS_KEY) as cards:
    for index in range(winreg.QueryInfoKey(cards)[0]):
      with contextlib.suppress(OSError), winreg.OpenKey(cards, winreg.EnumKey(cards, index)) as card:  # Not all are cards.
        drivers.append(" ".join(winreg.QueryValueEx(card, value)[0] for value in ("DriverDesc", "DriverVersion")))
  return drivers


class Fiber:
  """A stack on which any thread may run a C function. That never returns: it switches back to the fiber in `caller`."""

  def __init__(self, function: int, argument: int, caller: ctypes.c_void_p, stack_bytes: int):
    kernel32.CreateFiberEx.restype = kernel32.ConvertThreadToFiber.restype = ctypes.c_void_p
    sizes = ctypes.c_size_t(0), ctypes.c_size_t(stack_bytes)
    self._fiber = ctypes.c_void_p(kernel32.CreateFiberEx(*sizes, 0, ctypes.c_void_p(function), ctypes.c_void_p(argument)))
    if not self._fiber:
      raise ctypes.WinError(ctypes.get_last_error())
    self._caller = caller

  def run(self) -> None:
    """Go on with the function, until it switches back."""
    self._caller.value = kernel32.ConvertThreadToFiber(None)
    if not self._caller:
      raise ctypes.WinError(ctypes.get_last_error())
    try:
      kernel32.SwitchToFiber(self._fiber)
    finally:
      kernel32.ConvertFiberToThread()
