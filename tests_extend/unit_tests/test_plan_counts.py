"""`plan` beside the models that `transformers` builds from the same config: right, or refused."""

import copy
import json

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mindspeed_tp.cli import main

pytestmark = pytest.mark.long

COUNTED = """
    apertus arcee bert biogpt bitnet bloom camembert codegen cohere cohere2 cohere_compass_text
    cwm data2vec-text diffllama emu3 ernie ernie4_5 exaone exaone4 falcon gemma gemma2 gemma3_text
    glm glm4 gpt-sw3 gpt2 gpt_bigcode gpt_neox gptj granite granite_swa helium hunyuan_v1_dense
    hyperclovax internlm3 iquestcoder jais2 llama megatron-bert ministral ministral3 mistral
    mllama modernbert-decoder mpt nanochat nemotron olmo olmo2 olmo3 opt persimmon phi phi3 qwen2
    qwen3 roberta roberta-prelayernorm seed_oss smollm3 stablelm starcoder2 vaultgemma xlm-roberta
    xlm-roberta-xl
    apertus1p5_text bert-generation ctrl gpt_neo gpt_neox_japanese lfm2 roformer xglm
"""
WITH_EXPERTS = "deepseek_v2 deepseek_v3 glm4_moe gpt_oss mixtral olmoe qwen2_moe qwen3_moe"
WITHOUT_KV_CACHE = "openai-gpt"
HYBRIDS = "nemotron_h qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next"
COUNTED_TYPES = f"{COUNTED} {WITH_EXPERTS} {HYBRIDS} {WITHOUT_KV_CACHE}".split()
OTHER_TYPES = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in COUNTED_TYPES]

# The default configs of these leave something open that their models need.
COMPLETIONS = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h": {"time_step_limit": [0.0, float("inf")]},
}
# Under every name that a family may have for them. No part is under 2% of such a model.
SMALL_SIZES = {
    "hidden_size n_embd d_model word_embed_proj_dim embedding_size": 192,
    "num_hidden_layers n_layer n_layers": 2,
    "num_attention_heads n_head n_heads": 6,
    "num_key_value_heads num_kv_heads": 2,
    "head_dim": 32,
    "intermediate_size n_inner ffn_dim ffn_hidden_size": 328,
    "max_position_embeddings n_positions": 300,
    "vocab_size": 1000,
    "rotary_dim qk_rope_head_dim": 16,
    "moe_intermediate_size shared_expert_intermediate_size": 120,
    "num_experts num_local_experts n_routed_experts": 8,
    "q_lora_rank kv_lora_rank qk_nope_head_dim v_head_dim": 48,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 2,
}
PER_LAYER_LISTS = ("layer_types", "no_rope_layers", "layer_rope_theta", "cross_attention_layers")
# Some families obey these without saving them, and others ignore them.
STRAY_KEYS = {"head_dim": 64, "num_key_value_heads": 1, "intermediate_size": 64}


@pytest.fixture
def planned(tmp_path, capsys):
    def plan(config, *flags):
        """The report, or the message of a refusal."""
        (tmp_path / "config.json").write_text(json.dumps(config))
        code = main(["plan", str(tmp_path), "--tp=1", "--json", *flags])
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out)

    return plan


def default_config(model_type):
    saved = json.loads(CONFIG_MAPPING[model_type]().to_json_string())
    return saved | COMPLETIONS.get(model_type, {})


def language_part(config):
    return config.get("text_config", config)


def small_config(model_type):
    config = default_config(model_type)
    part = language_part(config)
    for keys, size in SMALL_SIZES.items():
        part.update({key: size for key in keys.split() if key in part})
    part.update({key: 0 for key in part if key.endswith("_token_id")})
    for key in PER_LAYER_LISTS:
        part.pop(key, None)
    return config


def build(config, device="meta", **options):
    loaded = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    with torch.device(device):
        return AutoModelForCausalLM.from_config(loaded, **options)


