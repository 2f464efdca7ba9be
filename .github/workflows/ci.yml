name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: '17 2 * * *'  # the full matrix

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    outputs:
      cells: ${{ steps.matrix.outputs.cells }}
    steps:
      - uses: actions/checkout@v4
      - id: matrix
        run: echo "cells=$(ci/run_cell --list cpu contract te frameworks minors)" >> "$GITHUB_OUTPUT"
      - run: make lint
      - run: ci/lint_workflows

  test:
    needs: lint
    name: ${{ matrix.cell }}
    runs-on: ubuntu-latest
    timeout-minutes: 55
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.lint.outputs.cells) }}
    env:
      # torch_npu, and so the contract cell, needs a CPU build of torch.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # Some tests run an earlier release.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      - if: matrix.cell == 'contract-2.7.1'
        uses: mamba-org/setup-micromamba@v2
      - run: ci/run_cell ${{ matrix.cell }} ${{ github.event_name == 'schedule' && '--full' || '' }}
      - uses: actions/upload-artifact@v4
        with:
          name: outcomes-${{ matrix.cell }}
          path: build/outcomes

  every-test-ran:
    needs: test
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: build/outcomes
          merge-multiple: true
      - run: ci/check_cells build/outcomes
