"""A new Megatron version brings new flags, and each may change the model that is exported."""

import argparse
import copy
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from mindspeed_tp.checkpoint import export_hf, import_hf, training_flags
from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.mapping import Mapping
from mindspeed_tp.hf.options import OPTIONS, Role, names_in_args
from tests_extend.harness.hf_models import MODELS, assert_same_bits, save_tiny
from tests_extend.harness.launch_scripts import needs_training
from tests_extend.harness.training_flags import HARMLESS, IN_THE_SHAPES


def parsed(monkeypatch, *flags):
    import mindspeed_tp.megatron_adaptor  # noqa: F401, I001
    from megatron.training import arguments

    monkeypatch.setattr(sys, "argv", ["train.py", *flags])
    return arguments.parse_args()


@needs_training
@pytest.mark.training
@pytest.mark.parity
def test_every_flag_has_one_class(monkeypatch):
    classed = Counter(" ".join([IN_THE_SHAPES, *HARMLESS.values()]).split())
    compared = (name for name, option in OPTIONS.items() if option.role is Role.MATHS)
    classed.update({each for name in compared for each in names_in_args(name)})
    classed.update([*vars(Extras()), *training_flags.REFUSED, training_flags.BALANCING])
    classed.update(list(training_flags.REFUSED_WITH_EXPERTS))
    no_flags = {"rank", "world_size", "_is_global_batch_size_explicitly_specified"}
    assert [
        name for name in vars(parsed(monkeypatch)) if classed[name] != 1 and name not in no_flags
    ] == []


@needs_training
@pytest.mark.training
@pytest.mark.parametrize("name", MODELS)
def test_megatrons_parser_reads_the_printed_flags_as_they_are_meant(name, monkeypatch):
    kind, sizes = MODELS[name]
    model = Mapping.of(copy.deepcopy(sizes) | {"model_type": kind}).architecture
    training_flags.check(parsed(monkeypatch, *model.flags()), model, "The run")
    with pytest.raises(ValueError, match="The run was trained with"):
        training_flags.check(parsed(monkeypatch), model, "The run")


@needs_training
@pytest.mark.training
def test_a_scripts_own_flag_is_not_taken_for_ours(monkeypatch):
    from megatron.training import arguments

    def add_flag(parser):
        parser.add_argument("--final-logit-softcapping", type=float)
        return parser

    assert Extras.from_flags(parsed(monkeypatch, "--final-logit-softcapping=3")) != Extras()
    assert Extras.from_flags(arguments.parse_args(add_flag)) == Extras()


@pytest.mark.parity
def test_megatrons_layers_do_not_read_the_residual_flag():
    """Once they do, an export must refuse it."""
    import mindspeed_tp.megatron_adaptor  # noqa: F401, I001
    import megatron.core

    files = Path(megatron.core.__file__).parent.rglob("*.py")
    name = b"apply_residual_connection_post_layernorm"
    assert [file.name for file in files if name in file.read_bytes()] == ["transformer_config.py"]


def export_a_run(name, flags, folder):
    import_hf(save_tiny(name, folder / "source"), folder / "run")
    torch.save({"args": argparse.Namespace(**flags)}, folder / "run/release/common.pt")
    export_hf(folder / "run", folder / "out")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("qwen2", {"rotary_seq_len_interpolation_factor": 4}, r"-interpolation-factor \(4\)"),
        ("qwen2", {"no_rope_freq": 2}, r"--no-rope-freq \(2\)"),
        ("qwen2", {"softmax_type": "off-by-one"}, r"--softmax-type \(off-by-one\)"),
        ("qwen2", {"quick_geglu": True, "glu_linear_offset": 1.0}, "--quick-geglu.*--glu-linear"),
        ("qwen2", {"qk_l2_norm": True}, "--qk-l2-norm"),
        ("qwen2", {"use_mup": True}, "--use-mup"),
        ("qwen2", {"spec": ["their.module", "spec"]}, "--spec"),
        ("qwen2", {"rotary_base": 77}, r"--rotary-base \(77\), not 10000"),
        ("mistral", {"window_attn_skip_freq": 2}, "--window-attn-skip-freq"),
        ("llama 3.1", {"rope_scaling_factor": 32.0}, r"-scaling-factor \(32.0\), not 8"),
        ("mixtral", {"moe_router_topk": 3}, r"--moe-router-topk \(3\), not 2"),
        ("mixtral", {"moe_router_pre_softmax": True}, "--moe-router-pre-softmax"),
        ("mixtral", {"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ("mixtral", {"moe_apply_probs_on_input": True}, "--moe-apply-probs-on-input"),
        (
            "deepseek_v3",
            {"beta_slow": 0.25, "original_max_position_embeddings": 16},
            r"--mla-beta-fast \(32\), not 1.0 as",
        ),
        ("smollm3", {"no_rope_freq": [1, 0]}, "--no-rope-freq"),
        ("qwen2", {"attn_logit_softcapping": 5.0}, "--attn-logit-softcapping"),
        ("gpt2", {"tanh_gelu": True, "squared_relu": True}, "--squared-relu"),
    ],
)
def test_flags_that_change_the_model_but_no_shape(name, flags, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_a_run(name, flags, tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen2", {"window_attn_skip_freq": 2, "rope_scaling_factor": 32.0}),
        ("qwen2", {"rotary_seq_len_interpolation_factor": 1, "mtp_num_layers": 0}),
        ("qwen2", {"moe_router_topk": 3, "moe_latent_size": 4, "yarn_beta_fast": 2}),
        ("smollm3", {"no_rope_freq": [0, 1], "window_attn_skip_freq": [0, 1]}),
        ("qwen2", {"apply_residual_connection_post_layernorm": True}),
        ("gpt2", {"tanh_gelu": True, "no_rope_freq": 2, "rotary_base": 77}),
    ],
)
def test_flags_without_effect_on_this_model(name, flags, tmp_path):
    export_a_run(name, flags, tmp_path)
    assert_same_bits(tmp_path / "out", tmp_path / "source")
