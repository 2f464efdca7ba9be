#!/usr/bin/env bash
# An ordinary Megatron launch script: 9 heads in 3 groups, sequence 63, on TP x PP ranks. Run it as
#   mindspeed-tp run bash examples/pretrain_text.sh [more of Megatron's flags]
# It needs megatron.training: megatron-core 0.19 or newer, or a checkout on PYTHONPATH.
set -euo pipefail
here=$(dirname "$0")
TP=${TP:-2} PP=${PP:-1}
export CUDA_DEVICE_MAX_CONNECTIONS=1

exec torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=$((TP * PP)) \
    "$here/pretrain_text.py" --text-file "${TEXT_FILE:-$here/../docs/architecture.md}" \
    --tensor-model-parallel-size "$TP" --pipeline-model-parallel-size "$PP" --sequence-parallel \
    --num-layers 2 --hidden-size 72 --ffn-hidden-size 191 --swiglu --disable-bias-linear \
    --num-attention-heads 9 --group-query-attention --num-query-groups 3 \
    --normalization RMSNorm --position-embedding-type rope \
    --seq-length 63 --max-position-embeddings 63 --tokenizer-type NullTokenizer --vocab-size 256 \
    --attention-dropout 0 --hidden-dropout 0 --use-cpu-initialization \
    --micro-batch-size 2 --global-batch-size 4 --train-iters 40 --lr 3e-3 --num-workers 0 \
    --log-interval 1 --eval-interval 20 --eval-iters 2 "$@"
