"""`plan` for models with Gated DeltaNet, Mamba or multi-token prediction."""

import json

import pytest

from mindspeed_tp.checkpoint import import_hf
from mindspeed_tp.cli import main
from tests_extend.harness.hf_models import HYBRIDS, save_tiny, tensors_in
from tests_extend.harness.hf_mtp import add_mtp

QWEN3_5_27B = {
    "model_type": "qwen3_5",
    "text_config": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "full_attention_interval": 4,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "vocab_size": 248320,
    },
    "tie_word_embeddings": False,
}
NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "vocab_size": 131072,
    "tie_word_embeddings": False,
}
SIZES = "--hidden-size 64 --num-attention-heads 4 --vocab-size 128 --tp 3"


def planned(capsys, *words):
    capsys.readouterr()
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("config", "billions"), [(QWEN3_5_27B, 26.9), (NEMOTRON_3_NANO, 31.6)])
def test_published_hybrids_use_nine_tenths_of_the_devices(config, billions, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = planned(capsys, tmp_path)
    assert report["model"]["parameters"] / 1e9 == pytest.approx(billions, abs=0.05)
    assert [entry["tp"] for entry in report["plans"]] == list(range(2, 9))
    assert min(entry["device_use"] for entry in report["plans"]) >= 0.9
    assert main(["plan", str(tmp_path), "--tp=7"]) == 0
    assert "DeltaNet heads" in (tables := capsys.readouterr().out) or "Mamba heads" in tables


@pytest.mark.parametrize("name", [*HYBRIDS, "deepseek_v3"])
def test_the_flags_of_an_import_count_its_matrices(name, tmp_path, capsys):
    source = save_tiny(name, tmp_path / "source")
    if name != "nemotron_h":
        add_mtp(source)
    uncounted = "2.embed_tokens", "shared_head.head", "shared_expert_gate"
    matrices = (x for key, x in tensors_in(source).items() if not any(w in key for w in uncounted))
    expected = sum(each.numel() for each in matrices if each.dim() > 1)
    report = planned(capsys, *import_hf(source, tmp_path / "imported"), "--tp=3")
    assert report["model"]["parameters"] == expected
    assert sum(rank["parameters"] for rank in report["plans"][0]["ranks"]) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hybrid-layer-pattern M*K", "'K' in the layer pattern adds another kind of layer"),
        ("--hybrid-layer-pattern M* --mamba-num-heads 9", "9 heads of Mamba do not form 8 equal"),
        ("--hybrid-layer-pattern M* --mamba-num-groups 1", "2 heads of Mamba over 3"),
        ("--num-layers 4 --is-hybrid-model", "with no --hybrid-layer-pattern"),
        ("--hybrid-layer-pattern M* --mamba-head-dim 256", "No head of 256 fits"),
        ("--hybrid-layer-pattern M*/M/*", "the same layers for each depth"),
        ("--hybrid-layer-pattern M* --mtp-num-layers 1", "the same layers for each depth"),
        ("--hybrid-layer-pattern ME", "--num-experts"),
        ("--num-layers 4 --experimental-attention-variant gdn", "needs --linear-attention-freq"),
        ("--num-layers 4 --experimental-attention-variant gdn2", "plan cannot count"),
    ],
)
def test_refusals(flags, message, capsys):
    assert main(f"plan {SIZES} {flags}".split()) == 2
    assert message in capsys.readouterr().err


def test_a_range_ends_where_a_rank_would_get_no_head_of_the_mixer(capsys):
    flags = "--hybrid-layer-pattern M* --is-hybrid-model --mamba-num-heads 3 --mamba-num-groups 1"
    report = planned(capsys, *f"{SIZES} {flags} --tp 2-4".split())
    assert [entry["tp"] for entry in report["plans"]] == [2, 3]
    assert "3 heads of Mamba over 4" in report["left_out"]