def true_count(config):
    return sum(parameter.numel() for parameter in build(config).parameters())


def counts_of(report):
    return report["model"]["parameters"], report["plans"][0]["ranks"][0]["parameters"]


@pytest.mark.parametrize("model_type", COUNTED_TYPES)
def test_default_config_is_counted(planned, model_type):
    config = default_config(model_type)
    report = planned(config)
    assert counts_of(report) == pytest.approx([true_count(config)] * 2, rel=0.02)
    assert not any("does not know" in line for line in report["assumed"])


@pytest.mark.parametrize("model_type", OTHER_TYPES)
def test_every_other_family_is_refused_by_its_type(planned, model_type):
    """Even without its telling keys, which `transformers` would fill in."""
    message = planned({"model_type": model_type})
    assert f"(model_type {model_type})" in message
    assert "which plan cannot count" in message or "transformers rejects" in message


@pytest.mark.parametrize("model_type", COUNTED.split())
def test_sizes_are_those_of_the_running_model(planned, model_type):
    config = small_config(model_type)
    if "is_decoder" in config:  # BERT keeps no K/V otherwise.
        config["is_decoder"] = True
    sizes = planned(config)["model"]
    model = build(config, "cpu", attn_implementation="eager").eval()
    with torch.no_grad():
        output = model(torch.ones(1, 5, dtype=torch.long), use_cache=True, output_attentions=True)
    cache = getattr(output.past_key_values, "self_attention_cache", output.past_key_values)
    _, groups, _, head_size = cache.layers[0].keys.shape
    assert (sizes["groups"], sizes["head_size"]) == (groups, head_size)
    assert [weights.shape[1] for weights in output.attentions] == [sizes["heads"]] * sizes["layers"]
    assert sizes["vocabulary"] == output.logits.shape[-1]

    mlp_shapes = [{sizes["hidden"], sizes["ffn"]}, {sizes["hidden"], 2 * sizes["ffn"]}]
    in_mlps = sum(each.numel() for each in model.parameters() if set(each.shape) in mlp_shapes)
    matrices = 3 if sizes["gated"] else 2
    assert in_mlps == sizes["layers"] * matrices * sizes["hidden"] * sizes["ffn"]


def changed(config, key, value):
    """A copy. `...` removes the key."""
    config = copy.deepcopy(config)
    language_part(config)[key] = value
    if value is ...:
        del language_part(config)[key]
    return config


def other_value(value):
    if isinstance(value, bool):
        return not value
    return 3 * (value or 32) if isinstance(value, int | None) else value


def count_if_valid(config):
    try:
        return true_count(config)
    except Exception:  # It rejects a config with errors of many kinds.
        return None


@pytest.mark.parametrize("model_type", COUNTED_TYPES)
def test_each_key_changed_null_or_left_out(planned, model_type):
    config = small_config(model_type)
    others = {key: other_value(value) for key, value in language_part(config).items()}
    unchanged, compared = true_count(config), 0
    for key, other in (others | STRAY_KEYS).items():
        if other == language_part(config).get(key) or key.endswith("_token_id"):
            continue
        counts = {other: count_if_valid(changed(config, key, other))}
        if counts[other] != unchanged:
            counts |= {gap: count_if_valid(changed(config, key, gap)) for gap in (None, ...)}
        elif key not in STRAY_KEYS:
            continue
        for value, count in counts.items():
            report = planned(changed(config, key, value))
            if isinstance(report, str):
                rejected = count is None and "transformers rejects" in report
                reasons = key, "KV groups", "equal groups", "head_dim"
                assert rejected or any(each in report for each in reasons), report
            elif count:
                assert counts_of(report) == pytest.approx([count] * 2, rel=0.02), (key, value)
                compared += 1
    assert compared >= 5


