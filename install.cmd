@echo off
rem Double-click to install or update ace-tiny for this user, and open the Studio. See docs/how-to/install.md.
rem Usage: install.cmd [SOURCE [OPTIONS OF SERVE]]
rem SOURCE is a folder, a wheel or git+URL. The default is the folder that this file is in, or a wheel that lies there.
setlocal
set "FOLDER=%LOCALAPPDATA%\Programs\ace-tiny"
set "ITS_PYTHON=%FOLDER%\tools\ace-tiny\Scripts\python.exe"
set "SOURCE=%~1"
if not defined SOURCE if exist "%~dp0ace_tiny\__init__.py" set "SOURCE=%~dp0."
pushd "%~dp0"
if not defined SOURCE for %%W in (ace_tiny-*.whl) do set "SOURCE=%~dp0%%~nxW"
popd
if not defined SOURCE goto no_source
rem uv would take any other word for the name of a published package, which is not ours.
if "%SOURCE:~0,4%"=="git+" goto has_source
if not exist "%SOURCE%" goto no_source
for %%S in ("%SOURCE%") do set "SOURCE=%%~fS"
:has_source

rem All that uv writes stays in the folder, so that removing it leaves nothing behind.
set "UV_TOOL_DIR=%FOLDER%\tools"
set "UV_TOOL_BIN_DIR=%FOLDER%\bin"
set "UV_CACHE_DIR=%FOLDER%\cache"
set "UV_PYTHON_INSTALL_DIR=%FOLDER%\python"
set "UV_PYTHON_INSTALL_REGISTRY=0"
if not defined UV_PYTHON set "UV_PYTHON_PREFERENCE=only-managed"
if not defined UV_PYTHON set "UV_PYTHON=cpython-3.12-windows-x86_64-none"
if not exist "%FOLDER%" mkdir "%FOLDER%"

if not exist "%ITS_PYTHON%" goto is_idle
"%ITS_PYTHON%" -P -m ace_tiny.system.windows_install "%FOLDER%" --idle
if "%errorlevel%"=="3" goto stop
:is_idle

if not defined UV set "UV=%FOLDER%\uv.exe"
if exist "%UV%" goto has_uv
set "UV=%FOLDER%\uv.exe"
echo Downloading uv, which installs Python and the packages.
pushd "%FOLDER%"
"%SystemRoot%\System32\curl.exe" -fL -o uv.zip https://github.com/astral-sh/uv/releases/latest/download/uv-x86_64-pc-windows-msvc.zip
if errorlevel 1 goto failed
"%SystemRoot%\System32\tar.exe" -xf uv.zip uv.exe
if errorlevel 1 goto failed
del uv.zip
popd
:has_uv

echo Installing ace-tiny from "%SOURCE%" into "%FOLDER%".
set "PATH=%UV_TOOL_BIN_DIR%;%PATH%"
"%UV%" tool install --reinstall-package ace-tiny "%SOURCE%"
if errorlevel 1 goto failed
"%ITS_PYTHON%" -P -m ace_tiny.system.windows_install "%FOLDER%"
if errorlevel 1 goto failed
echo Installed. The Start menu has ace-tiny Studio, and Settings, Apps removes it. Close this window to stop the Studio.
call "%FOLDER%\studio.cmd" %2 %3 %4 %5 %6 %7 %8 %9
exit /b

:no_source
echo There is nothing to install. Extract the whole archive and run install.cmd there, or give it a folder, a wheel or git+URL.
goto stop
:failed
echo The installation failed for the reason above. Check the connection and the free space, and run this again.
:stop
pause
exit /b 1
