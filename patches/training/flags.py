"""`megatron.training`: its flags, its vocabulary padding and its start-up."""

from __future__ import annotations

import argparse
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.cpu.random import streams
from mindspeed_tp.extras import Extras
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import ModelLayout, refusals
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.stand_ins import te_specs

TRAINING = "megatron.training"
PADDING = "Padding to a multiple of the TP size would make the model depend on that size."

_MINDSPEED_FLAGS = {
    "--unaligned-linear": "Use the unaligned layers even where all sizes divide.",
    **dict.fromkeys(
        ("--use-fused-rmsnorm", "--use-fused-swiglu", "--use-fused-rotary-pos-emb"),
        "Accepted for MindSpeed's scripts; the backend chooses its kernels by itself.",
    ),
}


@patch(f"{TRAINING}.arguments:add_megatron_arguments", reason="Adds MindSpeed's flags and ours.")
def add_flags(original: Original, *args: Any, **kwargs: Any) -> argparse.ArgumentParser:
    parser = original(*args, **kwargs)
    flags = parser.add_argument_group("mindspeed-tp")
    for flag, meaning in _MINDSPEED_FLAGS.items():
        flags.add_argument(flag, action="store_true", help=meaning)
    flags.add_argument(
        "--no-dist-ckpt-optim-fully-reshardable",
        action="store_true",
        help="On the unaligned layers, save the optimizer per rank, as stock does by default.",
    )
    Extras.add_flags(flags)
    return parser


@patch(
    f"{TRAINING}.arguments:validate_args",
    reason="The layers are chosen, or refused, before the vocabulary is padded.",
)
def validate(original: Original, args: Any, *more: Any, **kwargs: Any) -> Any:
    fsdp = getattr(args, "use_torch_fsdp2", False) or getattr(args, "use_megatron_fsdp", False)
    if current_backend().device != "cuda" and not fsdp:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists on it.
    if args.num_experts and args.moe_grouped_gemm and current_backend().device != "cuda":
        args.moe_grouped_gemm = False  # Megatron would ask for a GPU's compute capability.
        te_specs.note("moe_grouped_gemm=False")
    result = original(args, *more, **kwargs)
    config, ranks = _as_config(args), args.tensor_model_parallel_size
    te_specs.relax_options(config)
    wants_te = args.transformer_impl == "transformer_engine"
    keeps_te = wants_te and te_specs.usable("transformer_engine")

    choice.flags.extras = Extras.from_flags(args)
    choice.flags.vocabulary_multiple = args.make_vocab_size_divisible_by
    choice.flags.need_unaligned = None
    if getattr(args, "unaligned_linear", False):
        choice.flags.need_unaligned = "--unaligned-linear"
    elif args.sequence_parallel and args.seq_length // args.context_parallel_size % ranks:
        choice.flags.need_unaligned = f"a sequence of {args.seq_length}"
    legacy = getattr(args, "use_legacy_models", False)
    can_serve = not (fsdp or legacy) and args.optimizer in ("adam", "sgd")
    wanted = wants_te or args.use_flash_attn or choice.lacks_local_attention(config)
    choice.flags.prefer_unaligned = can_serve and wanted and not keeps_te

    shape = choice.shape_of(config, getattr(args, "padded_vocab_size", None))
    choice.flags.unaligned = choice.is_unaligned(
        config, shape, ranks, choice.flags.prefer_unaligned
    )
    if choice.flags.unaligned:
        shards = choice.describe(choice.layout_for(config, shape, ranks))
        refusals.check_config(config, shards)
        if legacy:
            raise refusals.refusal("other_models", shards, "--use-legacy-models")
        # Megatron's local checkpoints take per-rank formats only.
        local = args.non_persistent_ckpt_type == "local"
        if not (local or getattr(args, "no_dist_ckpt_optim_fully_reshardable", False)):
            args.dist_ckpt_optim_fully_reshardable = True
    return result


