"""`plan` is given the command line of a training run, and must show what that run builds."""

import json
import re

import pytest

from mindspeed_tp.cli import main
from tests_extend.harness.launch_scripts import needs_training, pretrain

pytestmark = [needs_training, pytest.mark.training, pytest.mark.long]

FLAGS = """--num-layers 2 --hidden-size 192 --num-attention-heads 12 --vocab-size 31999
    --seq-length 32 --max-position-embeddings 512 --transformer-impl local --disable-bias-linear
    --normalization RMSNorm --tokenizer-type NullTokenizer --use-cpu-initialization --lr 1e-3
    --micro-batch-size 1 --train-iters 1 --eval-interval 9 --eval-iters 0 --num-workers 0"""
NORM_ENTRIES = 5 * 192
GATED_GROUPS = "--attention-output-gate --group-query-attention --num-query-groups 2"


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("", "stock"),
        ("--group-query-attention --kv-channels 12 --swiglu --ffn-hidden-size 96", "stock"),
        ("--sequence-parallel", "unaligned"),
        ("--use-flash-attn --position-embedding-type rope", "stock"),
        (f"{GATED_GROUPS} --untie-embeddings-and-output-weights", "unaligned"),
    ],
)
def test_each_rank_holds_what_plan_says(capsys, flags, layers):
    assert main(["plan", *f"{FLAGS} {flags} --tp 3 --json".split()]) == 0
    (entry,) = json.loads(capsys.readouterr().out)["plans"]
    assert entry["layers"] == layers

    output = pretrain(f"{FLAGS} {flags}", tp=3, bare=True)
    assert ("stock's layers" if layers == "stock" else "unaligned layers, by TP rank") in output
    counts = re.findall(r"number of parameters on .*? rank \((\d+),[ \d,]*\): (\d+)", output)
    held = [int(count) - NORM_ENTRIES for _, count in sorted(counts)]
    assert held == [rank["memory_bytes"] // 18 for rank in entry["ranks"]]


def test_plan_lists_the_refusals_that_training_raises(capsys):
    flags = f"{FLAGS} --test-mode --optimizer soap --mlp-chunks-for-prefill 2"
    assert main(["plan", *f"{flags} --tp 5".split()]) == 2
    listed = capsys.readouterr().err.partition("3 settings are refused:")[2]
    output = pretrain(f"{flags} --kv-channels 16", tp=5, bare=True, code=1)
    assert listed.count("\n- ") == 3 and listed.strip() in re.sub(r"\[rank\d\]: ", "", output)
    assert "building GPT model" not in output
