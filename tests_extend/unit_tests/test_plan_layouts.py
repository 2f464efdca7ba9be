"""`plan --devices`."""

import json

import pytest

from mindspeed_tp.cli import main
from tests_extend.unit_tests.test_plan_command import QWEN, QWEN_FLAGS

GIB = 2**30
ONE = "--devices 1 --seq-length 4096"
PARAMETERS = 7_615_283_200


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MINDSPEED_TP_DEVICE", "cuda")
    (tmp_path / "config.json").write_text(json.dumps(QWEN))

    def run(flags, code=0, model=(str(tmp_path),)):
        assert main(["plan", *model, *flags.split()]) == code
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed.out + printed.err

    return run


@pytest.fixture
def best(plan):
    return lambda flags: plan(f"{flags} --json")["plans"][0]


def test_layouts_that_fit_are_ranked_beside_stocks(plan):
    report = plan("--devices 7 --memory 30GB --seq-length 4096 --global-batch-size 2 --json")
    plans, times = report["plans"], [each["step_seconds"] for each in report["plans"]]
    assert times == sorted(times) and all(each["memory_bytes"] <= 30 * GIB for each in plans)
    assert (plans[0]["tp"], plans[0]["layers"]) == (7, "unaligned")
    assert plans[0]["flags"].startswith("--tensor-model-parallel-size 7 ")
    assert report["stock"]["layers"] == "stock" and report["stock"]["step_seconds"] > times[0]
    assert all(each["tp"] * each["pp"] * each["dp"] * each["cp"] <= 7 for each in plans)


def test_the_text_has_the_flags_of_both(plan):
    text = plan("--devices 3 --memory 80GiB --pp 1 --lr 1e-4")
    assert "The best, on 3 ranks:\n  --tensor-model-parallel-size 3" in text
    assert "Stock's best, on 2 ranks:\n  --tensor-model-parallel-size 2" in text
    assert "plan skips --lr" in text


def test_stock_is_told_how_to_split_the_layers(plan):
    report = plan("--devices 3 --tp 1 --pp 3 --json")
    assert "layout" not in report["plans"][0]["flags"]
    assert report["stock"]["flags"].endswith(f"'E{'t' * 9}|{'t' * 10}|{'t' * 9}L'")


@pytest.mark.parametrize(
    ("flags", "fullest"),
    [
        ("", 7),
        ("--decoder-first-pipeline-num-layers 10", 10),
        ("--decoder-first-pipeline-num-layers 12 --decoder-last-pipeline-num-layers 2", 12),
        ("--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split", 6),
        ("--pipeline-model-parallel-layout Et*9|(tt|)*3ttt|t*5|t*5|L", 12),
    ],
)
def test_the_flags_that_place_the_layers_count(plan, flags, fullest):
    """The first stage is the fullest, and has the embedding."""
    report = plan(f"--devices 4 --tp 1 --pp 4 --seq-length 8192 {flags} --json")
    embedding = 152064 * 3584
    layers = (report["plans"][0]["memory"]["weights"] / 2 - embedding) * 28
    assert layers == fullest * (PARAMETERS - 2 * embedding)
    assert "layout" not in report["stock"]["flags"]


def test_experts_with_biases_are_not_split(plan):
    model = (
        "--num-layers 4 --hidden-size 96 --num-attention-heads 6 --vocab-size 99 --num-experts 2"
    )
    for flags, sizes in {"": {1}, "--disable-bias-linear": {1, 2, 3}}.items():
        plans = plan(f"{model} {flags} --devices 3 --json", model=())["plans"]
        assert {each["etp"] for each in plans} == sizes
    assert "experts with biases" in plan(f"{model} --devices 3 --etp 3", code=2, model=())


def test_a_config_and_megatrons_flags_give_the_same(plan, best):
    flags = f"{QWEN_FLAGS} --position-embedding-type rope --hidden-dropout 0 --devices 8 --json"
    assert plan(flags, model=())["plans"][0] == best("--devices 8 --tp 8")


def test_it_says_by_how_much_nothing_fits(plan, best):
    lacking = best("--devices 2 --tp 2")["memory_bytes"] / GIB - 24
    assert f"needs {lacking:.1f} GiB more" in plan("--devices 2 --memory 24GB", code=1)
    report = plan("--devices 2 --memory 24GB --json", code=1)
    assert report["plans"] == [] and report["closest"]["tp"] == 2
    text = plan("--devices 2 --memory 8GB --use-distributed-optimizer", code=1)
    assert text.endswith("Use more devices, or --recompute-granularity full.\n")


