name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, test: tools/test, python: .venv/bin/python }
          - { os: macos-latest, test: tools/test, python: .venv/bin/python }
          - { os: windows-latest, test: tools\test.cmd, python: .venv\Scripts\python.exe }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      PYTHON: python
      DEV: CPU # A hosted Mac's Metal device is virtual, and one process owns a GPU at a time.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install PortAudio
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes libportaudio2
      - name: Lint, types and tests
        run: ${{ matrix.test }}
      - name: Every command, as a user runs it
        if: ${{ !cancelled() }}
        run: ${{ matrix.python }} -m evidence.end_to_end
