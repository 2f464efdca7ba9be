"""Tiny random models with a tokenizer. Those that divide by 2 say so in their names."""

from collections import deque
from contextlib import redirect_stdout
from copy import deepcopy
from importlib.util import find_spec
from io import StringIO

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.integrations import hub_kernels

from benchmarks.memory import memory_meter
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp_patches.policy import layout_log
from tests_extend.commons import assert_close
from tests_extend.harness.hf_models import (
    DELTA_NET,
    DELTA_NET_AND_EXPERTS,
    LATENT,
    LLAMA_SIZES,
    MAMBA,
)
from tests_extend.harness.ranks import run_on

vars(hub_kernels)["_kernels_available"] = False  # Nemotron-H would download compiled kernels.

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
VOCABULARY = 256 + len(_SPECIAL)
_DENSE = LLAMA_SIZES | {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "eos_token_id": VOCABULARY - 1,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 23}
_EVEN = {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 52}
# Once mbridge has seen a tied Qwen3, it takes every later one in the process to be tied.
_TIED = _DENSE | {"tie_word_embeddings": True}
_ONE_GROUP = {"num_attention_heads": 4, "num_key_value_heads": 1}
_IN_UNITS = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 64} | _EVEN
_LATENT = LATENT | {"vocab_size": VOCABULARY, "head_dim": LATENT["qk_rope_head_dim"]}
_TWENTY_HEADS = {"num_attention_heads": 20, "num_key_value_heads": 20, "n_routed_experts": 8}
_TWENTY_HEADS |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_MINIMAX = {
    "num_hidden_layers": 1,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 4,
    "intermediate_size": 24,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "bos_token_id": None,
    "scoring_func": "sigmoid",  # ms-swift reads these, which published configs have.
    "use_routing_bias": True,
    "use_qk_norm": True,
}
_NEXT = _EXPERTS | {
    "vocab_size": 264,
    "hidden_size": 48,
    "intermediate_size": 48,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}
# On 3 ranks, neither the heads nor their groups divide.
_EIGHT = {"num_attention_heads": 8, "num_key_value_heads": 2}
_OLMOE = {"num_attention_heads": 4, "num_key_value_heads": 4, "hidden_size": 32}
_OLMOE |= {"num_experts": 4, "num_experts_per_tok": 2}
_ONLY_GLOBAL = {"sliding_window": None, "layer_types": ["full_attention"] * 2}
_GEMMA = _TIED | _EIGHT | {"sliding_window": 5, "hidden_size": 40}
_GEMMA4 = _GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size": 512,  # Megatron-Bridge pads it to a multiple of 128.
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
_GEMMA4_SMALL = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64}
_GEMMA4_SMALL["vocab_size_per_layer_input"] = 512
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_GEMMA4_EXPERTS["moe_intermediate_size"] = 23
_MINISTRAL = _DENSE | _EIGHT | {"model_type": "ministral3", "tie_word_embeddings": True}
_MINISTRAL["rope_parameters"] = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "image_size": 28}
_PIXTRAL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
_FALCON = {
    "mamba_d_ssm": 64,
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 4,
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "key_multiplier": 0.7,
    "lm_head_multiplier": 0.5,
    "mlp_multipliers": [0.9, 1.1],
    "ssm_multipliers": [0.6, 0.8, 1.2, 1.4, 1.6],
}
_HYBRID = _EIGHT | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN3_5 = _DENSE | DELTA_NET | _HYBRID | {"full_attention_interval": 2}
_QWEN3_5["rope_parameters"] = {"rope_theta": 1e4, "partial_rotary_factor": 0.5}
_QWEN3_5["rope_parameters"] |= {"rope_type": "default", "mrope_section": [2, 1, 1]}
#: Megatron-Bridge puts its window on other layers than `transformers`, so this one hides nothing.
_GEMMA_2 = {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0, "sliding_window": 64}
_NEMOTRON = MAMBA | {"vocab_size": VOCABULARY, "hybrid_override_pattern": "ME*E"}
_NEMOTRON |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 23}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 36, "patch_size": 16, "num_position_embeddings": 16}
PICTURE_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
PICTURE_IDS = {
    f"{name}_token_id": VOCABULARY + n
    for n, name in enumerate(("vision_start", "vision_end", "image", "video"))
}
_VL_TEXT = _DENSE | _EIGHT | {"head_dim": 8, "hidden_size": 64}
_VL_TEXT["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [2, 1, 1],
}


