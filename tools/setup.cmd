@echo off
rem Usage: tools\setup [EXTRA]
rem Installs the project into .venv, with one of its extras if named, unless pyproject.toml has not changed since.
rem It prints to stderr and reads nothing, since the caller's stdin and stdout may carry audio or JSON.
setlocal
cd /d "%~dp0.."
set "PROJECT=."
if not "%~1"=="" set "PROJECT=.[%~1]"
set "STAMP=.venv\installed-%~1"
if exist .venv\Scripts\python.exe goto has_venv

if not defined PYTHON set "PYTHON=py"
"%PYTHON%" -c "import sys; sys.exit(sys.version_info < (3, 11))" <nul >nul 2>nul
if errorlevel 1 set "PYTHON=python"
"%PYTHON%" -c "import sys; sys.exit(sys.version_info < (3, 11))" <nul >nul 2>nul
if errorlevel 1 goto no_python
"%PYTHON%" -m venv .venv <nul 1>&2
if errorlevel 1 exit /b 1

:has_venv
.venv\Scripts\python.exe -c "import filecmp, sys; sys.exit(not filecmp.cmpfiles('.', sys.argv[1], ['pyproject.toml'], False)[0])" "%STAMP%" <nul
if not errorlevel 1 exit /b 0
echo Installing ace-tiny into "%CD%\.venv", once. 1>&2
.venv\Scripts\python.exe -m pip install --quiet --disable-pip-version-check --editable "%PROJECT%" <nul 1>&2
if errorlevel 1 exit /b 1
if "%~1"=="test" .venv\Scripts\python.exe -m playwright install chromium <nul 1>&2
if not exist "%STAMP%" mkdir "%STAMP%"
copy /y pyproject.toml "%STAMP%" >nul
exit /b 0

:no_python
echo ace-tiny needs Python 3.11 or later. Install it, or name it in PYTHON. 1>&2
exit /b 1
