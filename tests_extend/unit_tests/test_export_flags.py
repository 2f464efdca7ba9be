"""A new Megatron version brings new flags, and each may change the model that is exported."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mindspeed_tp.checkpoint import export_hf, import_hf, training_flags
from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.layout import ModelShape
from tests_extend.harness.hf_models import assert_same_bits, save_tiny
from tests_extend.harness.launch_scripts import needs_training
from tests_extend.harness.training_flags import HARMLESS, IN_THE_SHAPES

MODEL = Architecture(ModelShape(8, 1, 1, 8, 8, True, 8), 1, 8, epsilon=1e-5, tied=True)


def default_arguments():
    import mindspeed_tp.megatron_adaptor  # noqa: F401, I001
    from megatron.training import arguments

    return arguments.add_megatron_arguments(argparse.ArgumentParser()).parse_args([])


@needs_training
@pytest.mark.training
@pytest.mark.parity
def test_every_flag_has_one_class():
    classed = Counter(" ".join([IN_THE_SHAPES, *HARMLESS.values()]).split())
    classed.update([*training_flags.carried_over(replace(MODEL, rope_scaling=True))])
    classed.update([*vars(Extras()), *training_flags.REFUSED])
    classed.update([*training_flags.REFUSED_WITH_ROPE, *training_flags.REFUSED_WITH_WINDOW])
    assert [name for name in vars(default_arguments()) if classed[name] != 1] == []


@needs_training
@pytest.mark.training
@pytest.mark.parity
def test_no_default_is_refused():
    args = default_arguments()
    refused = training_flags.REFUSED | training_flags.REFUSED_WITH_ROPE
    refused |= training_flags.REFUSED_WITH_WINDOW
    assert [
        name for name in refused if getattr(args, name, None) not in (None, refused[name])
    ] == []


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
        ("qwen2", {"rotary_base": 77}, "rotary_base=77, not 10000"),
        ("mistral", {"window_attn_skip_freq": 2}, "--window-attn-skip-freq"),
        ("llama 3.1", {"rope_scaling_factor": 32.0}, "rope_scaling_factor=32.0, not 8"),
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
        ("qwen2", {"apply_residual_connection_post_layernorm": True}),
        ("gpt2", {"tanh_gelu": True, "no_rope_freq": 2, "rotary_base": 77}),
    ],
)
def test_flags_without_effect_on_this_model(name, flags, tmp_path):
    export_a_run(name, flags, tmp_path)
    assert_same_bits(tmp_path / "out", tmp_path / "source")