@pytest.mark.parametrize("model_type", COUNTED_TYPES)
def test_optional_keys_get_the_familys_defaults(planned, model_type):
    """With 160 heads, which every family's default number of KV groups divides."""
    config = small_config(model_type)
    part = language_part(config)
    for keys, size in zip(SMALL_SIZES, (160 * 128, 1, 160), strict=False):
        part.update({key: size for key in keys.split() if key in part})
    for key in {"num_key_value_heads", "head_dim", "tie_word_embeddings"} & set(part):
        if key not in COMPLETIONS.get(model_type, {}):
            del part[key]
    matrices = [each for each in build(config).parameters() if each.ndim > 1]
    exact = sum(each.numel() for each in matrices)
    assert planned(config)["model"]["parameters"] == pytest.approx(exact, rel=1e-3)


def test_falcons_new_architecture_has_kv_groups(planned):
    config = small_config("falcon") | {"new_decoder_architecture": True, "num_kv_heads": 3}
    report = planned(config)
    assert report["model"]["groups"] == 3
    assert report["model"]["parameters"] == pytest.approx(true_count(config), rel=0.02)


def test_text_only_counts_the_language_model(planned):
    config = default_config("gemma3")
    assert "--text-only" in planned(config)
    report = planned(config, "--text-only")
    count = true_count(config["text_config"])
    assert report["model"]["parameters"] == pytest.approx(count, rel=0.02)
    assert report["assumed"] == ["Only the language model is planned, without vision_config."]


def published_gemma3(**sizes):
    """As Google saves it, without the sizes that equal the defaults."""
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    vision |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14}
    return {
        "model_type": "gemma3",
        "text_config": {"model_type": "gemma3_text"} | sizes,
        "vision_config": vision | {"vision_use_head": False},
    }


def test_gemma3_4b_needs_text_only(planned):
    config = published_gemma3(hidden_size=2560, intermediate_size=10240, num_hidden_layers=34)
    assert "--text-only" in planned(config)
    counts = counts_of(planned(config, "--text-only"))
    assert counts == pytest.approx([true_count(config["text_config"])] * 2, rel=1e-3)


def test_gemma3_27b_is_within_2_percent_without_its_tower(planned):
    config = published_gemma3(hidden_size=5376, intermediate_size=21504, num_hidden_layers=62)
    config["text_config"] |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
    report = planned(config)
    assert counts_of(report) == pytest.approx([true_count(config)] * 2, rel=0.02)
    assert "without vision_config" in report["assumed"][0]


def test_a_vocabulary_that_only_the_outer_config_gives(planned):
    text = small_config("llama")
    report = planned(
        {"model_type": "llava", "vocab_size": text.pop("vocab_size"), "text_config": text}
    )
    assert report["model"] == planned(small_config("llama"))["model"]
    assert "vocab_size" in report["assumed"][0]


def test_granite_without_experts_and_mamba_layers(planned):
    config = small_config("llama") | {"model_type": "granitemoehybrid", "mamba_n_heads": 4}
    config |= {"num_local_experts": 0, "layer_types": ["attention"] * 2}
    config |= {"shared_intermediate_size": 512}
    assert counts_of(planned(config)) == pytest.approx([true_count(config)] * 2, rel=0.02)
    assert "recurrent layers" in planned(config | {"layer_types": ["attention", "mamba"]})
    assert "experts" in planned(config | {"num_local_experts": 4})


def test_granite_as_transformers_saves_it(planned):
    """Its file spells an infinite float as an object."""
    config = small_config("granitemoehybrid") | {"mamba_n_heads": 4, "mamba_d_head": "auto"}
    config |= {"num_local_experts": 0, "layer_types": ["attention"] * 2}
    assert planned(config)["model"]["ffn"] == config["shared_intermediate_size"]


def test_norms_with_a_row_for_each_head_are_not_matrices(planned):
    config = small_config("cohere")
    assert planned(config | {"use_qk_norm": True}) == planned(config)
