# No pull request starts this. Limit the runner group to this file on main, as docs/development.md
# says: otherwise a fork could name these runners in a workflow of its own.
name: Accelerators

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  matrix:
    if: github.ref == 'refs/heads/main' && vars.ACCELERATORS != ''
    runs-on: ubuntu-latest
    outputs:
      cells: ${{ steps.matrix.outputs.cells }}
    steps:
      - uses: actions/checkout@v4
      - id: matrix
        env:
          ACCELERATORS: ${{ vars.ACCELERATORS }}
        run: echo "cells=$(xargs ci/run_cell --list <<< "$ACCELERATORS")" >> "$GITHUB_OUTPUT"

  test:
    needs: matrix
    name: ${{ matrix.cell }}
    runs-on:
      group: accelerators
      labels: ${{ matrix.device }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.matrix.outputs.cells) }}
    env:
      # torch_npu needs a CPU build of torch.
      PIP_EXTRA_INDEX_URL: ${{ matrix.device == 'npu' && vars.TORCH_CPU_INDEX || '' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ci/run_cell ${{ matrix.cell }}
