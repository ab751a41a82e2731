name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        command: [bash .ci/run, make test-oldest, make test-sweeps, make test-families, make test-distributed, make test-engines]
        include:
          - os: macos-latest
            command: make test-quick
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.command == 'make test-engines'
      - run: git clone --depth 1 --branch b9222 https://github.com/ggml-org/llama.cpp "$RUNNER_TEMP/llama.cpp"
        if: matrix.command == 'make test-engines'
      - run: LLAMA_CPP_DIR="$RUNNER_TEMP/llama.cpp" ${{ matrix.command }}
