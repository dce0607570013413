name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, test, sanitize, check-install]
        include:
          - target: test-arm
            packages: g++-aarch64-linux-gnu clang qemu-user
          - target: test-windows
            packages: g++-mingw-w64-x86-64-win32 clang wine wine64
    env:
      # These runners have no GPU, and PyPI's build of PyTorch brings gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - if: matrix.packages
        run: sudo apt-get update && sudo apt-get install --no-install-recommends ${{ matrix.packages }}
      - run: make ${{ matrix.target }}
