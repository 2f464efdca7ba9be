#!/usr/bin/env bash
# Qwen2.5-7B, 28 heads in 4 groups, at TP 8 on nodes of 8 devices. It has never run on a cluster.
#   MEGATRON_LM_DIR=... DATA_PATH=... CHECKPOINTS=... mindspeed-tp run bash qwen2.5_7b_tp8.sh
# For several nodes, run that on each, with NNODES, NODE_RANK and MASTER_ADDR set.
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1

exec torchrun --nproc-per-node 8 --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
    "$MEGATRON_LM_DIR/pretrain_gpt.py" \
    --tensor-model-parallel-size 8 --sequence-parallel \
    --num-layers 28 --hidden-size 3584 --ffn-hidden-size 18944 --swiglu \
    --num-attention-heads 28 --group-query-attention --num-query-groups 4 \
    --disable-bias-linear --add-qkv-bias --untie-embeddings-and-output-weights \
    --normalization RMSNorm --norm-epsilon 1e-6 \
    --position-embedding-type rope --rotary-base 1000000 \
    --seq-length 4096 --max-position-embeddings 32768 --padded-vocab-size 152064 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen2.5-7B \
    --data-path "$DATA_PATH" --split 990,9,1 --no-create-attention-mask-in-dataloader \
    --bf16 --attention-dropout 0 --hidden-dropout 0 \
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
    --micro-batch-size 1 --global-batch-size 128 --train-iters 10000 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 200 --clip-grad 1 \
    --log-interval 10 --log-throughput --eval-interval 1000 --eval-iters 10 \
    --save "$CHECKPOINTS" --load "$CHECKPOINTS" --save-interval 1000 "$@"