def _seeing(text, **vision):
    vision = _QWEN_VISION | {"out_hidden_size": text["hidden_size"]} | vision
    text = text | {"vocab_size": VOCABULARY + len(PICTURE_TOKENS)}
    return {"text_config": text, "vision_config": vision} | PICTURE_IDS


KINDS = {
    "latent": ("deepseek_v3", _DENSE | _LATENT),
    "glm4 lite": ("glm4_moe_lite", _DENSE | _LATENT | _TWENTY_HEADS),
    "dense": ("qwen3", _TIED),
    "qwen2": ("qwen2", _DENSE | {"num_attention_heads": 14, "num_key_value_heads": 2}),
    "reward": ("qwen3", _DENSE | {"num_labels": 1, "pad_token_id": VOCABULARY - 3}),
    "gemma2": ("gemma2", _GEMMA | _GEMMA_2),
    "moe": ("qwen3_moe", _DENSE | _EXPERTS | {"norm_topk_prob": True}),
    "moe for FP8": ("qwen3_moe", _DENSE | _EXPERTS | _IN_UNITS),
    "one head": ("qwen3", _TIED | {"num_attention_heads": 1, "num_key_value_heads": 1}),
    "deep": ("qwen3", _TIED | {"num_hidden_layers": 24}),
    "dividing": ("qwen3", _TIED | _EVEN | {"vocab_size": 512}),
    "dividing teacher": ("qwen3", _TIED | _EVEN | {"vocab_size": 518}),
    "teacher": ("qwen3", _TIED | {"vocab_size": VOCABULARY + 6}),
    # On 2 ranks, the second has no row of this vocabulary.
    "7 tokens": ("qwen3", _TIED | {"vocab_size": 7, "eos_token_id": 6}),
    "7 tokens, untied": ("qwen3", _DENSE | {"vocab_size": 7, "eos_token_id": 6}),
    # verl's kernels take 1024 rows at a time. On 2 ranks, only the first has a second block.
    "2049 tokens": ("qwen3", _TIED | {"vocab_size": 2049, "hidden_size": 128}),
    "minimax": ("minimax_m2", _DENSE | _MINIMAX),
    "minimax, dividing": ("minimax_m2", _DENSE | _MINIMAX | _ONE_GROUP | {"vocab_size": 512}),
    "minimax 8/2": ("minimax_m2", _DENSE | _MINIMAX | _EIGHT | {"rotary_dim": 8, "head_dim": 8}),
    "olmoe": ("olmoe", _DENSE | _OLMOE),
    "exaone4": ("exaone4", _TIED | _EIGHT | _ONLY_GLOBAL),
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 8}),
    "gemma4": ("gemma4_text", _GEMMA4 | _GEMMA4_SMALL),
    "gemma4 moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "ministral3": ("mistral3", {"text_config": _MINISTRAL, "vision_config": _PIXTRAL}),
    "falcon_h1": ("falcon_h1", _DENSE | _EIGHT | _FALCON),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "qwen3_next": ("qwen3_next", _DENSE | DELTA_NET_AND_EXPERTS | _HYBRID),
    "qwen3.5": ("qwen3_5", {"text_config": _QWEN3_5, "vision_config": _QWEN_VISION}),
    "qwen3.5 with pictures": ("qwen3_5", _seeing(_QWEN3_5)),
    "qwen3 vl": ("qwen3_vl", _seeing(_VL_TEXT, depth=2, deepstack_visual_indexes=[0])),
    "qwen2.5 vl": ("qwen2_5_vl", _seeing(_VL_TEXT, patch_size=14, fullatt_block_indexes=[0])),
    "next 16/2, dividing": ("qwen3_next", _DENSE | _NEXT | {"num_attention_heads": 16}),
}


