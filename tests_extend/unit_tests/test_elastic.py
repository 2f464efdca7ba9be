"""The decisions of `run --elastic`, which need no process."""

import pytest

from mindspeed_tp.backends.abilities import BACKENDS
from mindspeed_tp.backends.detection import detect
from mindspeed_tp.cli.elastic import devices as checks
from mindspeed_tp.cli.elastic.command_line import CommandLine
from mindspeed_tp.cli.elastic.devices import Devices, Machine
from mindspeed_tp.cli.elastic.layouts import Layouts, Memory
from mindspeed_tp.cli.elastic.rounds import Report, Rounds
from mindspeed_tp.cli.elastic.settings import NONE_GIVEN
from mindspeed_tp.cli.plan.layouts.job import Parallel
from mindspeed_tp.errors import DeviceError, UnsupportedError

QWEN = """pretrain_gpt.py --num-layers 28 --hidden-size 3584 --num-attention-heads 28 --swiglu
    --group-query-attention --num-query-groups 4 --ffn-hidden-size 18944 --bf16 --seq-length 4096
    --position-embedding-type rope --untie-embeddings-and-output-weights --sequence-parallel
    --micro-batch-size 1 --save run --save-interval 10 --data-path 1 a 1 b"""
GIB = 2**30


def line_with(flags):
    return CommandLine(f"{QWEN} {flags}".split())


def layouts(flags, launched):
    return Layouts(line_with(flags), launched, 152064, "cuda", has_te=True)


@pytest.mark.parametrize(
    ("flags", "launched", "left", "parallel", "ranks"),
    [
        ("--tensor-model-parallel-size 8", [8], [7], Parallel(7, etp=7), [7]),
        # Seven replicas would not fit in memory, and three do not divide the batch.
        (
            "--tensor-model-parallel-size 4 --global-batch-size 56",
            [8],
            [7],
            Parallel(3, dp=2, etp=3),
            [6],
        ),
        # A TP group does not span nodes, so each node drops to 7, or one replica goes.
        (
            "--tensor-model-parallel-size 8 --global-batch-size 62",
            [8, 8],
            [8, 7],
            Parallel(7, dp=2, etp=7),
            [7, 7],
        ),
        (
            "--tensor-model-parallel-size 4 --global-batch-size 840",
            [8, 8],
            [7, 8],
            Parallel(2, dp=7, etp=2),
            [6, 8],
        ),
        (
            "--tensor-model-parallel-size 4 --global-batch-size 840 --dataloader-type cyclic",
            [8, 8],
            [7, 8],
            Parallel(3, dp=4, etp=3),
            [6, 6],
        ),
        (
            "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 "
            "--num-layers-per-virtual-pipeline-stage 7 --global-batch-size 64",
            [8],
            [7],
            Parallel(3, pp=2, etp=3),
            [6],
        ),
    ],
)
def test_the_layout_after_a_loss(flags, launched, left, parallel, ranks):
    assert layouts(flags, launched).best_on(left, Memory(80 * GIB, True)) == (parallel, ranks)


def test_experts_keep_their_expert_parallelism():
    flags = "--tensor-model-parallel-size 8 --num-experts 64 --moe-ffn-hidden-size 512"
    flags += " --expert-model-parallel-size 8 --expert-tensor-parallel-size 1"
    assert layouts(flags, [8]).best_on([7], Memory(80 * GIB, True)).parallel == Parallel(7, ep=7)


def starts_on(flags, *counts, minutes=0):
    """Returns how a node of 80 GiB devices starts, if no rank ever gets to report anything."""
    rounds = Rounds(line_with(flags), NONE_GIVEN, Machine(BACKENDS["cuda"], 80 * GIB, True))
    rounds._launch_time -= 60 * minutes
    for count in counts:
        devices = list(map(str, range(count)))
        rounds.learn(
            [Report("node", "", 0, counts[0], devices, [], 80 * GIB, False, rounds.history)]
        )
        yield rounds.start()


def test_a_device_that_fails_before_the_first_step_gives_a_layout_that_fits():
    _, start = starts_on("--tensor-model-parallel-size 8 --global-batch-size 56", 8, 7)
    assert start.choice.parallel == Parallel(3, dp=2, etp=3)


