name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.13
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  # These jobs have not run yet. Arm has been tested only under emulation, by `make arm`.
  arm:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    needs: bits
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: bits
      - run: make .venv/has-test
      - run: .venv/bin/python tools/same_bits.py compare x86.bits
      - run: make quick test

  bits:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make .venv/has-test
      - run: .venv/bin/python tools/same_bits.py record x86.bits
      - uses: actions/upload-artifact@v4
        with:
          name: bits
          path: x86.bits