@pytest.mark.parametrize(
    ("flags", "weights", "gradients", "optimizer"),
    [
        (ONE, 2, 4, 12),
        (f"{ONE} --fp32", 4, 4, 8),
        (f"{ONE} --fp16", 2, 2, 16),
        ("--devices 4 --tp 1 --pp 1 --use-distributed-optimizer", 2, 4, 3),
    ],
)
def test_the_bytes_for_each_parameter(best, flags, weights, gradients, optimizer):
    memory = best(flags)["memory"]
    found = [memory[part] / PARAMETERS for part in ("weights", "gradients", "optimizer")]
    assert found == [weights, gradients, optimizer]


def test_lora_trains_only_its_factors(best):
    """Rank 8 on Megatron's four linears in each of 28 layers, of which two have a fused output."""
    factors = 28 * 8 * ((3584 + 4608) + 2 * 3584 + (3584 + 2 * 18944) + (18944 + 3584))
    memory = best(f"{ONE} --lora-rank 8")["memory"]
    assert (memory["weights"], memory["optimizer"]) == (2 * (PARAMETERS + factors), 12 * factors)


def test_recomputation_trades_time_for_activations(best):
    plain, again = best(ONE), best(f"{ONE} --recompute-granularity full")
    assert again["memory"]["activations"] < plain["memory"]["activations"] / 5
    assert 1.25 < again["step_seconds"] / plain["step_seconds"] < 4 / 3


def test_the_time_has_the_bubble_and_the_network(best):
    seconds = best("--devices 4 --tp 1 --pp 4 --global-batch-size 12")["seconds"]
    assert seconds["bubble"] / seconds["compute"] == pytest.approx(3 / 12, rel=0.3)
    inside, across = (best(f"--devices 4 --tp 4 --devices-per-node {n}") for n in (4, 2))
    sending = [each["seconds"]["communication"] for each in (inside, across)]
    assert sending[1] / sending[0] == pytest.approx(300 / 40)


def test_weights_shorten_the_step_and_fill_the_faster_device(plan, best):
    report = plan("--devices 2 --weights 2,1 --node-bandwidth 1e6 --json")
    (ours,), stock = report["plans"], report["stock"]
    assert 1.35 < stock["step_seconds"] / ours["step_seconds"] < 1.5
    assert ours["memory_bytes"] > 1.2 * stock["memory_bytes"]
    (shards,) = plan("--weights 3,1 --json")["plans"]
    assert [rank["heads"] for rank in shards["ranks"]] == [[0, 21], [21, 28]]


def test_experts_on_many_devices(plan):
    experts = "--num-experts 60 --moe-ffn-hidden-size 1408 --tp 1-8 --use-distributed-optimizer"
    plans = plan(f"{QWEN_FLAGS} {experts} --devices 1024 --memory 80GB --json", model=())["plans"]
    assert {each["layers"] for each in plans if 60 % each["ep"]} == {"unaligned"}
    assert all(
        each["tp"] * each["cp"] * each["dp"] % (each["ep"] * each["etp"]) == 0 for each in plans
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory 80GB", "--memory needs --devices"),
        ("--devices 7 --tp 8", "No layout on 7 devices has TP 8"),
        ("--devices 200000", "131,072"),
        ("--devices 3 --tp 3 --use-megatron-fsdp", "At TP 3: FSDP"),
        ("--devices 2 --global-batch-size 3 --micro-batch-size 2", "no multiple"),
        ("--devices 2 --num-layers 2", "not both"),
        ("--devices 2 --bf16 --fp16", "only one of"),
        ("--devices 4 --num-layers-per-virtual-pipeline-stage 7", "Give --pp"),
        ("--devices 3 --pp 3 --decoder-first-pipeline-num-layers 3", r"[3, 12, 12]"),
        ("--weights 2,1 --tp 3", "There are 2 weights"),
        ("--weights 2,x", "one positive number"),
    ],
)
def test_bad_input_is_named(plan, flags, message):
    assert message in plan(flags, code=2)
