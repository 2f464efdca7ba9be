"""What users have stored depends on these keys, shapes, offsets and splits, so they are frozen.

The tests read only what users can see: saved files, `state_dict`, `sharding` and `plan --json`.
A case with no file in `frozen/` writes one and fails. Delete a file only for a new layout version.
"""

import json
from pathlib import Path

import pytest
from megatron.core import parallel_state

from mindspeed_tp import sharding
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.checkpoint.torch_dist import read_metadata
from mindspeed_tp.cli import main
from tests_extend.harness.cases import LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer

FROZEN = Path(__file__).with_name("frozen")
TIED = {"share_embeddings_and_output_weights": True}
ONE = Case(layers=1)
EXPERTS = MOE | {"moe_shared_expert_intermediate_size": 23, "moe_shared_expert_gate": True}
GATES_AND_SINKS = {"attention_output_gate": True, "softmax_type": "learnable"}
MODELS = {
    "gated_mlp_with_biases": (Case(config=LLAMA | {"add_bias_linear": True}), Parallel(4)),
    "tied_in_a_pipeline": (Case(vocabulary=13, model=TIED), Parallel(3, pp=2)),
    "te_spec": (ONE.but(te_spec=True, config=LLAMA | {"qk_layernorm": True}), Parallel(2)),
    "gates_and_sinks": (ONE.but(config=GATES_AND_SINKS), Parallel(2)),
    "more_ranks_than_heads": (ONE.but(heads=2, groups=1), Parallel(3)),
    "mla_and_mtp": (ONE.but(config=MLA | {"mtp_num_layers": 1}), Parallel(2)),
    "split_experts": (ONE.but(config=EXPERTS), Parallel(2, sequence=True)),
    "uneven_experts": (
        ONE.but(te_spec=True, config=MOE | {"moe_grouped_gemm": True}),
        Parallel(3, sequence=True, ep=3, expert_tp=1),
    ),
    "bert": (ONE.but(kind="bert", model=TIED), Parallel(2)),
    "t5": (ONE.but(kind="t5", groups=9, model=TIED), Parallel(2)),
}
GQA = "--swiglu --group-query-attention --num-query-groups"
PLANS = {
    "qwen2.5_7b": f"{GQA} 4 --num-attention-heads 28 --hidden-size 3584 --ffn-hidden-size 18944"
    " --vocab-size 152064",
    "fp8": f"{GQA} 4 --num-attention-heads 12 --hidden-size 768 --ffn-hidden-size 1552"
    " --vocab-size 32000 --fp8-format hybrid",
    "smollm2": f"{GQA} 3 --num-attention-heads 9 --hidden-size 576 --ffn-hidden-size 1536"
    " --vocab-size 49152",
    "gpt2_xl": "--num-attention-heads 25 --hidden-size 1600 --padded-vocab-size 50257",
    "experts": f"{GQA} 4 --num-attention-heads 32 --hidden-size 2048 --kv-channels 128"
    " --num-experts 128 --moe-ffn-hidden-size 768 --vocab-size 151936 --disable-bias-linear",
}
TP_SIZES = (2, 3, 5, 6, 7, 8, 12)
#: What `plan` estimates, and so may improve.
ESTIMATES = ("memory_bytes", "work", "sent_bytes")


def assert_frozen(name, lines):
    file = FROZEN / f"{name}.txt"
    if not file.exists():
        file.write_text("".join(f"{line}\n" for line in lines))
        pytest.fail(f"{file} is new. Read it, and commit it.")
    assert lines == file.read_text().splitlines()


def save_and_list_shards(case, parallel, folder):
    """Lists the parameters in their order, which per-rank optimizer state depends on."""
    trainer = Trainer(case, parallel)
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    trainer.save(folder, {"dp_cp_group": replicas, "chained_optim_avoid_prefix": True})
    return [
        f"{name} {tuple(each.shape)} {[(run.start, run.stop) for run in sharding.rows(each)]}"
        for name, each in trainer.chunks[0].module.named_parameters()
    ]


def stored_tensors(folder):
    for key, entry in sorted(read_metadata(folder).state_dict_metadata.items()):
        if hasattr(entry, "chunks") and not key.startswith("optimizer."):
            chunks = sorted((tuple(each.offsets), tuple(each.sizes)) for each in entry.chunks)
            yield f"{key} {tuple(entry.size)}: {', '.join(f'{n} at {at}' for at, n in chunks)}"


@pytest.mark.skipif(has_te(), reason="The files are of the layers without Transformer Engine.")
@pytest.mark.parametrize("name", MODELS)
def test_a_models_checkpoint_and_shards(name, tmp_path):
    case, parallel = MODELS[name]
    of_ranks = run_on(parallel.world_size, save_and_list_shards, case, parallel, tmp_path)
    shards = [f"rank {rank}: {line}" for rank, lines in enumerate(of_ranks) for line in lines]
    # Newer versions of Megatron have renamed this module, and kept its keys.
    shards = [line.replace(".mtp_model_layer.", ".transformer_layer.") for line in shards]
    assert_frozen(name, [*stored_tensors(tmp_path), *shards])


@pytest.mark.parametrize("name", PLANS)
def test_the_planners_splits(name, capsys, monkeypatch):
    monkeypatch.delenv("MINDSPEED_TP_FORCE", raising=False)
    lines = []
    for tp in TP_SIZES:
        flags = f"{PLANS[name]} --num-layers 2 --unaligned-linear --tp {tp} --json"
        assert main(["plan", *flags.split()]) == 0
        (plan,) = json.loads(capsys.readouterr().out)["plans"]
        for rank, held in enumerate(plan["ranks"]):
            splits = {key: value for key, value in held.items() if key not in ESTIMATES}
            lines.append(f"tp {tp}, rank {rank}: {json.dumps(splits)}")
    assert_frozen(f"plan_{name}", lines)
