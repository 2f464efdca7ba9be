"""Random shapes, layouts and combinations of features."""

import random
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch.nn.functional as F
from megatron.core import optimizer
from megatron.core.optimizer import muon
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.multi_token_prediction import SUPPORTED_ATTN_MASK

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.collectives.strategies import STRATEGIES
from mindspeed_tp.layout.refusals import REFUSED
from mindspeed_tp_patches.engine.versions import Releases
from tests_extend.harness.cases import FULL_RECOMPUTE, MLA, MOE, Case, Parallel
from tests_extend.harness.drawn_layers import with_other_layers
from tests_extend.harness.te_attention import UNREADABLE, refuses_mask, te_is_the_oracle
from tests_extend.harness.user_programs import KINDS, WRAPPERS, Program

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
    dict.fromkeys(FULL_RECOMPUTE)
    | {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]},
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
# Stock computes these from each rank's tokens, and so does the oracle.
ROUTING_BY_RANK = [
    {"moe_expert_capacity_factor": 1.0},
    {"moe_expert_capacity_factor": 0.6, "moe_token_drop_policy": "position"},
    {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True},
    {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
]
DEFERRING = {"defer_embedding_wgrad_compute": True, "gradient_accumulation_fusion": True}
OFFLOADING = {
    "fine_grained_activation_offloading": True,
    "offload_modules": ["attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm"],
    "min_offloaded_tensor_size": 1,
}
HAS_MUON = getattr(optimizer, "emerging_optimizers", muon).HAVE_EMERGING_OPTIMIZERS
MASKS = [None, None, "causal", "keys only", "left padding", "random"]
TE_MASKS = [*MASKS, "open", "no padding", "right padding", "square", "dummy", *UNREADABLE]


class Job(NamedTuple):
    case: Case
    parallel: Parallel
    #: Where it goes on from a checkpoint of its first step, if anywhere.
    resumed: Parallel | None


def _some(chance, options, at_most):
    chosen = chance.sample(options, chance.randint(0, at_most))
    return {name: value for option in chosen for name, value in option.items()}


def _one_in(chance, count):
    return chance.randrange(count) == 0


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


def _as_a_user_runs_it(case, sizes, chance):
    """With a program, and for GPT with a spec and a type and form of mask."""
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


def _with_own_loss(case, chance):
    if chance.random() < 0.6:
        return case
    # The other models and multi-token prediction compute their losses inside.
    gives_logits = case.kind == "gpt" and "mtp_num_layers" not in case.config
    return case.but(own_loss=chance.choice(["subclass", "outside"]) if gives_logits else "subclass")


def _pack(length, unit, chance):
    """Up to four documents in slots of a multiple of `unit`. Most are short, and some empty."""
    cuts = sorted(unit * chance.randint(0, length // unit) for _ in range(chance.randrange(4)))
    slots = [stop - start for start, stop in pairwise([0, *cuts, length])]
    return tuple((chance.choice([0, min(1, n), n // 4, chance.randint(0, n)]), n) for n in slots)


def _with_packs(case, parallel, chance):
    """Only the unaligned layers take packs. The oracle runs each document apart."""
    takes_packs = case.kind == "gpt" and case.heads % parallel.tp
    if not takes_packs or "mtp_num_layers" in case.config or chance.random() < 0.6:
        return case
    unit = 2 * parallel.cp if parallel.cp > 1 else 1
    while True:
        packs = tuple(_pack(length, unit, chance) for length in case.lengths)
        if any(tokens for pack in packs for tokens, _ in pack):
            break
    # What a router adds up over a microbatch would differ between a pack and its documents.
    quiet = {"moe_aux_loss_coeff": 0, "moe_z_loss_coeff": None, "moe_router_bias_update_rate": 0}
    config = quiet if "num_moe_experts" in case.config else {}
    return case.but(packs=packs, batch=1, mask=None, mask_type="causal", config=config)


def _another_layout(case, parallel, chance):
    """A wrapper renames parameters, so its checkpoints are a matter of the user's."""
    if chance.random() < 0.7 or (case.program and case.program.kind in WRAPPERS):
        return None
    sharded = {"use_distributed_optimizer": parallel.ddp.get("use_distributed_optimizer", False)}
    # Experts on other ranks than the rest have their own optimizer, which stock cannot merge.
    experts = {"expert_tp": 1} if parallel.ep > 1 or parallel.expert_tp else {}
    layouts = [
        Parallel(tp, sequence=tp > 1 and parallel.sequence, ddp=sharded, **experts)
        for tp in range(2 if experts else 1, 6)
        if tp != parallel.tp and (case.heads % tp or not case.packs)
    ]
    fitting = [
        each
        for each in layouts
        if _beside_te(case, each) == case and not allowed_refusals(case, each)
    ]
    return chance.choice(fitting) if fitting else None


def _with_recipe_options(job, chance):
    case, parallel, resumed = job
    # Before 0.21, stock divides that loss by each context-parallel rank's own tokens.
    if parallel.cp > 1 and Releases(before="0.21").hold():
        case = replace(case, config={k: v for k, v in case.config.items() if "mtp" not in k})
    if case.kind == "gpt" and Releases(since="0.17").hold() and _one_in(chance, 6):
        case = case.but(config={"use_mup": True, "mup_base_hidden_size": 8, "mup_output_mult": 2.0})
    if "num_moe_experts" not in case.config:
        return Job(case, parallel, resumed)
    if has_te() and case.te_spec and _one_in(chance, 3):
        case = case.but(config={"moe_latent_size": 12})
    if parallel.cp == 1 and not case.packs and _one_in(chance, 2):
        # If all of a rank's tokens are the same, Sinkhorn makes all experts tie.
        may_tie = case.lengths[0] < 2 * parallel.tp
        config = chance.choice(ROUTING_BY_RANK[:-1] if may_tie else ROUTING_BY_RANK) | {
            "moe_token_dispatcher_type": "alltoall"
        }
        # With padding to capacity, stock needs replicas of one length.
        lengths = case.lengths[:1] * len(case.lengths)
        batch = max(case.batch, 2)
        case = case.but(config=config, routed_on=parallel.tp, lengths=lengths, batch=batch)
        resumed = None
    elif has_te() and _one_in(chance, 2):
        case = case.but(config={"moe_router_fusion": True})
    return Job(case, parallel, resumed)


def _with_other_optimizers(job, chance):
    case, parallel, resumed = job
    is_plain = case.kind == "gpt" and not (case.program or parallel.ddp)
    # With one token, Q and K have no gradient, and Muon would blow up its rounding error.
    longest = max([n for pack in case.packs for n, _ in pack] or case.lengths)
    if is_plain and HAS_MUON and _one_in(chance, 2) and longest > 1:
        mode = chance.choice(["duplicated", "distributed"])
        # Its default precision rounds to bf16 within each iteration.
        muon = {"optimizer": "muon", "muon_tp_mode": mode, "muon_fp32_matmul_prec": "highest"}
        return Job(case.but(optimizer=muon), parallel, None)
    # Stock clips only behind TE's attention, and takes no other rows in the QKV weight.
    has_other_rows = case.config.get("attention_output_gate") or "mtp_num_layers" in case.config
    on_te = is_plain and has_te() and case.te_spec and te_is_the_oracle(case)
    on_te &= "experimental_attention_variant" not in case.config
    if on_te and not (has_other_rows or case.packs or resumed or parallel.cp > 1):
        case = case.but(config={"qk_clip": True, "qk_clip_threshold": 0.3})
    return Job(case, parallel, resumed)


def _with_options_for_speed(job, chance):
    """These must change no result, whether they hold or are replaced."""
    case, parallel, resumed = job
    config, on_te, options = case.config, has_te() and case.te_spec and case.kind == "gpt", []
    is_unaligned = case.heads % parallel.tp
    # In torch's checkpoint, TE's fused accumulation gives DDP's overlap no gradient to wait for.
    is_wrapped = on_te and case.program and case.program.kind == "checkpoint_wrapper"
    fails_in_te = is_wrapped and parallel.ddp.get("overlap_grad_reduce")
    if is_unaligned and parallel.pp > 1 and case.kind == "gpt" and not fails_in_te:
        options.append(DEFERRING | {"wgrad_deferral_limit": chance.randint(0, 1)})
    has_alltoall = config.get("moe_token_dispatcher_type") == "alltoall" and not case.routed_on
    if has_alltoall and case.hidden % 4 == 0 and (parallel.ep > 1 or not parallel.expert_tp):
        options.append({"moe_token_dispatcher_type": "flex"})
    if on_te and is_unaligned and not config.get("attention_output_gate"):
        options.append({"fused_single_qkv_rope": True})
    if on_te and not config.get("recompute_granularity"):
        # Stock offloads attention's inputs only where RoPE has copied them, and fails on a stage
        # of one layer.
        has_rope = case.model["position_embedding_type"] == "rope" and "no_rope_freq" not in config
        frees_its_gate = config.get("attention_output_gate") and not is_unaligned
        frees_the_indexers_input = "dsa_indexer_topk" in config
        if has_rope and parallel.pp == 1 and not (frees_its_gate or frees_the_indexers_input):
            options.append(OFFLOADING)
        elif is_unaligned:
            options.append({"cuda_graph_impl": "local"})
    if on_te and parallel.sequence and parallel.world_size == parallel.tp and _one_in(chance, 2):
        length = -(-case.lengths[0] // parallel.tp) * parallel.tp
        if not (case.packs or config.keys() & {"num_moe_experts", "q_lora_rank"}):
            case = case.but(lengths=(length,) * len(case.lengths))
            return Job(case, replace(parallel, config={"tp_comm_overlap": True}), resumed)
    return Job(case, replace(parallel, config=_some(chance, options, len(options))), resumed)


def _with_weights(job, chance):
    case, parallel, resumed = job
    if case.routed_on or not _one_in(chance, 5):  # That oracle takes each rank's tokens as equal.
        return job
    weights = ",".join(str(chance.choice([1, 1.5, 2, 9])) for _ in range(parallel.tp))
    environment = parallel.environment | {
        "MINDSPEED_TP_WEIGHTS": weights,
        "MINDSPEED_TP_SHARE": "0",
    }
    return Job(case, replace(parallel, environment=environment), resumed)


def draw(number):
    """The `Job` with this number. About a quarter have weights that divide."""
    chance = random.Random(number)
    kind = chance.choice(["gpt", "experts", "mla", "gpt", "experts", "bert", "t5"])
    tp, divides = chance.choice([2, 3, 4, 2, 3, 5, 8]), _one_in(chance, 4)
    others = [{}, {"dp": 2}, {"pp": 2}, {"cp": 2}] if tp <= 4 else [{}]
    sizes = chance.choice([*others, {"pp": 2, "dp": 2}] if tp == 2 else others)
    if kind == "t5":  # Stock has no pipeline for it.
        sizes = {name: size for name, size in sizes.items() if name != "pp"}
    unit, context = (tp if divides else 1), 2 * sizes["cp"] if "cp" in sizes else 1

    def size(least, most):
        return -(-chance.randint(least, most) // unit) * unit

    config = _some(chance, CONFIGS, 4)
    if kind in ("gpt", "experts", "mla"):
        config |= _some(chance, GPT_CONFIGS, 2)
    if kind == "mla" or (kind == "experts" and _one_in(chance, 4)):
        config |= MLA | {"rotary_interleaved": False, "attention_output_gate": False}
    if kind == "experts":
        config |= MOE | _some(chance, EXPERT_CONFIGS, 3)
        whole_experts = {"expert_tp": 1} | ({"ep": 2} if tp % 2 == 0 else {})
        sizes |= chance.choice([{}, whole_experts, {"ep": sizes.get("dp", 1)}])
        devices = tp * sizes.get("dp", 1)
        if not divides and _one_in(chance, 2):  # The experts do not divide.
            config["num_moe_experts"] = devices + chance.randint(1, devices - 1)
            sizes |= {"expert_tp": 1, "ep": devices}

    heads = size(1, tp - 1) if _one_in(chance, 3) else size(tp, 4 * tp)
    divisors = [n for n in range(1, heads + 1) if heads % n == 0]
    microbatches = 2 if sizes.keys() & {"dp", "pp"} else chance.randint(1, 2)
    lengths = [context * chance.randint(1, chance.choice([4, 17, 17])) for _ in range(microbatches)]
    if "mtp_num_layers" in config:  # With one token, stock's loss is not a number.
        lengths = [max(length, 2) for length in lengths]
    # Stock's allgather dispatcher takes no variable lengths, nor replicas that differ in length.
    allgather = config.get("moe_token_dispatcher_type") == "allgather"
    if ("pp" in sizes and (allgather or _one_in(chance, 2))) or (allgather and divides):
        lengths = lengths[:1] * microbatches
    # With 8 tokens or fewer for each rank but one, the last ranks have no row of the vocabulary.
    vocabulary = size(tp + 1, 8 * (tp - 1)) if _one_in(chance, 4) else size(16, 130)
    needs_rope = config.keys() & {"q_lora_rank", "mtp_num_layers"}  # as megatron.training demands
    positions = "rope" if needs_rope or _one_in(chance, 2) else "learned_absolute"
    case = Case(
        kind=kind if kind in ("bert", "t5") else "gpt",
        heads=heads,
        groups=heads if kind == "t5" else chance.choice(divisors),
        hidden=size(16, 40),
        head_size=chance.choice([4, 6, 8]),
        ffn=size(8, 70),
        vocabulary=vocabulary,
        lengths=tuple(lengths),
        batch=chance.randint(1, 3),
        steps=2,
        mask=chance.choice(MASKS),
        named_weights=True,
        config=config,
        model={
            "position_embedding_type": positions,
            "share_embeddings_and_output_weights": _one_in(chance, 2),
        },
    )
    ddp = {
        name: _one_in(chance, 2) for name in ("use_distributed_optimizer", "overlap_grad_reduce")
    }
    parallel = Parallel(
        tp,
        sequence=kind == "experts" or not _one_in(chance, 3),
        ddp=ddp if "dp" in sizes else {},
        environment={
            "MINDSPEED_TP_COLLECTIVES": chance.choice(list(STRATEGIES)),
            "MINDSPEED_TP_SHARE": "0" if _one_in(chance, 5) else "1",
        },
        **sizes,
    )
    case = _beside_te(_as_a_user_runs_it(case, sizes, chance), parallel)
    case = _with_packs(_with_own_loss(case, chance), parallel, chance)
    job = Job(case, parallel, _another_layout(case, parallel, chance))
    for add in (
        _with_recipe_options,
        with_other_layers,
        _with_other_optimizers,
        _with_options_for_speed,
        _with_weights,
    ):
        job = add(job, chance)
    return job


def allowed_refusals(case, parallel):
    """Words of the refusals that docs/support.md has for this job."""
    config, encoder, context = case.config, case.kind in ("bert", "t5"), parallel.cp > 1
    applies = {
        "encoder_options": encoder and context,
        "cross_attention": case.kind == "t5" and "window_size" in config,
        "sinks_in_head_groups": case.heads < parallel.tp
        and config.get("softmax_type") == "learnable",
    }
    words = [REFUSED[key].feature for key in applies if applies[key]]
    if (
        case.program
        and case.program.kind == "subclass"
        and "mixer.norm" in str(case.program.target)
    ):
        words.append("a forward for Mamba's norm")
    if refuses_mask(case):
        words.append("Give None, or a torch.bool mask")
    if case.heads * min(case.head_size, config.get("v_head_dim", 99)) < parallel.tp:
        words.append("each rank needs at least one feature")
    return words


def limit_of_stock(case, error):
    """The name of the known limit that keeps stock from running the case on one rank, if any."""
    mtp, program = "mtp_num_layers" in case.config, case.program and case.program.kind
    on_softmax = program == "checkpoint_wrapper" and "softmax" in str(case.program.target)
    has_one_token = 1 in case.lengths or any(n <= 1 for pack in case.packs for n, _ in pack)
    limits = {
        "a recomputed softmax, which masks in place": (on_softmax, "by an inplace operation"),
        "MTP with no_rope_freq": (mtp and "no_rope_freq" in case.config, "index out of range"),
        "TE on one token": (case.kind != "gpt" and has_one_token, "qkv memory layout"),
        "T5's two masks for TE in a recomputed attention": (case.kind == "t5", "is of type tuple"),
        "a patch of a cached forward": (program == "class patch", "no attribute 'cache_clear'"),
    }
    met = (name for name, (applies, words) in limits.items() if applies and words in str(error))
    return next(met, None)
