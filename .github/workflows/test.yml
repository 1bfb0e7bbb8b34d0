# The platforms that we cannot test ourselves. This has passed actionlint, but has never run.
name: test

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # without CUDA's gigabytes
  PYTHONUTF8: "1"

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y clang lld qemu-user
      - run: .ci/run

  others:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1 # torch.compile needs cl on the path
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - run: python -m nonlin info
      - run: python -m pytest -n auto --dist worksteal
      - if: ${{ !cancelled() }}
        run: python -m nonlin bench
