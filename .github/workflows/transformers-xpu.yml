# docs/contributing.md describes this job. Its logic is in ci/.
name: Transformers on XPU

on:
  pull_request:
    paths:
      - .github/workflows/transformers-xpu.yml
      - ci/**
      # Our tests, and all that they install or import.
      - _optimum_inc_hook.py
      - benchmarks/**
      - csrc/**
      - optimum/**
      - pyproject.toml
      - setup.py
      - tests/**
  workflow_dispatch:
    inputs:
      torch:
        description: "PyTorch XPU nightly, such as 2.13.0.dev20260501 (default: the latest)"
        type: string
      transformers:
        description: "Transformers release such as 4.47.0, branch or commit (default: the latest release)"
        type: string
      runner:
        description: "Runner label (default: the variable XPU_RUNNER, or linux.idc.xpu)"
        type: string
  schedule:
    - cron: "17 2 * * 6"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  tests:
    runs-on:
      - self-hosted
      - ${{ inputs.runner || vars.XPU_RUNNER || 'linux.idc.xpu' }}
    timeout-minutes: 1440
    env:
      # The tests run in a worker, so that after a crash or a hang in one of them the others still run.
      PYTEST_FLAGS: --numprocesses=1 --max-worker-restart=100 --timeout=1200 --timeout-method=thread
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 2
      # Transformers' tests take most of a day, and depend on nothing of ours but this file and ci/.
      - name: Choose the groups
        if: ${{ github.event_name == 'pull_request' }}
        run: |
          if git diff --quiet HEAD^ HEAD -- ci .github/workflows/transformers-xpu.yml; then
            echo "ONLY_OURS=1" >> "$GITHUB_ENV"
          fi
      - name: Install system packages
        run: |
          sudo apt-get -o DPkg::Lock::Timeout=600 update
          sudo apt-get -o DPkg::Lock::Timeout=600 install --yes --no-install-recommends \
            build-essential espeak-ng git-lfs pkg-config libavcodec-dev libavdevice-dev libavfilter-dev \
            libavformat-dev libavutil-dev libswresample-dev libswscale-dev
          git lfs install --skip-repo
      - uses: actions/setup-python@v5
        with:
          # What Transformers 4 pins for its tests resolves on 3.10. The latest release needs 3.11 or later.
          python-version: ${{ (startsWith(inputs.transformers, '4.') || startsWith(inputs.transformers, 'v4.')) && '3.10' || '3.12' }}
      - name: Make a fresh environment
        run: |
          python -m venv --clear "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          echo "HF_HOME=$RUNNER_TEMP/huggingface" >> "$GITHUB_ENV"
      - name: Install PyTorch and Transformers
        id: install
        env:
          NIGHTLY: ${{ inputs.torch }}
          VERSION: ${{ inputs.transformers }}
        run: python -m ci install --torch="$NIGHTLY" --transformers="$VERSION" --checkout="$RUNNER_TEMP/transformers"
      - name: Run Transformers' tests
        if: ${{ !env.ONLY_OURS }}
        timeout-minutes: 1260
        run: |
          read -ra flags <<< "$PYTEST_FLAGS"
          python -m ci run --checkout="$RUNNER_TEMP/transformers" --without ours --pytest "${flags[@]}"
      # Installed only now, since Transformers' tests behave differently where they find Optimum.
      - name: Run our tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        timeout-minutes: 90
        run: |
          read -ra flags <<< "$PYTEST_FLAGS"
          python -m ci install-ours
          python -m ci run --groups ours --pytest "${flags[@]}"
      - name: Hold the results against the baselines
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: python -m ci check --step-summary="$GITHUB_STEP_SUMMARY" ${ONLY_OURS:+--groups=ours}
      - uses: actions/upload-artifact@v4
        if: ${{ always() && steps.install.outcome == 'success' }}
        with:
          name: xpu-results
          path: build/results
          overwrite: true
