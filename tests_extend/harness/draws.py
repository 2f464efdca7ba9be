"""Random shapes, layouts and combinations of features."""

import random

import torch.nn.functional as F
from hypothesis import strategies as st
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.multi_token_prediction import SUPPORTED_ATTN_MASK

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.collectives.strategies import STRATEGIES
from mindspeed_tp.layout.refusals import REFUSED
from tests_extend.harness.cases import FULL_RECOMPUTE, MLA, MOE, Case, Parallel
from tests_extend.harness.te_attention import UNREADABLE, refuses_mask
from tests_extend.harness.user_programs import KINDS, Program

CONFIGS = [
    {"normalization": "RMSNorm"},
    {"gated_linear_unit": True, "activation_func": F.silu},
    {"add_bias_linear": False},
    {"add_qkv_bias": True},
    {"qk_layernorm": True},
    {"apply_residual_connection_post_layernorm": True},
    {"calculate_per_token_loss": True},
    {"softmax_type": "learnable"},
    {"softmax_type": "off-by-one"},
    {"window_size": (3, 0)},
    {"window_size": (2, 1), "window_attn_skip_freq": 2},
    FULL_RECOMPUTE,
    {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]},
]
GPT_CONFIGS = [
    {"attention_output_gate": True},
    {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0},
    {"no_rope_freq": 2},
    {"rotary_interleaved": True},
]
EXPERT_CONFIGS = [
    {"moe_token_dispatcher_type": "allgather"},
    {"moe_shared_expert_intermediate_size": 23},
    {"moe_shared_expert_intermediate_size": 24, "moe_shared_expert_gate": True},
    {"moe_ffn_hidden_size": 24},
    {"moe_layer_freq": [0, 1]},
    {"moe_router_load_balancing_type": "seq_aux_loss"},
    {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
]
# Stock computes these from one rank's tokens, whatever the shape, so they need an uneven one.
REFUSED_EXPERT_CONFIGS = [
    {"moe_expert_capacity_factor": 1.0},
    {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
]
MASKS = [None, None, "causal", "keys only", "left padding", "random"]
TE_MASKS = [*MASKS, "open", "no padding", "right padding", "square", "dummy", *UNREADABLE]


def _some(draw, options, at_most):
    chosen = draw(st.lists(st.sampled_from(options), max_size=at_most))
    return {name: value for option in chosen for name, value in option.items()}


def _one_in(draw, count):
    return draw(st.sampled_from([False] * (count - 1) + [True]))


def _beside_te(case, parallel):
    """A shape that divides has stock's attention, and so TE's own limits and meaning of masks."""
    divides = not any(size % parallel.tp for size in (case.heads, case.vocabulary))
    if not (has_te() and case.te_spec and divides):
        return case
    window = case.config.get("window_size")
    # Context parallelism needs TE's fused kernels.
    if parallel.cp > 1 or (window and (window[1] or case.kind != "gpt")) or min(case.lengths) == 1:
        return case.but(te_spec=False, mask=None)
    return case.but(mask_type="causal", mask=None)


def _as_a_user_runs_it(case, sizes):
    """With a program, and for GPT with a spec and a type and form of mask.

    These follow from the rest of the job, because hypothesis favours the first few of any list.
    """
    chance = random.Random(repr((case, sizes)))
    if kind := chance.choice([None, *KINDS]):
        case = case.but(program=Program(kind, chance.randrange(10**6)))
    if case.kind != "gpt":
        return case.but(te_spec=True, mask=None) if has_te() and chance.random() < 0.8 else case
    kinds = SUPPORTED_ATTN_MASK if "mtp_num_layers" in case.config else list(AttnMaskType)
    case = case.but(mask_type=chance.choice([*kinds, AttnMaskType.causal]).name)
    # A mask of very few tokens can hide them all, and a square one may be [batch, keys].
    few = min(case.lengths) <= 3 * sizes.get("cp", 1)
    if chance.random() < (0.1 if has_te() else 0.3):
        return case
    case = case.but(te_spec=True, mask=None if few else chance.choice(TE_MASKS))
    if "num_moe_experts" in case.config:
        case = case.but(config={"moe_grouped_gemm": chance.random() < 0.7})
    if has_te() and chance.random() < 0.5:  # These reach TE's own attention.
        case = case.but(mask_type="causal", mask=chance.choice([None, "causal"]))
    # A pipeline's first stage would refuse the mask alone, and leave the launcher to end the rest.
    return case.but(mask=None) if "pp" in sizes and refuses_mask(case) else case


@st.composite
def jobs(draw):
    """A case, and the ranks to train it on. About a quarter have weights that divide."""
    kind = draw(st.sampled_from(["gpt", "experts", "mla", "gpt", "experts", "bert", "t5"]))
    tp, divides = draw(st.sampled_from([2, 3, 4, 2, 3, 5, 8])), _one_in(draw, 4)
    others = [{}, {"dp": 2}, {"pp": 2}, {"cp": 2}] if tp <= 4 else [{}]
    sizes = draw(st.sampled_from([*others, {"pp": 2, "dp": 2}] if tp == 2 else others))
    if kind == "t5":  # Stock has no pipeline for it.
        sizes = {name: size for name, size in sizes.items() if name != "pp"}
    unit, context = (tp if divides else 1), 2 * sizes["cp"] if "cp" in sizes else 1

    def size(least, most):
        return -(-draw(st.integers(least, most)) // unit) * unit

    config = _some(draw, CONFIGS, 4)
    if kind in ("gpt", "experts", "mla"):
        config |= _some(draw, GPT_CONFIGS, 2)
    if kind == "mla" or (kind == "experts" and _one_in(draw, 4)):
        config |= MLA | {"rotary_interleaved": False, "attention_output_gate": False}
    if kind == "experts":
        config |= MOE | _some(draw, EXPERT_CONFIGS, 3)
        if not divides and _one_in(draw, 8):
            config |= draw(st.sampled_from(REFUSED_EXPERT_CONFIGS)) | {"moe_ffn_hidden_size": 19}
        whole_experts = {"expert_tp": 1} | ({"ep": 2} if tp % 2 == 0 else {})
        sizes |= draw(st.sampled_from([{}, whole_experts, {"ep": sizes.get("dp", 1)}]))
        devices = tp * sizes.get("dp", 1)
        if not divides and _one_in(draw, 2):  # The experts do not divide.
            config["num_moe_experts"] = devices + draw(st.integers(1, devices - 1))
            sizes |= {"expert_tp": 1, "ep": devices}

    heads = size(1, tp - 1) if _one_in(draw, 3) else size(tp, 4 * tp)
    divisors = [n for n in range(1, heads + 1) if heads % n == 0]
    microbatches = 2 if sizes.keys() & {"dp", "pp"} else draw(st.integers(1, 2))
    lengths = [context * draw(st.integers(1, 17)) for _ in range(microbatches)]
    if "pp" in sizes and (
        config.get("moe_token_dispatcher_type") == "allgather" or _one_in(draw, 2)
    ):
        lengths = lengths[:1] * microbatches
    needs_rope = config.keys() & {"q_lora_rank", "mtp_num_layers"}  # as megatron.training demands
    positions = "rope" if needs_rope or _one_in(draw, 2) else "learned_absolute"
    case = Case(
        kind=kind if kind in ("bert", "t5") else "gpt",
        heads=heads,
        groups=heads if kind == "t5" else draw(st.sampled_from(divisors)),
        hidden=size(16, 40),
        head_size=draw(st.sampled_from([4, 6, 8])),
        ffn=size(8, 70),
        vocabulary=size(16, 130),
        lengths=tuple(lengths),
        batch=draw(st.integers(1, 3)),
        steps=2,
        mask=draw(st.sampled_from(MASKS)),
        named_weights=True,
        config=config,
        model={
            "position_embedding_type": positions,
            "share_embeddings_and_output_weights": draw(st.booleans()),
        },
    )
    ddp = {
        name: draw(st.booleans()) for name in ("use_distributed_optimizer", "overlap_grad_reduce")
    }
    parallel = Parallel(
        tp,
        sequence=kind == "experts" or not _one_in(draw, 3),
        ddp=ddp if "dp" in sizes else {},
        environment={
            "MINDSPEED_TP_COLLECTIVES": draw(st.sampled_from(list(STRATEGIES))),
            "MINDSPEED_TP_SHARE": "0" if _one_in(draw, 5) else "1",
            "MINDSPEED_TP_EVEN_LOGITS": str(int(_one_in(draw, 4))),
        },
        **sizes,
    )
    return _beside_te(_as_a_user_runs_it(case, sizes), parallel), parallel


def allowed_refusals(case, parallel):
    """Words of the refusals that docs/support.md has for this job."""
    config, encoder, context = case.config, case.kind != "gpt", parallel.cp > 1
    applies = {
        "moe_dropping": "moe_expert_capacity_factor" in config,
        "moe_balancing": config.get("moe_router_load_balancing_type") == "sinkhorn",
        "mtp_with_context": context and "mtp_num_layers" in config,
        "encoder_options": encoder and context,
        "cross_attention": case.kind == "t5" and "window_size" in config,
        "sinks_in_teams": case.heads < parallel.tp and config.get("softmax_type") == "learnable",
    }
    words = [REFUSED[key].feature for key in applies if applies[key]]
    if refuses_mask(case):
        words.append("Give None, or a torch.bool mask")
    if case.heads * min(case.head_size, config.get("v_head_dim", 99)) < parallel.tp:
        words.append("each rank needs at least one feature")
    share = -(-case.vocabulary // parallel.tp)
    even_logits = parallel.environment["MINDSPEED_TP_EVEN_LOGITS"] == "1"
    if even_logits and share * (parallel.tp - 1) >= case.vocabulary:
        words.append("leaves none for the last")
    return words
