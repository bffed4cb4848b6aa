@echo off
rem Usage: tools\test [PYTEST ARGS]
rem With no arguments, every check: lint, format, types, import layers and tests. With some, only pytest.
setlocal
call "%~dp0setup.cmd" test
if errorlevel 1 exit /b 1
set "PATH=%~dp0..\.venv\Scripts;%PATH%"
rem The tests read and write their files as UTF-8.
set "PYTHONUTF8=1"
if "%~1"=="" goto all
pytest %*
exit /b %errorlevel%

:all
cd /d "%~dp0.."
ruff check
if errorlevel 1 exit /b 1
ruff format --check
if errorlevel 1 exit /b 1
mypy
if errorlevel 1 exit /b 1
lint-imports
if errorlevel 1 exit /b 1
set "OPENBLAS_NUM_THREADS=1"
pytest --numprocesses auto
exit /b %errorlevel%
