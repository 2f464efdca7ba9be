"""Gives a drawn GPT other layers: Gated DeltaNet, Mamba or sparse attention."""

from dataclasses import replace
from importlib.util import find_spec

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp_patches.engine.versions import Releases
from tests_extend.harness import hybrids
from tests_extend.harness.cases import LLAMA

NEWER = Releases(since="0.19").hold()


def _heads_in_groups(ranks, chance):
    """At least a head for each rank. The groups may be fewer, or more."""
    groups = chance.randint(1, 2 * ranks)
    return groups * (-(-ranks // groups) + chance.randrange(3)), groups


def _without(case, *words):
    kept = {name: x for name, x in case.config.items() if not any(w in name for w in words)}
    return replace(case, config=kept)


def _gated_delta_net(case, parallel, chance):
    if "q_lora_rank" in case.config or (parallel.cp > 1 and not NEWER):
        return None
    heads, groups = _heads_in_groups(max(parallel.tp, 5), chance)
    sizes = {"linear_num_value_heads": heads, "linear_num_key_heads": groups}
    sizes["linear_conv_kernel_dim"] = chance.randint(2, 4)
    return case.but(config=LLAMA | hybrids.GDN | sizes)


def _mamba(case, parallel, chance):
    """Stock's spec for it needs TE, and has neither latent attention nor norms on the heads."""
    if not (has_te() and find_spec("triton")) or "q_lora_rank" in case.config:
        return None
    heads, groups = _heads_in_groups(max(parallel.tp, 5), chance)
    sizes = {"mamba_num_heads": heads, "mamba_num_groups": groups}
    sizes |= {"mamba_head_dim": 8, "mamba_state_dim": 4}
    has_experts = "num_moe_experts" in case.config
    pattern = "".join(chance.sample("MM*E" if has_experts else "MM*-", 4))
    lacked = "mtp", "qk_layernorm", "_freq", "softmax_type", "window", "mup", "qk_clip"
    case = _without(case, *lacked, *() if NEWER else ("recompute",))
    config = LLAMA | sizes | ({"moe_grouped_gemm": True} if has_experts else {})
    return case.but(kind=hybrids.mamba, layers=4, config=config, model={"pattern": pattern})


def _sparse_attention(case, parallel, chance):
    if not (has_te() and "q_lora_rank" in case.config and case.heads >= parallel.tp):
        return None
    # Stock has no packs before 0.19, and then needs sequence parallelism. It rounds the indexer's
    # weights to bf16 until 0.21, and weights its loss by the context-parallel size.
    is_rounded = Releases(since="0.19", before="0.21").hold()
    if case.packs or parallel.cp > 1 or (NEWER and not parallel.sequence) or is_rounded:
        return None
    if parallel.dp > 1 and not NEWER:  # Stock then adds up that loss over the microbatches.
        return None
    lacked = (
        () if NEWER else ("mtp", "recompute") if "recompute_modules" in case.config else ("mtp",)
    )
    case = _without(case, "softmax_type", "window", "qk_clip", "bias", *lacked)
    own = {"add_bias_linear": False, "dsa_indexer_topk": chance.randint(1, 9)}
    return case.but(config=hybrids.SPARSE | own)


def with_other_layers(job, chance):
    case, parallel, resumed = job
    if case.kind != "gpt" or chance.random() < 0.5:
        return job
    plain = case.but(te_spec=True, mask=None, mask_type="causal")
    kinds = chance.sample([_gated_delta_net, _mamba, _sparse_attention], 3)
    if (
        changed := next(filter(None, (add(plain, parallel, chance) for add in kinds)), None)
    ) is None:
        return job
    if "dsa_indexer_topk" in changed.config and resumed:
        resumed = resumed if resumed.tp <= case.heads and (resumed.sequence or not NEWER) else None
    parallel = replace(parallel, kernels=chance.random() < 0.3 and has_te())
    return job._replace(case=changed, parallel=parallel, resumed=resumed)
