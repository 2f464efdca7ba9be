"""`run --elastic` with `megatron.training`: ranks are killed, and the losses are as if none was."""

import json
import re

import pytest

from tests_extend.harness.elastic import Nodes, check_by_files, static_nodes
from tests_extend.harness.launch_scripts import FLAGS, needs_training, pretrain
from tests_extend.harness.programs import ROOT

pytestmark = [needs_training, pytest.mark.training, pytest.mark.long]

SCRIPT = (
    "-m",
    "tests_extend.harness.pretrain_failing",
    "--text-file",
    ROOT / "examples/train_text.py",
)
RUN = """--train-iters 6 --save-interval 2 --eval-iters 0 --use-distributed-optimizer
    --hidden-size 72 --seq-length 32 --max-position-embeddings 32"""
#: Stock's layers at TP 4, and so stock's per-rank optimizer and a vocabulary padded to 512.
DIVIDING = "--transformer-impl local --num-attention-heads 12 --num-query-groups 4"
DIVIDING += " --ffn-hidden-size 96"
EXPERTS = """--num-experts 8 --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.1
    --expert-model-parallel-size 4 --expert-tensor-parallel-size 1 --micro-batch-size 4"""
IN_A_STEP_AND_A_SAVE = json.dumps({4: ["1", "step", 4], 3: ["3", "save", 4]})


def losses_by_step(output):
    """After a resume, Megatron's first line averages two steps. It also logs the batch's size."""
    found = re.findall(r"iteration +(\d+)/.*?consumed samples: +(\d+).*?lm loss: (\S+)", output)
    return [(int(step), int(samples), float(loss)) for step, samples, loss in found]


def assert_as_unbroken(output, unbroken):
    expected = {step: (samples, loss) for step, samples, loss in losses_by_step(unbroken)}
    steps = losses_by_step(output)
    assert {step for step, _, _ in steps} == set(expected) == set(range(1, 7)), output
    for step, samples, loss in steps:
        assert (samples, loss) == pytest.approx(expected[step], rel=2e-5), (step, output)


def restarts(output):
    return re.findall(r"going on with (\d) of 4 devices, as .*, from iteration (\d)", output)


@pytest.mark.parametrize("model", [DIVIDING, EXPERTS], ids=["dense", "experts"])
def test_from_four_ranks_to_three_to_two(model, tmp_path):
    """It fine-tunes, so a restart with its own flags would begin again."""
    flags = f"{RUN} {model} --load {tmp_path}/start --finetune --no-load-optim --no-load-rng"
    pretrain(f"{RUN} {model} --train-iters 2 --seed 5 --save {tmp_path}/start", tp=4)
    unbroken = pretrain(flags, tp=4)
    with Nodes(tmp_path) as nodes:
        output = nodes.start(
            *check_by_files(tmp_path / "broken"),
            *"torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=4".split(),  # noqa: SIM905
            *SCRIPT,
            *f"{FLAGS} {flags} --tensor-model-parallel-size 4 --save {tmp_path}/run".split(),
            FAILURES=IN_A_STEP_AND_A_SAVE,
            BROKEN=str(tmp_path / "broken"),
        ).finish()
    assert restarts(output) == [("3", "2"), ("2", "2")]
    assert_as_unbroken(output, unbroken)


def test_two_nodes_lose_a_device_and_then_the_first_node(tmp_path):
    flags = f"{FLAGS} {RUN} {DIVIDING} --tensor-model-parallel-size 4 --save {tmp_path}/run"
    unbroken = pretrain(f"{RUN} {DIVIDING}", tp=4)
    with Nodes(tmp_path) as nodes:
        first, second = (
            nodes.start(
                *check_by_files(tmp_path / "broken"),
                *("torchrun", "--nproc-per-node=2", *node, *SCRIPT, *flags.split()),
                CUDA_VISIBLE_DEVICES=devices,
                FAILURES=json.dumps({4: ["0", "step", 3], 3: ["1", "save", 6]}),
                BROKEN=str(tmp_path / "broken"),
            )
            for node, devices in zip(static_nodes(2), ("0,1", "2,3"), strict=True)
        )
        first.wait_for("device 1 has failed its check")
        first.kill()
        output = second.finish()
    assert restarts(output)[0] == ("3", "2") and restarts(output)[-1] == ("2", "4")
    assert "this node now hosts the rendezvous" in output
    assert_as_unbroken(first.output + output, unbroken)


def test_a_rank_that_torchrun_has_not_started_refuses():
    output = pretrain(code=1, MINDSPEED_TP_ELASTIC="{}")
    assert "--elastic works through torchrun" in output
