"""Hugging Face's hybrids, and multi-token prediction, against transformers itself."""

import re
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.checkpoint import building, export_hf, import_hf
from mindspeed_tp.hf.model import Source
from mindspeed_tp_patches.engine.versions import Releases
from mindspeed_tp_patches.installation import stock_megatron
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness import hybrids
from tests_extend.harness.hf_models import (
    HYBRIDS,
    assert_same_bits,
    logits_of,
    save_tiny,
    tensors_in,
    tokens,
)
from tests_extend.harness.hf_mtp import add_mtp
from tests_extend.harness.launch_scripts import logged, needs_training, pretrain
from tests_extend.harness.ranks import run_on
from tests_extend.system_tests.test_hugging_face import logits, save_three_ways, sharded_model

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
needs_te = pytest.mark.skipif(not has_te(), reason="needs Transformer Engine")


def tiny(name, folder, **options):
    if "nemotron" in name and not find_spec("triton"):
        pytest.skip("MambaModel imports Triton.")
    return save_tiny(name, folder, **options)


def assert_same_but_for_rounding(folder, source):
    """A model holds Gated DeltaNet's norm as its weight minus one."""
    ours, theirs = tensors_in(folder), tensors_in(source)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        rounding = 2**-24 if name.endswith("linear_attn.norm.weight") else 0
        torch.testing.assert_close(ours[name], tensor, rtol=0, atol=rounding)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_family_at_any_size(name, tmp_path):
    source = tiny(name, tmp_path / "source")
    import_hf(source, tmp_path / "imported")
    for ranks, checkpoint in (1, None), (3, tmp_path / "imported/release"), (5, None):
        assert_close(run_on(ranks, logits, source, checkpoint)[0], logits_of(source))
    run_on(5, save_three_ways, source, tmp_path)
    export_hf(tmp_path / "shards", tmp_path / "exported", like=source)
    for folder in ("one file", "exported"):
        assert_same_but_for_rounding(tmp_path / folder, source)


def stocks_logits(source, checkpoint):
    use_parallel()
    with stock_megatron(), hybrids.kernels():
        model = building.build_gpt(Source(source).mapping.architecture, {}).eval()
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(True)}
        state = {"model": model.sharded_state_dict(metadata=metadata)}
        model.load_state_dict(dist_checkpointing.load(state, str(checkpoint))["model"])
        found, ids = [], tokens().cuda()
        model.output_layer.register_forward_hook(lambda *call: found.append(call[-1][0].clone()))
        with torch.no_grad():  # With multi-token prediction, Megatron 0.16 needs labels.
            model(ids, torch.arange(ids.size(1)).expand_as(ids).cuda(), None, labels=ids)
        return found[-1].transpose(0, 1).cpu()


@pytest.mark.te
@needs_te
@pytest.mark.parametrize("name", HYBRIDS)
def test_an_import_beside_te_and_in_stock(name, tmp_path):
    source, release = tiny(name, tmp_path / "source"), tmp_path / "imported/release"
    if name.startswith("qwen") or (name == "nemotron 3" and Releases(since="0.17").hold()):
        add_mtp(source)
    import_hf(source, release.parent)
    assert_close(run_on(1, stocks_logits, source, release)[0], logits_of(source))
    assert_close(run_on(3, logits, source, release)[0], logits_of(source))


def mtps_hidden_states(source, checkpoint):
    model, ids, found = sharded_model(source, checkpoint, mtp_num_layers=1), tokens().cuda(), []
    model.mtp.layers[0].final_layernorm.register_forward_hook(lambda *call: found.append(call[-1]))
    with torch.no_grad():
        model(ids, torch.arange(ids.size(1)).expand_as(ids).cuda(), None, labels=ids)
    return found[0].cpu()


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "qwen3.5", "qwen3_next", "nemotron 3"])
def test_multi_token_prediction(name, tmp_path):
    if "nemotron" in name and Releases(before="0.17").hold():
        pytest.skip("This Megatron's hybrids have no multi-token prediction.")
    source, release = tiny(name, tmp_path / "source"), tmp_path / "imported/release"
    expected = add_mtp(source)
    assert "--mtp-num-layers" in import_hf(source, release.parent)
    found = torch.cat(run_on(3, mtps_hidden_states, source, release))
    assert_close(found[: expected.size(1)].transpose(0, 1), expected)
    # A model without it takes the same checkpoint.
    assert_close(run_on(3, logits, source, release)[0], logits_of(source))

    run_on(4, partial(save_three_ways, mtp_num_layers=1), source, tmp_path, 2)
    export_hf(tmp_path / "shards", tmp_path / "exported", like=source)
    for folder in ("one file", "exported"):
        assert_same_but_for_rounding(tmp_path / folder, source)


def ask_for_two_depths(source):
    with pytest.raises(ValueError, match=r"mtp_num_layers=2, but .* has weights for 1\."):
        sharded_model(source, mtp_num_layers=2)
    if Releases(since="0.17").hold():
        assert (
            len(sharded_model(source, mtp_num_layers=2, mtp_use_repeated_layer=True).mtp.layers)
            == 1
        )


def test_more_depths_than_the_files_have(tmp_path):
    add_mtp(source := save_tiny("qwen3.5", tmp_path))
    run_on(2, ask_for_two_depths, source)


def test_a_model_without_multi_token_prediction_is_saved_without(tmp_path):
    plain, source = (save_tiny("glm4_moe", tmp_path / folder) for folder in ("plain", "source"))
    add_mtp(source)
    run_on(2, save_three_ways, source, tmp_path)
    assert_same_bits(tmp_path / "one file", plain)
    assert '"num_nextn_predict_layers": 0' in (tmp_path / "one file/config.json").read_text()


RUN = """--seq-length 31 --tokenizer-type NullTokenizer --vocab-size 256 --sequence-parallel
    --micro-batch-size 2 --global-batch-size 2 --train-iters 3 --lr 1e-3 --num-workers 0
    --log-interval 1 --eval-interval 9 --eval-iters 0 --save-interval 3"""


@needs_training
@pytest.mark.training
@pytest.mark.parametrize(
    "name", ["qwen3.5 moe", pytest.param("nemotron 3", marks=pytest.mark.brief)]
)
def test_import_train_and_export(name, tmp_path):
    add_mtp(source := tiny(name, tmp_path / "source", vocab_size=256))
    flags = " ".join(import_hf(source, tmp_path / "imported"))
    flags += f" {RUN} --pretrained-checkpoint {tmp_path}/imported"
    one, three = (pretrain(f"{flags} --save {tmp_path}/{tp}", tp=tp, bare=True) for tp in (1, 3))
    assert re.search(r"heads of (Mamba|Gated DeltaNet) \(2, 2, 2\)", three)
    for loss in ("lm loss", "mtp_1 loss", "grad norm"):
        assert len(logged(three, loss)) == 3
        assert logged(three, loss) == pytest.approx(
            logged(one, loss), rel=2e-5, abs=1e-3 * ("norm" in loss)
        )
    export_hf(tmp_path / "3", tmp_path / "exported")
    before, after = tensors_in(source), tensors_in(tmp_path / "exported")
    assert after.keys() == before.keys()
    for key, tensor in after.items():  # Each of Adam's steps moves a weight by about the rate.
        assert (tensor - before[key]).abs().max() < 5e-3, key
    assert not torch.equal(logits_of(tmp_path / "exported"), logits_of(source))
