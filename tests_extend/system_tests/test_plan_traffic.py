"""The bytes that `plan` shows for each rank, against those that real ranks send."""

import json
import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from benchmarks.counts import count
from mindspeed_tp.cli import main
from mindspeed_tp.collectives import sequence_length
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import BF16, LLAMA, MLA, MOE, Case
from tests_extend.harness.hybrids import GDN
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on

LENGTH, HIDDEN = 48, 384
BASE = Case(hidden=HIDDEN, layers=1, batch=1, lengths=(LENGTH,), te_spec=True, config=BF16)
FLAGS = f"--num-layers 1 --hidden-size {HIDDEN} --seq-length {LENGTH} --kv-channels 8 --json"
LATENT = """--multi-latent-attention --q-lora-rank 11 --kv-lora-rank 9 --qk-head-dim 6
    --qk-pos-emb-head-dim 4 --v-head-dim 5"""


def route_in_turn(router, inputs, outputs):
    probs, _ = outputs
    tokens, experts = probs.shape
    chosen = (torch.arange(2 * tokens).cuda() % experts).view(tokens, 2)
    return probs, torch.zeros_like(probs, dtype=torch.bool).scatter(1, chosen, True)


def sent_by_block(case, ep, etp):
    os.environ.update(MINDSPEED_TP_COLLECTIVES="padded", MINDSPEED_TP_SHARE="1")
    ranks, groups = dist.get_world_size(), {"expert_model_parallel_size": ep}
    groups["expert_tensor_parallel_size"] = etp
    use_parallel(**groups)
    model = make_model(case, make_config(case, ranks, True, **groups)).bfloat16()
    layer, embedding = model.decoder.layers[0], model.embedding.word_embeddings
    if hasattr(layer.mlp, "router"):
        layer.mlp.router.register_forward_hook(route_in_turn)
    x = torch.randn(LENGTH // ranks, 1, HIDDEN).bfloat16().cuda().requires_grad_()
    tokens = torch.zeros(1, LENGTH, dtype=torch.long).cuda()
    with sequence_length(LENGTH):
        counts = {
            "attention": count(layer.self_attention, layer, x, None),
            "mlp": count(layer.mlp, layer, x),
            "embedding": count(lambda: (embedding(tokens), None), layer),
        }
    return {block: each["sent_bytes"] for block, each in counts.items()}


EXPERTS = BASE.but(config=MOE | {"moe_aux_loss_coeff": 0, "moe_z_loss_coeff": None})
EIGHT = EXPERTS.but(config={"num_moe_experts": 8, "moe_shared_expert_intermediate_size": 23})
SHARED = "--num-experts 8 --moe-shared-expert-intermediate-size 23"


@pytest.mark.parametrize(
    ("case", "flags", "tp", "ep", "etp"),
    [
        (BASE.but(heads=4, groups=4, config=MLA), LATENT, 3, 1, 3),
        (BASE.but(heads=2, groups=2, config=MLA), LATENT, 3, 1, 3),
        (EIGHT, SHARED, 3, 3, 1),
        (EIGHT, SHARED, 6, 3, 2),
    ],
    ids=["latent", "latent, more ranks than heads", "whole experts", "split experts"],
)
def test_each_rank_sends_what_plan_says(capsys, monkeypatch, case, flags, tp, ep, etp):
    monkeypatch.setenv("MINDSPEED_TP_SHARE", "1")
    sizes = f"""--num-attention-heads {case.heads} --ffn-hidden-size {case.ffn} --vocab-size 101
        --group-query-attention --num-query-groups {case.groups} --tp {tp} --ep {ep} --etp {etp}"""
    assert main(f"plan {FLAGS} {sizes} {flags}".split()) == 0
    (entry,) = json.loads(capsys.readouterr().out)["plans"]
    for rank, sent in zip(entry["ranks"], run_on(tp, sent_by_block, case, ep, etp), strict=True):
        planned = Counter(rank["sent_bytes"])
        assert (sent["attention"], sent["embedding"]) == (
            planned["attention"],
            planned["embedding"],
        )
        # plan leaves out the router's weights and counts.
        assert sent["mlp"] == pytest.approx(planned["mlp"] + planned["experts"], rel=0.01)


def sent_by_a_mixer(case):
    os.environ.update(MINDSPEED_TP_COLLECTIVES="padded")
    use_parallel()
    layer = make_model(case, make_config(case, 3, True)).bfloat16().decoder.layers[0]
    x = torch.randn(LENGTH // 3, 1, HIDDEN).bfloat16().cuda().requires_grad_()
    with sequence_length(LENGTH):
        return count(layer.self_attention, layer, x, None)["sent_bytes"]


def test_a_mixer_sends_what_plan_says(capsys):
    sizes = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in GDN.items())
    assert main(f"plan {FLAGS} {sizes} --num-attention-heads 9 --vocab-size 99 --tp 3".split()) == 0
    (entry,) = json.loads(capsys.readouterr().out)["plans"]
    sent = run_on(3, sent_by_a_mixer, BASE.but(config=LLAMA | GDN))
    assert sent == [rank["sent_bytes"]["gdn"] for rank in entry["ranks"]]
