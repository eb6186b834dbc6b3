name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule: # New releases of Transformers come without a commit of ours.
    - cron: "43 3 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  make:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: "ruff, mypy, bandit and clang-format", python: "3.11", make: lint }
          - { name: Newest Transformers, python: "3.13", make: test test-slow }
          - { name: Oldest Transformers, python: "3.10", make: "test test-slow PINS=transformers==5.5.0" }
          - { name: Installing, python: "3.12", make: test-install }
          - { name: IPEX and the oldest torch, python: "3.11", make: test-ipex }
          - { name: ASan and UBSan, python: "3.12", make: sanitize }
          - { name: Arm and old x86, python: "3.12", make: test-cross, apt: g++-aarch64-linux-gnu qemu-user }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install system packages
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends libomp-dev ${{ matrix.apt }}
      - run: make ${{ matrix.make }}
