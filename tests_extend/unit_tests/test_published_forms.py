"""Models as their makers publish them: with more than the language model, and older configs."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from mindspeed_tp.checkpoint import export_hf, import_hf
from mindspeed_tp.hf.mapping import Mapping
from tests_extend.harness import hf_models
from tests_extend.harness.hf_models import (
    HYBRIDS,
    assert_same_bits,
    edit,
    logits_of,
    replace_tensors,
    save_tiny,
    tensors_in,
)
from tests_extend.harness.hf_mtp import add_mtp


def round_trip(source, tmp_path):
    """The exported config."""
    import_hf(source, tmp_path / "imported")
    export_hf(tmp_path / "imported", tmp_path / "exported")
    return json.loads((tmp_path / "exported/config.json").read_text())


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_multi_token_prediction_that_does_not_fit_is_left_out(name, tmp_path, caplog):
    plain, source = (save_tiny(name, tmp_path / folder) for folder in ("plain", "source"))
    modules = "eh_proj", "enorm", "self_attn.o_proj", "shared_head.head"
    more = {f"model.layers.2.{module}.weight": torch.ones(3) for module in modules}
    save_file(tensors_in(plain) | more, source / "model.safetensors")
    edit(source / "config.json", num_nextn_predict_layers=1)
    round_trip(source, tmp_path)
    assert "without multi-token prediction (model.layers.2.*)" in caplog.text
    assert_same_bits(tmp_path / "exported", plain)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "exported").num_mtp_layers == 0


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize(("dtype", "fused"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_hybrid_returns_bit_for_bit(name, dtype, fused, tmp_path):
    source = save_tiny(name, tmp_path / "source", dtype, fused=fused)
    # Below a half, a weight minus one would be rounded. Qwen3.5 has this norm in float32.
    small = torch.tensor([1e-3, -0.3, 0.49, 1.0, 3e-7]).to(
        torch.float32 if "3.5" in name else dtype
    )
    norms = {key: small for key in tensors_in(source) if key.endswith("linear_attn.norm.weight")}
    replace_tensors(source, norms)
    round_trip(source, tmp_path)
    assert_same_bits(tmp_path / "exported", source)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("deepseek_v3", "num_nextn_predict_layers"),
        ("glm4_moe", "num_nextn_predict_layers"),
        ("nemotron 3", "num_nextn_predict_layers"),
        ("qwen3.5 moe", "mtp_num_hidden_layers"),
    ],
)
def test_multi_token_prediction_returns_bit_for_bit(name, key, tmp_path, caplog):
    """Qwen3.5 has fused experts in its layers, and separate ones there."""
    source = save_tiny(name, tmp_path / "source", fused="3.5" in name)
    add_mtp(source)
    assert round_trip(source, tmp_path)[key] == 1
    assert_same_bits(tmp_path / "exported", source)
    assert "without" not in caplog.text


def test_multi_token_prediction_with_an_embedding_of_its_own_is_left_out(tmp_path, caplog):
    add_mtp(source := save_tiny("glm4_moe", tmp_path / "source"))
    replace_tensors(source, {"model.layers.2.embed_tokens.weight": torch.ones(101, 36)})
    assert round_trip(source, tmp_path)["num_nextn_predict_layers"] == 0
    assert "model.layers.2.embed_tokens.weight differs from model.embed_tokens" in caplog.text


def test_a_config_that_counts_layers_which_transformers_did_not_save(tmp_path):
    source = save_tiny("deepseek_v3", tmp_path / "source", num_nextn_predict_layers=1)
    assert round_trip(source, tmp_path)["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(("name", "kind"), [("qwen3.5", "Qwen3_5"), ("qwen3.5 moe", "Qwen3_5Moe")])
def test_the_language_model_of_qwen3_5_with_vision(name, kind, tmp_path, caplog):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    text = json.loads((save_tiny(name, tmp_path / "text") / "config.json").read_text())
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=vision, **tied)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    model.set_experts_implementation("eager")
    model.save_pretrained(tmp_path / "source")
    assert round_trip(tmp_path / "source", tmp_path)["model_type"] == text["model_type"]
    assert "without the vision tower" in caplog.text
    torch.testing.assert_close(logits_of(tmp_path / "exported"), model(hf_models.tokens()).logits)


def test_an_ordinary_layer_is_not_taken_for_multi_token_prediction(tmp_path):
    source = save_tiny("deepseek_v3", tmp_path / "source", num_hidden_layers=3)
    edit(source / "config.json", num_hidden_layers=2)
    with pytest.raises(ValueError, match=r"model\.layers\.2\..* not absent"):
        import_hf(source, tmp_path / "out")


def test_kimi_k2_becomes_a_model_that_needs_no_remote_code(tmp_path):
    source = save_tiny("moonlight", tmp_path / "source")
    expected, code = logits_of(source), "modeling_deepseek.DeepseekV3ForCausalLM"
    own = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    edit(
        source / "config.json", model_type="kimi_k2", auto_map={"AutoModelForCausalLM": code}, **own
    )
    assert "auto_map" not in round_trip(source, tmp_path)
    torch.testing.assert_close(logits_of(tmp_path / "exported"), expected)


@pytest.mark.parametrize("as_published", [True, False])
def test_the_language_model_of_gemma_3_with_vision(as_published, tmp_path, caplog):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = json.loads((save_tiny("gemma3", tmp_path / "text") / "config.json").read_text())
    text["final_logit_softcapping"] = 0.1  # That class does not apply it.
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "source", save_original_format=as_published)
    assert round_trip(tmp_path / "source", tmp_path)["model_type"] == "gemma3_text"
    assert "without the vision tower" in caplog.text
    torch.testing.assert_close(logits_of(tmp_path / "exported"), model(hf_models.tokens()).logits)


def test_quantised_weights_are_refused_though_the_config_does_not_say_so(tmp_path):
    source = save_tiny("mixtral", tmp_path / "source")
    tensors, name = tensors_in(source), "model.layers.1.block_sparse_moe.experts.3.w1.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1)}
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(ValueError, match=f"quantised: {name} is F8_E4M3"):
        import_hf(source, tmp_path / "out")


def test_a_float32_router_bias_beside_bf16_weights_keeps_its_bits(tmp_path):
    source = save_tiny("glm4_moe", tmp_path / "source", torch.bfloat16)
    bias = {"model.layers.1.mlp.gate.e_score_correction_bias": torch.randn(7)}
    replace_tensors(source, bias)
    round_trip(source, tmp_path)
    assert_same_bits(tmp_path / "exported", source)


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LONG = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (
            {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": YARN},
            "yarn --rotary-base 1000000 --rotary-scaling-factor 4.0 "
            "--yarn-original-max-position-embeddings 32768",
        ),
        (
            {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "interpolation-factor 8 --window-size 4095,0 --window-attn-skip-freq 6",
        ),
        (
            {"model_type": "qwen3", "rope_scaling": YARN, "original_max_position_embeddings": 16},
            "--yarn-original-max-position-embeddings 16",
        ),
        ({"model_type": "phi3", "auto_map": {}}, "--swiglu"),
        ({"model_type": "qwen3_moe", "layer_types": ["full_attention"] * 24}, "--num-experts"),
        ({"model_type": "gemma3_text", "rope_local_base_freq": 500.0}, "--local-rotary-base 500"),
        ({"model_type": "smollm3"}, "--no-rope-freq 4"),
        ({"model_type": "smollm3", "num_hidden_layers": 5}, "--no-rope-freq [0]*3+[1]*1+[0]*1"),
        ({"model_type": "qwen3_next", "full_attention_interval": 3}, "--linear-attention-freq 3"),
        (
            {"model_type": "nemotron_h", "hybrid_override_pattern": "-M*", "mamba_n_groups": 4},
            "--hybrid-override-pattern=-M* --mamba-num-heads 128 --mamba-num-groups 4",
        ),
        ({"model_type": "deepseek_v3"}, "--moe-layer-freq [0]*3+[1]*58"),
    ],
)
def test_the_fields_of_transformers_4(config, flags):
    assert flags in " ".join(Mapping.of(config).architecture.flags())


def test_longrope_is_refused_by_name():
    with pytest.raises(ValueError, match="rope_type='longrope'"):
        Mapping.of({"model_type": "phi3", "rope_scaling": LONG})


@pytest.mark.parametrize("change", [{"n_shared_experts": 0}, {"first_k_dense_replace": 2}])
def test_deepseek_without_its_shared_experts_or_without_any(change, tmp_path):
    source = save_tiny("deepseek_v3", tmp_path / "source", **change)
    round_trip(source, tmp_path)
    assert_same_bits(tmp_path / "exported", source)