def save_model(kind, folder):
    name, sizes = KINDS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **deepcopy(sizes))
    model = _class_for(config).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    for layer in model.model.layers if name == "gemma4_text" else ():
        layer.self_attn.q_norm.weight.data /= 4  # Its logits have no other scale.
        if not hasattr(layer.self_attn, "k_norm"):  # Megatron-Bridge reads the unused ones too.
            layer.self_attn.k_norm = deepcopy(layer.self_attn.q_norm)
    if name == "qwen3_next":  # ms-swift reads this, which published configs have.
        model.config.full_attention_interval = config.num_hidden_layers
    # The memory meter counts a mapped file whole.
    model.save_pretrained(folder, max_shard_size="40KB" if kind == "deep" else "1GB")
    if name == "nemotron_h":  # This `transformers` does not write the published name of one weight.
        weights = weights_in(folder)
        weights["backbone.embeddings.weight"] = weights.pop("backbone.embedding.weight")
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = _tokenizer()
    if getattr(config, "vision_start_token_id", None) == VOCABULARY and find_spec("torchvision"):
        tokenizer = _with_pictures(name, tokenizer)
    tokenizer.save_pretrained(folder)
    return folder


def _with_pictures(name, tokenizer):
    tokenizer.add_tokens(list(PICTURE_TOKENS), special_tokens=True)
    kind = "Qwen2_5_VL" if name == "qwen2_5_vl" else "Qwen3VL"
    sizes = {"patch_size": 14 if name == "qwen2_5_vl" else 16}
    pictures = transformers.Qwen2VLImageProcessor(**sizes)
    videos = getattr(transformers, kind.replace("_5_", "") + "VideoProcessor")(**sizes)
    return getattr(transformers, f"{kind}Processor")(pictures, tokenizer, videos)


def _class_for(config):
    if config.num_labels == 1:
        return transformers.AutoModelForSequenceClassification
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(_SPECIAL)
    names = {"pad_token": _SPECIAL[0], "eos_token": _SPECIAL[-1]}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, chat_template=_CHAT, **names
    )


def tokens(vocabulary):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(min(vocabulary, VOCABULARY), (2, 13), generator=generator)


def load(folder, adapter=None):
    model = _class_for(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    )
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


@torch.no_grad()
def logits_of(folder, adapter=None):
    model = load(folder, adapter)
    return model(tokens(model.config.get_text_config().vocab_size), use_cache=False).logits


@torch.no_grad()
def megatron_logits(model, length=13):
    """On a rank. None for a stage of a pipeline."""
    model = getattr(model, "language_model", model)
    if not (model.pre_process and model.post_process):
        return None
    ids = tokens(model.vocab_size)[:, :length].cuda()
    positions = torch.arange(ids.size(1)).expand_as(ids).cuda()
    return model.eval()(ids, positions, None, runtime_gather_output=True).cpu()


def weights_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_steps(ours, theirs):
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=0)


def assert_same_weights(ours, theirs, tolerance=0.0):
    assert ours and ours.keys() == theirs.keys()
    for name in ours:
        assert_close(ours[name], theirs[name], tolerance, name)


def copies_held(chunks, action):
    """The peak of memory beyond the deep model, in copies of its largest tensor, the embedding."""
    with memory_meter() as meter:
        for parameter in chunks[0].parameters():
            parameter.detach()  # The meter now counts it, also without a view of it.
        before = meter.current
        meter.reset_peak()
        action()
        return (meter.peak - before) / (VOCABULARY * _DENSE["hidden_size"] * 4)


def assert_little_memory(chunks, load, export):
    """The whole model is over 30 such copies."""
    held = copies_held(chunks, load), copies_held(chunks, lambda: deque(export(), maxlen=0))
    assert 0 < min(held) <= max(held) <= 6, held


def assert_logs_the_layout(job, *arguments):
    """Runs `job` on two ranks, with the model "dense"."""
    first, second = run_on(2, _layouts_logged_by, job, arguments, timeout=400)
    assert len(first) == 1 and "heads (5, 4), K/V (1, 2), FFN (27, 26)" in first[0]
    assert not second


def _layouts_logged_by(job, arguments):
    layout_log.print_once.cache_clear()  # These ranks have run other jobs.
    with redirect_stdout(StringIO()) as output:
        job(*arguments)
    return [line for line in output.getvalue().splitlines() if "by TP rank" in line]


def has_unaligned_layers(chunks):
    return any(isinstance(layer, ShardedLayer) for chunk in chunks for layer in chunk.modules())
