"""Megatron-Bridge on uneven shards, beside `transformers` and itself on one rank."""

import os
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

from mindspeed_tp import UnsupportedError, sharding
from tests_extend.commons import assert_close
from tests_extend.framework_tests import bridge_jobs, models
from tests_extend.harness.ranks import run_on

pytestmark = pytest.mark.megatron_bridge
IMPORTED_ONCE = ["megatron.bridge.training.finetune", "megatron.bridge.training.gpt_step"]

SPLIT_EXPERTS = {"expert_tensor_parallel_size": 2}
WHOLE_EXPERTS = {"expert_tensor_parallel_size": 1, "expert_model_parallel_size": 2}
MODELS = [("dense", {}), ("moe", SPLIT_EXPERTS), ("moe", WHOLE_EXPERTS)]
IDS = ["dense", "split experts", "whole experts"]


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    @cache
    def train(kind, lora_rank, tp, resume=None, **options):
        output = tmp_path_factory.mktemp("run")
        job = tiny(kind), output, options | {"tp": tp}, lora_rank, resume
        return output, run_on(tp, bridge_jobs.finetune, *job, timeout=400)[-1]

    return train


@pytest.mark.parametrize(
    ("kind", "experts"),
    [*MODELS, ("7 tokens", {}), ("minimax", SPLIT_EXPERTS)],
    ids=[*IDS, "a rank without vocabulary", "a norm over all heads"],
)
def test_an_untrained_export_is_exact(tiny, tmp_path, kind, experts):
    job = tiny(kind), tmp_path, {"tp": 2} | experts
    for logits in run_on(2, bridge_jobs.round_trip, *job, timeout=400):
        assert_close(logits, models.logits_of(tiny(kind)))
    models.assert_same_weights(models.weights_in(tmp_path), models.weights_in(tiny(kind)))


@pytest.mark.parametrize("lora_rank", [None, 3])
@pytest.mark.parametrize(("kind", "experts"), MODELS, ids=IDS)
def test_training_and_export(train, tiny, kind, experts, lora_rank, tp=2):
    _, expected = train(kind, lora_rank, 1)
    output, run = train(kind, lora_rank, tp, **experts)
    models.assert_same_steps(run.steps, expected.steps)
    assert_close(run.logits, expected.logits)
    assert (run.logits - models.logits_of(tiny(kind))).abs().max() > 0.1
    assert_close(models.logits_of(output / "hf"), run.logits)
    if lora_rank:
        assert_close(models.logits_of(tiny(kind), output / "adapter"), run.logits)


def test_the_layout_is_logged_once(tiny, tmp_path):
    models.assert_logs_the_layout(bridge_jobs.round_trip, tiny("dense"), tmp_path, {"tp": 2})


@pytest.mark.parametrize("kind", ["minimax", "minimax, dividing"])
def test_training_a_norm_over_all_heads(train, kind):
    (_, run), (_, expected) = train(kind, None, 2, **SPLIT_EXPERTS), train(kind, None, 1)
    models.assert_same_steps(run.steps, expected.steps)
    assert_close(run.logits, expected.logits)


def adapt_the_output_layer(folder):
    from megatron.bridge.peft.lora import LoRA

    _, chunks = bridge_jobs.load(folder, tp=2)
    (model,) = LoRA(dim=3, alpha=3, target_modules=["output_layer"])(chunks)
    layer, states = model.output_layer, torch.eye(model.config.hidden_size)[:12, None].cuda()
    factors = layer.adapter.linear_in.weight, layer.adapter.linear_out.weight
    factors[1].data.normal_()
    logits, _ = layer(states.chunk(2)[torch.distributed.get_rank()])
    logits.clamp(min=0).sum().backward()
    base, down, up = map(sharding.gather, (layer.to_wrap.weight, *factors))
    expected = F.pad(F.linear(states, base + up @ down), (0, 9), value=-(2.0**30))
    assert_close(logits.exp(), expected.chunk(2, dim=-1)[torch.distributed.get_rank()].exp())


def test_lora_on_an_output_layer_with_no_row(tiny):
    run_on(2, adapt_the_output_layer, tiny("7 tokens, untied"))


def test_more_ranks_than_heads(train, tiny):
    test_training_and_export(train, tiny, "one head", {}, lora_rank=3)


