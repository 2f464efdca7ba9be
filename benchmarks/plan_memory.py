"""Compares the memory that `plan --devices` predicts with the peak of megatron.training."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from mindspeed_tp.backends import current_backend

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "benchmarks/metered_pretrain.py"
MODEL = """--num-layers 4 --hidden-size 192 --num-attention-heads 9 --kv-channels 32
    --ffn-hidden-size 500 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --tokenizer-type NullTokenizer --vocab-size 2000 --untie-embeddings-and-output-weights
    --seq-length 1024 --max-position-embeddings 1024 --attention-dropout 0 --hidden-dropout 0
    --micro-batch-size 1 --global-batch-size 4 --sequence-parallel"""
RUN = f"""--train-iters 2 --lr 1e-4 --eval-iters 0 --eval-interval 9 --num-workers 0
    --text-file {ROOT / "README.md"}"""

_TP, _PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
_EXPERTS = """--num-experts 8 --moe-ffn-hidden-size 150 --moe-token-dispatcher-type alltoall
    --moe-grouped-gemm --moe-router-force-load-balancing"""
_EP = "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1"
_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
_DIVIDING = "--num-attention-heads 8 --num-query-groups 4"
_LONG = "--seq-length 2048 --max-position-embeddings 2048 --micro-batch-size 2"
_SHARED = "--moe-router-topk 4 --moe-shared-expert-intermediate-size 300"
_LATENT = """--multi-latent-attention --q-lora-rank 96 --kv-lora-rank 64 --qk-head-dim 32
    --qk-pos-emb-head-dim 16 --v-head-dim 32 --qk-layernorm"""
#: Each job's devices and flags. Sizes that are not given are 1.
JOBS = {
    "dense": (2, f"{_TP} 2 --bf16"),
    "dense, recomputed": (2, f"{_TP} 2 --bf16 {_RECOMPUTE}"),
    "experts": (2, f"{_TP} 2 --bf16 {_EXPERTS} {_EP}"),
    "experts, recomputed": (2, f"{_TP} 2 --bf16 {_EXPERTS} {_EP} {_RECOMPUTE}"),
    "a pipeline": (4, f"{_TP} 2 {_PP} 2 --bf16"),
    "a pipeline of experts, recomputed": (2, f"{_PP} 2 --bf16 {_EXPERTS} {_RECOMPUTE}"),
    "split experts": (3, f"{_TP} 3 --expert-tensor-parallel-size 3 --bf16 {_EXPERTS}"),
    "float32 with dropout": (3, f"{_TP} 3 --hidden-dropout 0.1"),
    "the distributed optimizer": (4, f"{_TP} 2 --bf16 --use-distributed-optimizer"),
    "a large vocabulary": (2, f"{_TP} 2 --bf16 --vocab-size 32000"),
    "context parallelism": (2, "--context-parallel-size 2 --bf16"),
    "stock's local layers": (2, f"{_TP} 2 --bf16 {_DIVIDING} --transformer-impl local"),
    "GPT-2's style, long": (2, f"{_TP} 2 --bf16 --normalization LayerNorm {_LONG}"),
    "4 of 8 experts, and a shared one": (2, f"{_TP} 2 --bf16 {_EXPERTS} {_EP} {_SHARED} {_LONG}"),
    "latent attention": (2, f"{_TP} 2 --bf16 {_LATENT}"),
    "a pipeline, recomputed by block": (
        2,
        f"{_PP} 2 {_RECOMPUTE} --recompute-method block {_LONG}",
    ),
}


def with_model(flags: str) -> str:
    groups = "" if "latent" in flags else "--group-query-attention --num-query-groups 3"
    return f"{MODEL} {groups} {flags}"


def predicted(devices: int, flags: str) -> int:
    ones = "--tp 1 --pp 1 --cp 1 --ep 1 --etp 1"
    words = f"plan --json --devices {devices} {ones} {with_model(flags)}".split()
    command = [sys.executable, "-m", "mindspeed_tp", *words, "--device", current_backend().device]
    report = subprocess.run(command, capture_output=True, check=True)
    return json.loads(report.stdout)["plans"][0]["memory_bytes"]


def peak_in(output: str) -> int:
    return max(map(int, re.findall(r"peak bytes of rank \d+: (\d+)", output)))


def measure() -> dict[str, Any]:
    results = {}
    for name, (devices, flags) in JOBS.items():
        launch = f"-m mindspeed_tp run torchrun --standalone --nproc-per-node {devices}"
        words = f"{launch} -m benchmarks.metered_pretrain {RUN} {with_model(flags)}".split()
        job = subprocess.run(
            [sys.executable, *words], cwd=ROOT, capture_output=True, text=True, check=True
        )
        results[name] = {"predicted": predicted(devices, flags), "measured": peak_in(job.stdout)}
    return results
