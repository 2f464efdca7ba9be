"""Hugging Face models on uneven shards, against transformers itself."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from mindspeed_tp.checkpoint import export_hf, gpt_from_hf, import_hf, save_hf
from mindspeed_tp.hf import hf_files
from mindspeed_tp.layout.queries import Document
from mindspeed_tp.ops.attention import alibi
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.hf_models import (
    MODELS,
    assert_same_bits,
    logits_of,
    save_tiny,
    tensors_in,
    tokens,
)
from tests_extend.harness.ranks import run_on


def sharded_model(source, checkpoint=None, pp=1):
    use_parallel(dist.get_world_size() // pp, pp)
    model = gpt_from_hf(source, sequence_parallel=True).eval()
    if checkpoint:
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        state = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(checkpoint))
        model.load_state_dict(state["model"])
    return model


def logits(source, checkpoint=None, ids=None):
    ids = (tokens() if ids is None else ids).cuda()
    positions = torch.arange(ids.size(1)).expand_as(ids).cuda()
    with torch.no_grad():
        result = sharded_model(source, checkpoint)(ids, positions, None, runtime_gather_output=True)
    return result.cpu()


def save_three_ways(source, folder, pp=1):
    model = sharded_model(source, pp=pp)
    save_hf(model, folder / "one file", like=source)
    save_hf(model, folder / "capped", like=source, max_shard_size="20KB")
    (folder / "shards").mkdir(exist_ok=True)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder / "shards"))


@pytest.mark.parametrize("name", MODELS)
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
    assert torch.equal(logits_of(tmp_path / "capped"), expected)
    forms = [(tmp_path / "one file",), (tmp_path / "capped",)]
    forms += [(source, tmp_path / "shards"), (source, tmp_path / "imported/release")]
    for ranks in (2, 3):
        for form in forms:
            assert_close(run_on(ranks, logits, *form)[0], expected)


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
    for parameter in model.parameters():
        if getattr(parameter, "sequence_parallel", False):
            dist.all_reduce(parameter.grad)
        parameter.data = parameter.grad
    save_hf(model, source.parent / "gradients", like=source)


@pytest.mark.parity
@pytest.mark.parametrize("name", ["bloom", "gemma"])
def test_gradients_of_the_parts_that_megatron_lacks(name, tmp_path):
    import transformers

    source = save_tiny(name, tmp_path / "source")
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(source), tokens()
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
