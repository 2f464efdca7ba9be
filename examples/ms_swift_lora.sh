#!/usr/bin/env bash
# Tunes a LoRA adapter for SmolLM2-135M-Instruct, which has 9 heads, with ms-swift on 2 ranks.
#   mindspeed-tp run bash examples/ms_swift_lora.sh [FOLDER] [MORE FLAGS OF megatron sft]
# It needs ms-swift and Transformer Engine. FOLDER/run/checkpoint-3 is then a PEFT adapter.
set -euo pipefail
work=${1:-build/ms-swift}
export NPROC_PER_NODE=${NPROC_PER_NODE:-2}

mkdir -p "$work"
for heads in 7 9 11 13 15 17 19 21; do
    printf '{"messages": [{"role": "user", "content": "%s"}, {"role": "assistant", "content": "%s"}]}\n' \
        "Do $heads heads run on two ranks?" "Yes: $((heads / 2 + 1)) on one, $((heads / 2)) on the other."
done > "$work/chats.jsonl"

megatron sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct --use_hf true --model_type llama --template chatml \
    --dataset "$work/chats.jsonl" --output_dir "$work/run" --add_version false \
    --tensor_model_parallel_size "$NPROC_PER_NODE" --sequence_parallel true \
    --tuner_type lora --lora_rank 3 --target_modules all-linear --merge_lora false \
    --micro_batch_size 2 --global_batch_size 2 --train_iters 3 --lr 1e-3 --logging_steps 1 \
    "${@:2}"
