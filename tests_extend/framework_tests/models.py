"""Tiny random models with a tokenizer. Those that divide by 2 say so in their names."""

from collections import deque
from contextlib import redirect_stdout
from io import StringIO

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.memory import memory_meter
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp_patches.policy import layout_log
from tests_extend.commons import assert_close
from tests_extend.harness.hf_models import LATENT, LLAMA_SIZES
from tests_extend.harness.ranks import run_on

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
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
_MINIMAX = {
    "num_hidden_layers": 1,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 4,
    "intermediate_size": 24,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "bos_token_id": None,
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
KINDS = {
    "latent": ("deepseek_v3", _DENSE | _LATENT),
    "dense": ("qwen3", _TIED),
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
    "next 6/2": ("qwen3_next", _DENSE | _NEXT | {"num_attention_heads": 6}),
    "next 16/2, dividing": ("qwen3_next", _DENSE | _NEXT | {"num_attention_heads": 16}),
}


def save_model(kind, folder):
    name, sizes = KINDS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    if name == "qwen3_next":  # ms-swift reads this, which published configs have.
        model.config.full_attention_interval = 1
    # The memory meter counts a mapped file whole.
    model.save_pretrained(folder, max_shard_size="40KB" if kind == "deep" else "1GB")
    _tokenizer().save_pretrained(folder)
    return folder


def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(_SPECIAL)
    names = {"pad_token": _SPECIAL[0], "eos_token": _SPECIAL[-1]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **names)


def tokens(vocabulary):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(min(vocabulary, VOCABULARY), (2, 13), generator=generator)


def load(folder, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


@torch.no_grad()
def logits_of(folder, adapter=None):
    model = load(folder, adapter)
    return model(tokens(model.config.vocab_size), use_cache=False).logits


@torch.no_grad()
def megatron_logits(model, length=13):
    """On a rank. None for a stage of a pipeline."""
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