def _as_config(args: Any) -> SimpleNamespace:
    """The arguments under the names of Megatron's config, which cannot be built this early."""
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    renamed = {
        "num_query_groups": groups,
        "num_moe_experts": args.num_experts,
        "gated_linear_unit": _is_gated(args),
    }
    return SimpleNamespace(**vars(args) | renamed)


@patch(f"{TRAINING}.tokenizer.tokenizer:_vocab_size_with_padding", before="0.17", reason=PADDING)
@patch(f"{TRAINING}.vocab_utils:calculate_padded_vocab_size", since="0.19", reason=PADDING)
@patch(
    "megatron.core.tokenizers.utils.build_tokenizer:vocab_size_with_padding",
    since="0.17",
    reason=PADDING,
)
def pad_vocabulary(original: Original, *args: Any, **kwargs: Any) -> int:
    call = bind(original, *args, **kwargs)
    if choice.flags.unaligned and "args" in call.arguments:
        call.arguments["args"] = config_with(call.arguments["args"], tensor_model_parallel_size=1)
    elif choice.flags.unaligned:
        call.arguments["tensor_model_parallel_size"] = 1
    return original(*call.args, **call.kwargs)


@patch(f"{TRAINING}.training:setup_model_and_optimizer", reason="Logs the backend and the layout.")
def set_up(original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    backend, layout = current_backend(), choice.layout_in(*result[0])
    if environment.is_first_rank():
        layers = _describe(layout) if layout else "stock's layers"
        print(f"mindspeed-tp: {backend.device} with {backend.collectives}; {layers}", flush=True)
    return result


def _describe(layout: ModelLayout) -> str:
    owned = tuple(len(layout.attention.owned_groups(rank)) for rank in range(layout.ffn.ranks))
    vocabulary = layout.vocabulary and layout.vocabulary.sizes
    return (
        f"unaligned layers, by TP rank: heads {layout.attention.heads.sizes}, K/V {owned}, "
        f"FFN {layout.ffn.sizes}, vocabulary {vocabulary}"
    )


@patch(
    "megatron.core.datasets.utils:compile_helpers",
    reason="It runs make even where the library is built, and wheels have no Makefile.",
)
def compile_helpers(original: Original) -> None:
    built = importlib.util.find_spec("megatron.core.datasets.helpers_cpp")
    library = Path(built.origin) if built and built.origin else None
    if library and library.with_name("Makefile").exists():
        stale = library.with_name("helpers.cpp").stat().st_mtime > library.stat().st_mtime
        library = None if stale else library
    if library is None:
        original()


@patch(
    f"{TRAINING}.initialize:_warmup_jit_function",
    reason="It halves a rank's FFN width, which may be odd, and draws random numbers.",
)
def warm_up(original: Original, *args: Any, **kwargs: Any) -> None:
    config = bind(original, *args, **kwargs).arguments.get("config")
    config = config or importlib.import_module(TRAINING).get_args()
    width = config.ffn_hidden_size
    if width // config.tensor_model_parallel_size % 2 and _is_gated(config):
        config.ffn_hidden_size = round_up(width, 2 * config.tensor_model_parallel_size)
    # On the CPU its dropout would move the stream that is about to draw the weights.
    on_cpu = current_backend().device == "cpu"
    try:
        with streams.drawing_from(device=on_cpu):
            original(*args, **kwargs)
    finally:
        config.ffn_hidden_size = width


def _is_gated(config: Any) -> bool:
    return any(
        getattr(config, name, False) for name in ("gated_linear_unit", "swiglu", "quick_geglu")
    )


@patch(f"{TRAINING}.initialize:initialize_megatron", device="cpu", reason="It asserts on CUDA.")
def initialize(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    call.arguments["allow_no_cuda"] = True
    return original(*call.args, **call.kwargs)


@patch("megatron.legacy.fused_kernels:load", device="npu", before="0.17", reason="It needs nvcc.")
@patch("megatron.legacy.fused_kernels:load", device="cpu", before="0.17", reason="It needs nvcc.")
def load_kernels(original: Original, *args: Any, **kwargs: Any) -> None:
    """There are none for this device."""
