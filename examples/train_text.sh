#!/usr/bin/env bash
# 9 heads on 2 ranks with megatron.core alone. Usage: train_text.sh [TEXT_FILE]
set -euo pipefail
here=$(dirname "$0")
exec torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node="${TP:-2}" \
    "$here/train_text.py" "${1:-$here/../docs/architecture.md}"
