"""Hugging Face models on uneven shards, against transformers itself."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.checkpoint import building, export_hf, gpt_from_hf, import_hf, load_hf, save_hf
from mindspeed_tp.extras import Extras
from mindspeed_tp.hf import hf_files
from mindspeed_tp.hf.model import Source
from mindspeed_tp.layout.queries import Document
from mindspeed_tp.ops.attention import alibi
from mindspeed_tp_patches.installation import stock_megatron
from mindspeed_tp_patches.policy.job import job
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.hf_models import (
    WITH_ATTENTION_ONLY,
    WITH_EXPERTS,
    assert_same_bits,
    load,
    logits_of,
    save_tiny,
    tensors_in,
    tokens,
)
from tests_extend.harness.ranks import run_on


def sharded_model(source, checkpoint=None, pp=1, ep=1, **options):
    # Megatron cannot split gpt-oss's experts.
    whole_experts = ep > 1 or "gpt_oss" in (source / "config.json").read_text()
    groups = {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": 1}
    use_parallel(dist.get_world_size() // pp, pp, **groups if whole_experts else {})
    model = gpt_from_hf(source, sequence_parallel=dist.get_world_size() > pp, **options).eval()
    if checkpoint:
        for tensor in filter(torch.is_tensor, model.state_dict().values()):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        state = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(checkpoint))
        model.load_state_dict(state["model"])
    return model


def logits(source, checkpoint=None, ids=None, ep=1):
    ids = (tokens() if ids is None else ids).cuda()
    positions = torch.arange(ids.size(1)).expand_as(ids).cuda()
    with torch.no_grad():
        result = sharded_model(source, checkpoint, ep=ep)(
            ids, positions, None, runtime_gather_output=True
        )
    return result.cpu()


def save_three_ways(source, folder, pp=1, ep=1, **options):
    model = sharded_model(source, pp=pp, ep=ep, **options)
    save_hf(model, folder / "one file", like=source)
    save_hf(model, folder / "capped", like=source, max_shard_size="20KB")
    (folder / "shards").mkdir(exist_ok=True)
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    dist_checkpointing.save(model.sharded_state_dict(metadata=metadata), str(folder / "shards"))


@pytest.mark.parametrize("name", WITH_ATTENTION_ONLY)
def test_family_saves_and_loads_at_any_size(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    expected = logits_of(source)
    run_on(2, save_three_ways, source, tmp_path)
    import_hf(source, tmp_path / "imported")
    export_hf(tmp_path / "imported", tmp_path / "round trip")
    export_hf(tmp_path / "shards", tmp_path / "exported", like=source)

    for folder in ("one file", "capped", "round trip", "exported"):
        assert_same_bits(tmp_path / folder, source)
    assert len(list((tmp_path / "capped").glob("*.safetensors"))) > 2
    assert_close(logits_of(tmp_path / "capped"), expected, 1e-6)
    forms = [(tmp_path / "one file",), (tmp_path / "capped",)]
    forms += [(source, tmp_path / "shards"), (source, tmp_path / "imported/release")]
    for ranks in (2, 3):
        for form in forms:
            assert_close(run_on(ranks, logits, *form)[0], expected)


@pytest.mark.parity
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_uneven_expert_parallelism_from_the_fused_form(name, tmp_path):
    source = save_tiny(name, tmp_path / "source", fused=True)
    assert any(name.endswith("experts.down_proj") for name in tensors_in(source))
    import_hf(source, tmp_path / "imported")
    export_hf(tmp_path / "imported", tmp_path / "round trip", max_shard_size="20KB")
    assert_same_bits(tmp_path / "round trip", source)
    ours, *_ = run_on(3, logits, source, tmp_path / "imported/release", None, 3)
    assert_close(ours, logits_of(source))

    run_on(3, save_three_ways, tmp_path / "round trip", tmp_path, 1, 3)
    export_hf(tmp_path / "shards", tmp_path / "exported", like=tmp_path / "imported/huggingface")
    assert_same_bits(tmp_path / "exported", source)
    assert_close(logits_of(tmp_path / "capped"), logits_of(source), 1e-6)


def logits_under_tes_spec(source, checkpoint, stock):
    use_parallel(expert_tensor_parallel_size=1)
    spec = partial(get_gpt_decoder_block_spec, use_transformer_engine=True)
    with stock_megatron() if stock else nullcontext(), patch.object(building, "_spec", spec):
        architecture = Source(source).mapping.architecture
        options = {"moe_grouped_gemm": True, "transformer_impl": "transformer_engine"}
        model = building.build_gpt(architecture, options).eval()
        state = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(checkpoint))
        model.load_state_dict(state["model"])
        with torch.no_grad():
            return model(tokens().cuda(), None, None, runtime_gather_output=True).cpu()


@pytest.mark.te
@pytest.mark.parity
@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3", "moonlight", "gpt_oss", "gemma2"])
def test_an_import_loads_under_tes_spec(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    import_hf(source, tmp_path / "imported")
    ours, _ = run_on(2, logits_under_tes_spec, source, tmp_path / "imported/release", False)
    assert_close(ours, logits_of(source))


@pytest.mark.te
@pytest.mark.skipif(not has_te(), reason="needs Transformer Engine")
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen2_moe", "deepseek_v3"])
def test_stock_megatron_reads_an_import(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    import_hf(source, tmp_path / "imported")
    (stocks,) = run_on(1, logits_under_tes_spec, source, tmp_path / "imported/release", True)
    assert_close(stocks, logits_of(source))


def test_a_pipeline_of_layers_of_two_kinds(tmp_path):
    source = save_tiny("deepseek_v3", tmp_path / "source")
    run_on(4, save_three_ways, source, tmp_path, 2, 2)
    export_hf(tmp_path / "shards", tmp_path / "exported", like=source)
    for folder in ("one file", "exported"):
        assert_same_bits(tmp_path / folder, source)


def logits_beside_a_job(source):
    use_parallel(expert_tensor_parallel_size=1)
    with patch.multiple(job, interpolation_factor=8, extras=Extras(scale_embedding=True)):
        model = gpt_from_hf(source, bias_activation_fusion=True).eval()
    with torch.no_grad():
        return model(tokens().cuda(), None, None, runtime_gather_output=True).cpu()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", {"first_k_dense_replace": 2}),
        ("glm4_moe", {"n_shared_experts": 0}),
    ],
)
def test_neither_a_jobs_flags_nor_a_fusion_change_the_model(name, change, tmp_path):
    source = save_tiny(name, tmp_path, **change)
    assert_close(run_on(1, logits_beside_a_job, source)[0], logits_of(source))


def logits_with_a_replaced_config(source):
    use_parallel(expert_tensor_parallel_size=1)
    first = gpt_from_hf(source)
    names = """vocab_size max_sequence_length position_embedding_type rotary_base rotary_percent
        share_embeddings_and_output_weights"""
    arguments = {name: getattr(first, name) for name in names.split()}
    with patch.multiple(job, interpolation_factor=8, extras=Extras(scale_embedding=True)):
        model = GPTModel(replace(first.config), first.transformer_layer_spec, **arguments).cuda()
    load_hf(model, source)
    with torch.no_grad():
        return model.eval()(tokens().cuda(), None, None, runtime_gather_output=True).cpu()


@pytest.mark.parametrize("name", ["qwen2.5 with yarn", "glm4", "gpt_oss", "deepseek_v3", "qwen2"])
def test_a_replaced_config_gives_the_same_model(name, tmp_path):
    source = save_tiny(name, tmp_path)
    assert_close(run_on(1, logits_with_a_replaced_config, source)[0], logits_of(source))


def logits_at_own_positions(source):
    tp = use_parallel(dist.get_world_size() // 2, context_parallel_size=2).size()
    rank, chunks = parallel_state.get_context_parallel_rank(), torch.arange(20).chunk(4)
    positions = torch.cat([chunks[rank], chunks[-1 - rank]])
    ids, model = tokens()[:, positions].cuda(), gpt_from_hf(source, sequence_parallel=tp > 1).eval()
    with torch.no_grad():
        found = model(ids, positions.expand_as(ids).cuda(), None, runtime_gather_output=True)
    return positions, found.cpu()


@pytest.mark.parametrize(
    ("name", "tp"),
    [("gpt2", 1), ("llama that divides", 2), ("bloom", 2), ("gemma3", 1), ("deepseek_v3", 2)],
)
def test_groups_with_context_parallelism(name, tp, tmp_path):
    source = save_tiny(name, tmp_path)
    expected = logits_of(source)
    for positions, found in run_on(2 * tp, logits_at_own_positions, source):
        assert_close(found, expected[:, positions])


def ask_for_other_groups(source):
    use_parallel(2)
    with pytest.raises(ValueError, match=r"context_parallel_size is 2, but .* groups have 1"):
        gpt_from_hf(source, context_parallel_size=2)


def test_a_size_that_the_groups_do_not_have(tmp_path):
    run_on(2, ask_for_other_groups, save_tiny("gpt2", tmp_path))


def logits_of_an_interleaved_pipeline(source):
    use_parallel(2, 2, virtual_pipeline_model_parallel_size=2)
    chunks, found = [chunk.eval() for chunk in gpt_from_hf(source)], []

    def forward_step(_, chunk):
        output = chunk(tokens().cuda(), None, None, runtime_gather_output=True)
        if chunk.post_process:
            found.append(output.cpu())
        return output, lambda output: (output.sum(), {})

    sizes = {"num_microbatches": 2, "micro_batch_size": 2, "seq_length": tokens().size(1)}
    with torch.no_grad():
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[None, None],
            model=chunks,
            forward_only=True,
            **sizes,
        )
    return found


@pytest.mark.parametrize("name", ["qwen2", "deepseek_v3"])
def test_groups_of_an_interleaved_pipeline(name, tmp_path):
    source = save_tiny(name, tmp_path, num_hidden_layers=4)
    assert_close(run_on(4, logits_of_an_interleaved_pipeline, source)[-1][0], logits_of(source))


def split_biased_experts(source):
    use_parallel()
    with pytest.raises(ValueError, match="expert_tensor_parallel_size=1"):
        gpt_from_hf(source)


def test_experts_with_biases_are_not_split(tmp_path):
    run_on(2, split_biased_experts, save_tiny("gpt_oss", tmp_path))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("qwen2", {"num_attention_heads": 2, "num_key_value_heads": 1}), ("bloom", {"n_head": 2})],
)
def test_more_ranks_than_heads(name, sizes, tmp_path):
    source = save_tiny(name, tmp_path / "source", hidden_size=32, **sizes)
    assert_close(run_on(3, logits, source)[0], logits_of(source))
    run_on(3, save_three_ways, source, tmp_path)
    export_hf(tmp_path / "shards", tmp_path / "exported", like=source)
    for folder in ("one file", "capped", "exported"):
        assert_same_bits(tmp_path / folder, source)


def test_saving_from_a_pipeline_in_files_of_five_megabytes(tmp_path):
    source = save_tiny("gpt2", tmp_path / "source", vocab_size=65535, n_embd=15, n_inner=20001)
    run_on(4, save_capped, source, tmp_path / "out")
    assert_same_bits(tmp_path / "out", source)
    assert len(tensors_in(tmp_path / "out")["transformer.wte.weight"]) == 65535
    sizes = [file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 1
    assert max(sizes) < 5e6 + 1e4  # the header


def save_capped(source, out):
    model = sharded_model(source, pp=2)
    save_hf(model, out, like=source, max_shard_size="5MB")
    with pytest.raises((FileExistsError, RuntimeError), match="exists"):  # on every rank
        save_hf(model, out, like=source)


def save_like_another(source, other):
    with pytest.raises((ValueError, RuntimeError), match=r"rotary-base \(10000.*, not 500"):
        save_hf(sharded_model(source), source.parent / "out", like=other)


def test_saving_under_a_config_that_computes_another_model(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    other = save_tiny("qwen2", tmp_path / "other", rope_parameters=rope)
    run_on(2, save_like_another, save_tiny("qwen2", tmp_path / "source"), other)


def test_saving_deletes_nothing_that_like_links_to(tmp_path):
    source, view = save_tiny("qwen2", tmp_path / "source"), tmp_path / "view"
    view.mkdir()
    (view / "config.json").symlink_to(source / "config.json")
    run_on(2, save_over_the_source, source, view)


def save_over_the_source(source, view):
    with pytest.raises((ValueError, RuntimeError), match="in use"):  # on every rank
        save_hf(sharded_model(source), source, like=view, overwrite=True)


def gradients(source):
    model, ids = sharded_model(source), tokens().cuda()
    model(ids[:, :-1], None, None, labels=ids[:, 1:]).mean().backward()
    for name, parameter in model.named_parameters():
        is_by_head = name.endswith(("q_layernorm.weight", "k_layernorm.weight"))
        if is_by_head or getattr(parameter, "sequence_parallel", False):
            dist.all_reduce(parameter.grad)
        parameter.data = parameter.grad
    save_hf(model, source.parent / "gradients", like=source)


@pytest.mark.parity
@pytest.mark.parametrize("name", ["bloom", "gemma", "gemma2", "gemma3", "glm4"])
def test_gradients_of_the_parts_that_megatron_lacks(name, tmp_path):
    source = save_tiny(name, tmp_path / "source")
    model, ids = load(source), tokens()
    model(ids, labels=ids).loss.backward()
    run_on(3, gradients, source)
    for key, gradient in tensors_in(tmp_path / "gradients").items():
        assert_close(gradient, model.get_parameter(key).grad, name=key)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_alibi_keeps_far_positions_apart_in_half_precision(dtype):
    slopes, zeros = torch.tensor(alibi.slopes(3)), torch.zeros(40000, 1, 3, 8, dtype=dtype)
    whole = Document(range(40000), (range(40000),))
    query, key = alibi.with_position_bias(zeros, zeros, slopes * 1.1, (whole,))
    bias = (query[-1].double() * key.double()).sum(-1)[:, 0]
    torch.testing.assert_close(
        bias.diff(dim=0), (slopes.double() * 1.1).expand(39999, 3), rtol=1e-4, atol=0
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", (2, 4)), ("openai-community/gpt2", (5,))],
)
@pytest.mark.long
def test_published_models(name, sizes, tmp_path, record_property):
    try:
        original = hf_files.locate(name)
    except (ValueError, OSError) as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    import_hf(name, tmp_path / "imported")
    export_hf(tmp_path / "imported", tmp_path / "exported", max_shard_size="200MB")
    assert_same_bits(tmp_path / "exported", original)

    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    ids = tokenizer("Nine heads do not divide by two, and yet", return_tensors="pt").input_ids
    expected = logits_of(original, ids)
    for ranks in sizes:
        ours, *_ = run_on(ranks, logits, original, tmp_path / "imported/release", ids)
        record_property(
            f"error at TP {ranks}", float((ours - expected).abs().max() / expected.abs().max())
        )
        assert_close(ours, expected, 1e-4)