FAMILIES = ["gemma3", "gemma4", "gemma4 moe", "ministral3", "olmoe", "exaone4", "falcon_h1"]
UNEVEN_EXPERTS = {"expert_tensor_parallel_size": 1, "expert_model_parallel_size": 3}


@pytest.mark.parametrize("kind", [*FAMILIES, "minimax 8/2", "qwen3_next", "qwen3.5"])
def test_a_family_with_layers_of_its_own(tiny, tmp_path, kind, experts=()):
    job = tiny(kind), tmp_path, dict(experts, tp=3)
    for logits in run_on(3, bridge_jobs.round_trip, *job, timeout=400):
        assert_close(logits, models.logits_of(tiny(kind)))
    models.assert_same_weights(models.weights_in(tmp_path), models.weights_in(tiny(kind)))


def with_a_picture():
    """A picture of 4 x 6 patches makes 6 tokens."""
    ids = models.tokens(models.VOCABULARY)[:1].repeat(1, 2)[:, :15]
    start, end, picture = (models.VOCABULARY + n for n in range(3))
    ids[0, 2:10] = torch.tensor([start, *[picture] * 6, end])
    pixels = torch.randn(24, 3 * 2 * 16 * 16, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 6]])}


@torch.no_grad()
def logits_with_a_picture(folder):
    _, (model,) = bridge_jobs.load(folder, tp=3)
    inputs = {name: each.cuda() for name, each in with_a_picture().items()}
    return model.eval()(**inputs, runtime_gather_output=True).cpu()


def test_qwen3_vl_with_a_picture(tiny):
    inputs = with_a_picture()
    kinds = (inputs["input_ids"] == models.PICTURE_IDS["image_token_id"]).int()
    expected = models.load(tiny("qwen3 vl"))(**inputs, mm_token_type_ids=kinds).logits
    for logits in run_on(3, logits_with_a_picture, tiny("qwen3 vl")):
        assert_close(logits, expected)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "olmoe", "minimax 8/2", "falcon_h1"])
def test_such_a_family_trains(train, tiny, kind):
    test_training_and_export(train, tiny, kind, {}, None, tp=3)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gemma3", ["linear_qkv", "linear_proj", "linear_fc2"]),
        ("qwen3.5", ["in_proj", "out_proj", "*language_model*linear_qkv"]),
    ],
)
def test_such_a_family_takes_lora(tiny, tmp_path, kind, targets):
    """Gemma 3's adapters come after a norm, so that even one rank's export is another model."""
    one, three = tmp_path / "one", tmp_path / "three"
    expected = with_lora(tiny(kind), one, {"tp": 1}, target_modules=targets)
    run = with_lora(tiny(kind), three, {"tp": 3}, target_modules=targets)
    models.assert_same_steps(run.steps, expected.steps)
    assert_close(run.logits, expected.logits)
    assert_close(models.logits_of(three / "hf"), models.logits_of(one / "hf"))
    assert_close(*(models.logits_of(tiny(kind), each / "adapter") for each in (three, one)))


@pytest.mark.parametrize("lora_rank", [None, 3])
def test_experts_that_do_not_divide(train, tiny, lora_rank):
    test_training_and_export(train, tiny, "moe", UNEVEN_EXPERTS, lora_rank, tp=3)


@pytest.mark.parametrize(("saved_on", "resumed_on"), [(2, 1), (1, 2)])
@pytest.mark.parametrize(("kind", "lora_rank"), [("dense", None), ("dense", 3), ("moe", 3)])
def test_resuming_at_another_size(train, kind, lora_rank, saved_on, resumed_on):
    experts = {2: SPLIT_EXPERTS if kind == "moe" else {}, 1: {}}
    output, expected = train(kind, lora_rank, saved_on, **experts[saved_on])
    _, run = train(kind, lora_rank, resumed_on, output, **experts[resumed_on])
    models.assert_same_steps(run.steps, expected.steps[2:])
    assert_close(run.logits, expected.logits)


def load_and_export(folder):
    os.environ["MBRIDGE_STATE_CACHE_SMALL_TENSORS"] = "0"  # It keeps what is read a second time.
    bridge, chunks = bridge_jobs.load(folder, tp=2)
    export = partial(bridge.export_hf_weights, chunks, show_progress=False)
    models.assert_little_memory(chunks, partial(bridge.load_hf_weights, chunks), export)


