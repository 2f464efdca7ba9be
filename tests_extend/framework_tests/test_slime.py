"""slime's actor, beside the same flags on one rank. `ci/run_cell slime` installs a checkout."""

import json
from functools import cache
from importlib.util import find_spec

import pytest
import torch

from tests_extend.commons import assert_close
from tests_extend.framework_tests import models
from tests_extend.framework_tests.verl_jobs import sequences
from tests_extend.harness.programs import CLI, ROOT, TORCHRUN, run

pytestmark = [
    pytest.mark.checkout,
    pytest.mark.slime,
    pytest.mark.skipif(not find_spec("slime"), reason="needs a checkout of slime"),
]
IMPORTED_ONCE = []

FLAGS = """--debug-train-only --actor-num-nodes 1 --num-rollout 2 --rollout-batch-size 2
    --n-samples-per-prompt 2 --global-batch-size 4 --micro-batch-size 2 --save-interval 1
    --advantage-estimator grpo --entropy-coef 0.1 --data-pad-size-multiplier 4
    --update-weight-buffer-size 30000 --lr 1e-2 --adam-eps 1e-4 --lr-decay-style constant
    --swiglu --normalization RMSNorm --norm-epsilon 1e-6 --qk-layernorm --disable-bias-linear
    --position-embedding-type rope --group-query-attention --sequence-parallel
    --attention-dropout 0 --hidden-dropout 0 --no-rope-fusion --make-vocab-size-divisible-by 1"""
SIZES = {
    "num-layers": "num_hidden_layers",
    "hidden-size": "hidden_size",
    "ffn-hidden-size": "intermediate_size",
    "num-attention-heads": "num_attention_heads",
    "num-query-groups": "num_key_value_heads",
    "kv-channels": "head_dim",
    "vocab-size": "vocab_size",
    "num-experts": "num_local_experts",
    "moe-ffn-hidden-size": "moe_intermediate_size",
    "moe-router-topk": "num_experts_per_tok",
}
UNEVEN_EXPERTS = "--expert-model-parallel-size 3 --expert-tensor-parallel-size 1"


def flags_of(folder):
    config = json.loads((folder / "config.json").read_text())
    flags = [f"--{flag}={config[name]}" for flag, name in SIZES.items() if name in config]
    flags += [f"--rotary-base={int(config['rope_parameters']['rope_theta'])}"]
    flags += ["--untie-embeddings-and-output-weights"] * (not config["tie_word_embeddings"])
    flags += ["--moe-grouped-gemm"] * ("moe_intermediate_size" in config)
    return [*flags, f"--hf-checkpoint={folder}", f"--ref-load={folder}"]


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    @cache
    def train(kind, ranks=1, tp=1, flags=""):
        folder = tmp_path_factory.mktemp("run")
        output = run(
            *(*CLI, "run", *TORCHRUN, f"--nproc-per-node={ranks}"),
            *("-m", "tests_extend.framework_tests.slime_job", *flags_of(tiny(kind))),
            *f"{FLAGS} {flags} --tensor-model-parallel-size {tp}".split(),
            *(f"--actor-num-gpus-per-node={ranks}", f"--save={folder}", f"--save-hf={folder}/hf"),
            cwd=ROOT,
            MINDSPEED_TP_COLLECTIVES="padded",  # as on NCCL
        )
        return folder, output

    return train


def weights_and_log_probs(folder):
    """Checks that both ways to a rollout engine give the same weights, and each of them once."""
    sent, log_probs = {}, {}
    for file in folder.glob("rank-*.pt"):
        (colocated, distributed), of_rank = torch.load(file)
        assert len(dict(distributed)) == len(distributed)
        sent, log_probs = sent | dict(distributed), log_probs | of_rank
    models.assert_same_weights(dict(colocated), sent)
    return sent, log_probs


@pytest.mark.parametrize(
    ("kind", "ranks", "tp", "flags"),
    [
        ("moe", 2, 2, ""),
        ("moe", 6, 3, f"{UNEVEN_EXPERTS} --pipeline-model-parallel-size 2"),
        ("dense", 4, 2, ""),
    ],
    ids=["split experts", "uneven experts in a pipeline", "data parallelism"],
)
def test_two_steps_and_the_rollouts_weights(train, tiny, kind, ranks, tp, flags):
    (folder, output), (one, _) = train(kind, ranks, tp, flags), train(kind)
    weights, log_probs = weights_and_log_probs(folder)
    models.assert_same_weights(weights, weights_and_log_probs(one)[0], 2e-5)
    models.assert_same_weights(
        models.weights_in(folder / "hf"), models.weights_in(one / "hf"), 2e-5
    )
    assert output.count("; unaligned layers") == 1
    model = models.load(tiny(kind))
    for n, tokens in enumerate(sequences(models.VOCABULARY)):
        expected = model(tokens[None]).logits[0, 1:-1].log_softmax(-1)
        assert_close(log_probs[n].cpu(), expected.gather(-1, tokens[2:, None])[:, 0])


def test_resuming_at_another_size(train):
    unbroken, _ = train("dense", 4, 2, "")
    resumed, _ = train("dense", 3, 3, f"--load {unbroken}")
    weights = (weights_and_log_probs(each)[0] for each in (resumed, unbroken))
    models.assert_same_weights(*weights, 2e-5)
