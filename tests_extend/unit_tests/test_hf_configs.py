"""A config.json means to `import-hf` what it means to transformers, or is refused by name."""

import copy
import json
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from mindspeed_tp.checkpoint import import_hf
from mindspeed_tp.cli.plan.hf_config import from_config
from mindspeed_tp.hf import size_keys
from mindspeed_tp.hf.families import FAMILIES
from mindspeed_tp.hf.mapping import Mapping
from mindspeed_tp.hf.naming import Naming
from tests_extend.harness.hf_models import MODELS, edit, logits_of, save_tiny

IGNORED_BY_ALL = {
    "tokenizer_class": "LlamaTokenizer",
    "_attn_implementation": "eager",
    "quantization_config": None,
    "is_causal": True,
    "logit_scale": 2,
    "rope_interleaved": True,
    "hidden_activation": "relu",
    # transformers 4 wrote these, and more like them, with use_diff=False.
    "pruned_heads": {},
    "is_decoder": False,
    "torchscript": False,
    "num_beams": 1,
    "tie_encoder_decoder": False,
}
IGNORED = {
    "llama": {"partial_rotary_factor": 0.5, "n_layer": 10**9, "hidden_dropout": 0.5},
    "qwen2": {"attention_bias": False, "mlp_bias": True, "sliding_window": 3, "use_mrope": True},
    "mistral": {"attention_bias": True, "rope_parameters": {"rope_theta": 1e4, "factor": 3.0}},
    "qwen3": {"seq_length": 77},
    "gpt2": {"head_dim": 3, "num_key_value_heads": 1, "rope_theta": 5, "attention_dropout": 0.5},
    "bloom": {"n_inner": 5, "offset_alibi": 100, "max_position_embeddings": 9},
}


def config_of(name):
    kind, options = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(options))
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("name", MODELS)
def test_what_transformers_ignores_changes_nothing(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    logits, flags = logits_of(source), import_hf(source, tmp_path / "plain")
    config = transformers.AutoConfig.from_pretrained(source)
    config.to_json_file(source / "config.json", use_diff=False)
    ignored = IGNORED_BY_ALL | IGNORED.get(name, {})
    if name in ("gemma2", "gemma3"):
        ignored["hidden_act"] = ignored.pop("hidden_activation")
    edit(source / "config.json", **ignored)
    assert torch.equal(logits_of(source), logits)
    assert import_hf(source, tmp_path / "edited") == flags


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", {"is_causal": False}),
        ("gemma", {"use_bidirectional_attention": True}),
        ("bloom", {"pretraining_tp": 7, "slow_but_exact": True}),
    ],
)
def test_what_changes_transformers_logits_is_refused(name, change, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    logits = logits_of(source)
    edit(source / "config.json", **change)
    assert not torch.allclose(logits_of(source), logits, atol=1e-3)
    with pytest.raises(ValueError, match=f"{next(iter(change))}="):
        import_hf(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"sliding_window": 3}, "sliding_window=3"),  # Its cache would keep 3 tokens.
        ("llama", {"is_causal": None}, "is_causal=None"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("llama", {"rope_parameters": None, "rope_theta": None}, "rope_theta"),
        ("llama", {"attention_dropout": None}, "attention_dropout in config.json is null"),
        ("qwen2", {"vocab_size": "101"}, "transformers rejects .*vocab_size.* expected int"),
        ("qwen2", {"head_dim": None}, "head_dim in config.json is null"),
        ("qwen2", {"num_key_value_heads": 2}, "a divisor of its 9 heads"),
        ("qwen2", {"num_attention_heads": 10**6}, "1,000,000, above .* limit of 1,024"),
        ("qwen2", {"num_hidden_layers": 10**7, "layer_types": None}, "limit of 10,000"),
        ("gpt2", {"num_hidden_layers": 10**7}, "limit of 10,000"),
        ("bloom", {"n_head": 10**6}, "limit of 1,024"),
        ("qwen2", {"hidden_size": 2**32, "vocab_size": 2**32}, "the size of embedding"),
        ("mixtral", {"num_local_experts": 10**6}, "experts in all layers .* limit of 500,000"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok=1"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ("deepseek_v3", {"num_experts_per_tok": 6}, "topk_group=2"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave=False"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek_v3", {"auto_map": {"AutoModelForCausalLM": "theirs.Model"}}, "auto_map"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "6 value heads .* do not form 4 equal groups"),
        ("qwen3.5", {"attention_bias": True}, "attention_bias=True"),
        ("nemotron_h", {"conv_kernel": 3}, "conv_kernel=3"),
        ("nemotron_h", {"time_step_limit": [0.1, 1.0]}, "time_step_limit="),
        ("nemotron_h", {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon=1e-06"),
        ("gpt_oss", {"swiglu_alpha": 1.5}, "swiglu_alpha=1.5"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "quantised: .* for mxfp4"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}}, "factor .* is 2.5"),
    ],
)
def test_refusals_name_their_cause(name, change, message):
    with pytest.raises(ValueError, match=message):
        Mapping.of(config_of(name) | change)


