@echo off
rem Usage: tools\run ARGS
rem Runs `ace-tiny ARGS` from this checkout, in the caller's working directory.
call "%~dp0setup.cmd"
if errorlevel 1 exit /b 1
"%~dp0..\.venv\Scripts\ace-tiny.exe" %*