def test_memory_in_loading_and_exporting(tiny):
    run_on(2, load_and_export, tiny("deep"))


def adapt(folder, kind):
    from megatron.bridge.peft import canonical_lora, dora, lora

    _, chunks = bridge_jobs.load(folder, tp=2)
    kinds = {"LoRA": lora.LoRA, "DoRA": dora.DoRA, "canonical": canonical_lora.CanonicalLoRA}
    try:
        (adapted,) = kinds[kind](dim=4)(chunks)
    except UnsupportedError as error:
        return str(error)
    return models.has_unaligned_layers([adapted])


@pytest.mark.parametrize("kind", ["DoRA", "canonical"])
def test_other_adapters_are_refused_on_uneven_shards(tiny, kind):
    for message in run_on(2, adapt, tiny("dense"), kind):
        assert "Use LoRA" in message


def adapt_each_expert(folder):
    from megatron.bridge.peft.lora import LoRA

    for options in ({"share_expert_adapters": False}, {"experts_shared_outer_loras": True}):
        _, chunks = bridge_jobs.load(folder, tp=2, **SPLIT_EXPERTS)
        with pytest.raises(UnsupportedError, match=r"GroupedExpert.*Use LoRA"):
            LoRA(dim=4, target_modules=["linear_fc1"], **options)(chunks)


def test_an_adapter_for_each_split_expert_is_refused(tiny):
    run_on(2, adapt_each_expert, tiny("moe"))


def test_stacked_experts_that_do_not_divide(tiny, tmp_path):
    test_a_family_with_layers_of_its_own(tiny, tmp_path, "gemma4 moe", UNEVEN_EXPERTS)


def export_shards(folder):
    bridge, chunks = bridge_jobs.load(folder, tp=3, **UNEVEN_EXPERTS)
    task = next(t for t in bridge.get_conversion_tasks(chunks) if "qkv.weight" in t.param_name)
    names = {"global_param_name": task.global_param_name, "megatron_module": task.megatron_module}
    with pytest.raises(UnsupportedError, match="Send whole weights"):
        task.mapping.local_hf_params(task.param_weight, **names)
    with pytest.raises(UnsupportedError, match="current_pp_stage_only"):
        next(bridge.export_hf_weights(chunks, current_pp_stage_only=True))


def test_shards_are_not_handed_out(tiny):
    run_on(3, export_shards, tiny("moe"))


@pytest.mark.parametrize("kind", ["LoRA", "DoRA"])
def test_a_model_that_divides_keeps_stocks_layers(tiny, kind):
    assert run_on(2, adapt, tiny("dividing"), kind) == [False, False]


@pytest.mark.hub
def test_a_published_model(smollm2, tmp_path):
    for logits in run_on(2, bridge_jobs.round_trip, smollm2, tmp_path, {"tp": 2}, timeout=400):
        assert_close(logits, models.logits_of(smollm2))
    models.assert_same_weights(models.weights_in(tmp_path), models.weights_in(smollm2))


def with_lora(folder, output, options, **of_lora):
    job = partial(bridge_jobs.finetune, **of_lora), folder, output, options, 3
    return run_on(options["tp"], *job, timeout=400)[-1]


def test_lora_on_the_router_and_the_output_layer(tiny, tmp_path):
    targets = {"target_modules": ["router", "output_layer"]}
    expected = with_lora(tiny("moe"), tmp_path / "one", {"tp": 1}, **targets)
    run = with_lora(tiny("moe"), tmp_path / "two", {"tp": 2} | SPLIT_EXPERTS, **targets)
    models.assert_same_steps(run.steps, expected.steps)
    assert_close(*(models.logits_of(tmp_path / each / "hf") for each in ("two", "one")))


@pytest.mark.parametrize("position", ["pre", "post"])
def test_dropout_leaves_the_whole_factors_alike(tiny, tmp_path, position):
    options = {"tp": 2, "sequence_parallel": False}
    run = with_lora(tiny("dense"), tmp_path, options, dropout=0.3, dropout_position=position)
    assert_close(models.logits_of(tiny("dense"), tmp_path / "adapter"), run.logits)