@pytest.mark.parametrize("field", ["head_dim", "num_key_value_heads", "rope_parameters"])
def test_a_null_that_transformers_fills_in(field):
    config = config_of("llama") | {field: None}
    filled = transformers.AutoConfig.for_model(**config).to_dict()
    assert filled[field] is not None
    assert Mapping.of(config) == Mapping.of(filled)


def with_each_field_as(value, config):
    for field, old in config.items():
        yield config | {field: value}
        if isinstance(old, dict):
            yield from (config | {field: each} for each in with_each_field_as(value, old))


@pytest.mark.parametrize(
    "name",
    ["llama 3.2", "mistral", "qwen2", "glm", "gpt2", "bloom", "deepseek_v3", "gemma3", "gpt_oss"],
)
def test_any_value_in_any_field_gives_sound_flags_or_a_message(name):
    flags = set()
    for value in (None, "7", [[7]], {"a": 7}, True, 0, -7, float("nan"), 10**400):
        for config in with_each_field_as(value, config_of(name)):
            try:
                flags.update(Mapping.of(config).architecture.flags())
            except ValueError as error:
                assert "config.json" in str(error) or "architecture" in str(error)
    assert "--num-layers" in flags
    assert flags.isdisjoint(["None", "[[7]]", "{'a': 7}", "True", "-7", "nan", str(10**400)])


def test_a_config_with_a_bom_gives_a_folder_that_transformers_reads(tmp_path):
    source = save_tiny("qwen2", tmp_path / "source")
    flags, text = import_hf(source, tmp_path / "plain"), (source / "config.json").read_text()
    (source / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert import_hf(source, tmp_path / "out") == flags
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out/huggingface").hidden_size == 36


@pytest.mark.parametrize(("written", "limit"), [(4096, 4096), (None, 2048), ("long", 2048)])
def test_bloom_may_train_at_the_length_that_its_config_notes(written, limit):
    config = config_of("bloom") | {"seq_length": written}
    assert Mapping.of(config).architecture["max_sequence_length"] == limit


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_default_config_has_the_tensors_of_transformers_and_the_sizes_of_plan(
    model_type, tmp_path
):
    config = transformers.AutoConfig.for_model(model_type)
    config.save_pretrained(tmp_path)
    mapping = Mapping.of(json.loads((tmp_path / "config.json").read_text()))
    assert replace(from_config(str(tmp_path), False), assumed=()) == mapping.architecture.sizes
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    expected = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del expected["lm_head.weight"]
    entries = mapping.entries(Naming(fused_experts=True, other_base=model_type == "nemotron_h"))
    assert {name: shape for e in entries for name, shape in e.hf_shapes().items()} == expected


@pytest.mark.parametrize("model_type", FAMILIES)
def test_plan_reads_a_saved_config_without_transformers(model_type, tmp_path, monkeypatch):
    """Also without the keys that published configs leave out."""
    saved = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    config = {key: saved[key] for key in saved.keys() - set(size_keys.KEYS[model_type].optional)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = Mapping.of(config).architecture.sizes
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert replace(from_config(str(tmp_path), False), assumed=()) == expected
