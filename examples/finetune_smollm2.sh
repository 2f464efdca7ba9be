#!/usr/bin/env bash
# Imports SmolLM2-135M-Instruct, fine-tunes it at TP 2, resumes at TP 4, exports it and generates.
#   mindspeed-tp run bash examples/finetune_smollm2.sh [FOLDER [MODEL]]
# It writes to FOLDER. MODEL is another Hugging Face name, or a local folder with its tokenizer.
# It runs on a CPU with 16 GB. It needs the extra `hf`, and megatron.training (see pretrain_text.sh).
set -euo pipefail
here=$(dirname "$0") work=${1:-build/smollm2} model=${2:-HuggingFaceTB/SmolLM2-135M-Instruct}
export CUDA_DEVICE_MAX_CONNECTIONS=1

mindspeed-tp import-hf "$model" "$work/imported"
read -ra model_flags < "$work/imported/megatron_flags.txt"
# The script tokenizes the text itself, so Megatron needs only a size. 0.16 adds one token to it.
vocabulary=$(sed -E 's/.*--padded-vocab-size ([0-9]+).*/\1/' "$work/imported/megatron_flags.txt")
cat > "$work/text.txt" <<'TEXT'
Nine heads do not divide by two, so one rank takes five and the other takes four.
TEXT

train() {
    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node="$1" "$here/pretrain_text.py" \
        "${model_flags[@]}" --tensor-model-parallel-size "$1" --sequence-parallel \
        --text-file "$work/text.txt" --text-tokenizer "$work/imported/huggingface" \
        --tokenizer-type NullTokenizer --vocab-size $((vocabulary - 1)) --seq-length 31 \
        --num-workers 0 --micro-batch-size 2 --train-iters 6 --lr 1e-4 --lr-decay-style constant \
        --use-distributed-optimizer --log-interval 1 --eval-iters 0 --eval-interval 100 \
        --pretrained-checkpoint "$work/imported" --load "$work/run" --save "$work/run" \
        --save-interval 3 "${@:2}"
}
train 2 --exit-interval 3
train 4

mindspeed-tp export-hf "$work/run" "$work/exported"
python - "$work/exported" <<'PYTHON'
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
prompt = tokenizer("Nine heads do not", return_tensors="pt", return_token_type_ids=False)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=15, do_sample=False)[0]))
PYTHON
