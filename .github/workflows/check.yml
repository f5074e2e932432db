name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency: # A new push ends the run for the one before it.
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The upgrade test checks out the last release.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes mesa-vulkan-drivers
      - run: tools/check

  # These machines have no GPU to speak of, so they run the commands and the cpu device.
  cpu:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --editable ".[dev]"
      - run: python -m pytest -m "not slow" -k "not gpu" --ignore tests/nn --numprocesses auto --dist loadfile
      # These count as slow, but code pages and closed pipes are where systems differ most.
      - run: python -m pytest tests/cli/test_terminal.py