def test_a_job_that_gains_tensor_parallelism_gets_the_one_connection_that_it_needs(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    starts = list(starts_on("--global-batch-size 64 --use-distributed-optimizer", 8, 7, 8))
    assert [each.choice.parallel.tp > 1 for each in starts] == [False, True, False]
    assert [each.variables["CUDA_DEVICE_MAX_CONNECTIONS"] for each in starts] == ["32", "1", "32"]


def test_a_restart_does_not_extend_the_time_limit():
    (start,) = starts_on("--exit-duration-in-mins 230", 1, minutes=100)
    assert start.words[-1] == "--exit-duration-in-mins=130"


def test_a_save_before_an_exit_is_no_time_for_a_restart():
    line = line_with("--train-iters 100 --exit-interval 30 --non-persistent-save-interval 4")
    assert [n for n in (None, 4, 10, 13, 30, 100) if line.goes_on_after(n)] == [4, 10]


def test_another_process_describes_the_machine(monkeypatch):
    monkeypatch.delenv("MINDSPEED_TP_DEVICE", raising=False)
    machine = Machine.here()
    assert machine.backend == detect(warn=False)
    assert bool(machine.memory) != machine.backend.is_host
    monkeypatch.setenv("MINDSPEED_TP_DEVICE", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceError, match="MINDSPEED_TP_DEVICE=cuda, but torch"):
        Machine.here()


def test_it_says_by_how_much_nothing_fits():
    with pytest.raises(UnsupportedError, match=r"could not outlive.* TP 7, needs \d\.\d GiB more"):
        layouts("--tensor-model-parallel-size 8", [8]).on_one_fewer(
            Memory(20 * GIB, True), allows_idle=False
        )


def test_an_option_that_needs_equal_shards_may_leave_devices_idle():
    job = layouts("--tensor-model-parallel-size 4 --use-megatron-fsdp", [4])
    with pytest.raises(UnsupportedError, match=r"At TP 3: FSDP .* would go on with 2"):
        job.on_one_fewer(None, allows_idle=False)
    assert job.on_one_fewer(None, allows_idle=True).ranks == [2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save-interval 0", "has no --save and --save-interval"),
        ("--no-save-optim", "does not save its optimizer"),
        ("--ckpt-format=torch", "saves per rank"),
        ("--non-persistent-ckpt-type local", "own disk"),
        ("--use-precision-aware-optimizer", "low bits"),
    ],
)
def test_a_job_must_save_what_can_be_resharded(flags, message):
    with pytest.raises(UnsupportedError, match=message):
        line_with(flags).require_resumable_saves()


def test_resuming_drops_what_would_start_anew_and_keeps_text_as_it_is():
    kept = ["train.py", "--save", "my run; $x", "--load-x", "--lr", "1"]
    dropped = ["--load", "a", "--load=b", "--ckpt-step", "5", "--finetune", "--no-load-rng"]
    dropped += ["--load-main-params-from-ckpt", "--moe-use-upcycling", "--enable-hf2mg-convert"]
    assert CommandLine([*kept[:3], *dropped, *kept[3:]]).resuming() == [*kept, "--load=my run; $x"]


def test_options_that_depend_on_the_layout_are_named():
    off = "--hidden-dropout 0.0 --attention-dropout 0"
    assert line_with(off).layout_dependent_options() == []
    line = line_with(f"{off} --hidden-dropout 0.2 --moe-expert-capacity-factor=1")
    line = CommandLine(
        [*line.words, "--moe-router-load-balancing-type", "aux_loss", "global_aux_loss"]
    )
    assert line.layout_dependent_options() == [
        "--hidden-dropout 0.2",
        "--moe-expert-capacity-factor",
        "global_aux_loss routing",
    ]


@pytest.mark.parametrize(
    ("device", "variable"), [("cuda", "CUDA_VISIBLE_DEVICES"), ("npu", "ASCEND_RT_VISIBLE_DEVICES")]
)
@pytest.mark.parametrize(
    ("listed", "broken", "shown"),
    [(None, "1", "0,2"), ("4, 5,6,7", "4", "5,6"), ("GPU-a,GPU-b,GPU-c", "GPU-c", "GPU-a,GPU-b")],
)
def test_the_failed_device_is_the_one_that_is_hidden(device, variable, listed, broken, shown):
    check = ["/bin/sh", "-c", f'test "$0" != {broken}']
    devices = Devices(BACKENDS[device], 3, check, {variable: listed} if listed else {})
    assert devices.showing(devices.passing(devices.names)) == {variable: shown}


def test_the_built_in_check_sees_only_its_device_and_fails_without_one(monkeypatch):
    devices = Devices(BACKENDS["cuda"], 2, [], {"CUDA_VISIBLE_DEVICES": "98,99"})
    assert devices.passing(["99"]) == []
    monkeypatch.setattr(
        checks, "_MULTIPLY", "import os; exit(os.environ['CUDA_VISIBLE_DEVICES'] != '99')"
    )
    assert devices.passing(devices.names) == ["99"]


def test_a_check_that_hangs_has_failed(monkeypatch):
    monkeypatch.setattr(checks, "CHECK_SECONDS", 0.1)
    assert Devices(BACKENDS["cpu"], 1, ["/bin/sh", "-c", "sleep 60"], {}).passing(["0"]) == []
