"""Launches `megatron.training` as a user would.

MEGATRON_LM_DIR names a Megatron-LM checkout, whose own pretrain_gpt.py is then used.
"""

import importlib.util
import os
import re

import pytest

from mindspeed_tp.backends import current_backend
from tests_extend.harness.forked_ranks import run_forked
from tests_extend.harness.programs import CLI, ROOT, TORCHRUN, run

CHECKOUT = os.environ.get("MEGATRON_LM_DIR")
needs_training = pytest.mark.skipif(
    not CHECKOUT and not importlib.util.find_spec("megatron.training"),
    reason="needs megatron.training: megatron-core 0.19 or newer, or MEGATRON_LM_DIR",
)

# Nothing here is for the CPU: the defaults ask for TE, Apex's fusions and NCCL.
FLAGS = """--num-layers 2 --hidden-size 36 --kv-channels 8 --ffn-hidden-size 53 --swiglu
    --num-attention-heads 9 --group-query-attention --num-query-groups 3 --disable-bias-linear
    --normalization RMSNorm --position-embedding-type rope --init-method-std 0.2
    --seq-length 31 --max-position-embeddings 31 --tokenizer-type NullTokenizer --vocab-size 300
    --attention-dropout 0 --hidden-dropout 0 --use-cpu-initialization --sequence-parallel
    --micro-batch-size 2 --global-batch-size 4 --train-iters 4 --lr 1e-3 --num-workers 0
    --log-interval 1 --log-throughput --log-params-norm --eval-interval 4 --eval-iters 1"""


def pretrain(
    flags="",
    tp=1,
    pp=1,
    dp=1,
    code=0,
    bare=False,
    without="",
    torchrun=False,
    indexed=False,
    script=None,
    **variables,
):
    """Returns the output. `bare` takes our entry script, and no flags but the given ones.

    `indexed` takes a script that reads --data-path. `script` stands in for our entry script.
    On the CPU the ranks are forked, unless `torchrun` asks for the whole command of a user.
    """
    text = "--text-file", ROOT / "examples/train_text.py"
    is_given, script = bool(script), [script or ROOT / "examples/pretrain_text.py", *text]
    if indexed:
        ours = ROOT / "tests_extend/harness/pretrain_indexed.py"
        script = [f"{CHECKOUT}/pretrain_gpt.py" if CHECKOUT else ours]
    elif CHECKOUT and not (bare or is_given):
        script = [f"{CHECKOUT}/pretrain_gpt.py", "--mock-data"]
    sizes = f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp}"
    usual = "" if bare else FLAGS.replace(without, "")
    command, ranks = [*script, *f"{usual} {sizes} {flags}".split()], tp * pp * dp
    if torchrun or not current_backend().is_host:
        return run(
            *CLI, "run", *TORCHRUN, f"--nproc-per-node={ranks}", *command, code=code, **variables
        )
    if CHECKOUT:  # 0.16 spawns a process to save, and there it imports the script again.
        variables["MINDSPEED_TP_AUTOLOAD"] = "1"
    return run_forked(ranks, command, code, **variables)


def logged(output, name="lm loss"):
    """Each step's loss, and last the validation and test losses."""
    return [float(loss) for loss in re.findall(rf" {name}(?: value)?: (\S+)", output)]
