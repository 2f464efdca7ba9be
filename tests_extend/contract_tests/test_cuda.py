"""The layers on fake CUDA tensors. No kernel runs."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import mindspeed_tp_patches
from mindspeed_tp.backends import kernels
from mindspeed_tp.backends.detection import BACKENDS
from mindspeed_tp_patches import installation
from tests_extend.contract_tests.tracing import Trace, assert_ranks_agree, fake_tensors, trace_step
from tests_extend.harness.cases import BF16, LLAMA, Case

FUSED = LLAMA | BF16 | {"gradient_accumulation_fusion": True}


@pytest.fixture(scope="module", autouse=True)
def cuda_backend():
    """The patches of a CUDA machine, in place of the CPU's."""
    mindspeed_tp_patches.uninstall()
    untouched = torch.zeros, torch.Tensor.cuda, torch.distributed.init_process_group
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(installation, "current_backend", lambda: BACKENDS["cuda"])
        patch.setattr(torch.cuda, "current_device", lambda: torch.device("cuda", 0))
        mindspeed_tp_patches.install()
        assert untouched == (torch.zeros, torch.Tensor.cuda, torch.distributed.init_process_group)
        with torch.compiler.set_stance("force_eager"):
            yield
        mindspeed_tp_patches.uninstall()
    mindspeed_tp_patches.install()


@pytest.mark.parametrize(
    ("case", "ranks", "sequence"),
    [
        (Case(config=FUSED), 2, True),
        (Case(model={"share_embeddings_and_output_weights": True}), 2, False),
        (Case(heads=28, groups=4, lengths=(3,), config=FUSED), 8, True),
    ],
    ids=["bf16", "tied", "28 heads and few tokens"],
)
def test_a_training_step_has_no_host_sync(case, ranks, sequence):
    traces = [trace_step(case, "cuda", rank, ranks, sequence) for rank in range(ranks)]
    assert_ranks_agree(traces)
    assert [trace.syncs for trace in traces] == [0] * ranks
    others = {name for name, _ in traces[0].collectives} - {"alltoall_base_"}
    assert others <= {"_allgather_base_", "_reduce_scatter_base_", "allreduce_"}


@pytest.mark.parametrize(("size", "value_size"), [(6, 6), (24, 16), (64, 64)])
def test_attention_gets_what_the_fused_kernels_need(size, value_size, monkeypatch):
    """One head size, a multiple of 8, with a stride of 1: the rules in torch's sdp_utils.cpp."""
    seen, attend = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: seen.extend(a[:3]) or attend(*a, **k)
    )
    with fake_tensors():
        query, key, value = (
            torch.ones(2, heads, 9, n, device="cuda:0", dtype=torch.bfloat16)
            for heads, n in ((6, size), (2, size), (2, value_size))
        )
        output = kernels.grouped_attention(query, key, value, None, True, 0.0, 1.0)
    assert output.shape == (2, 6, 9, value_size)
    assert {(each.size(-1), each.stride(-1)) for each in seen} == {(-size % 8 + size, 1)}


@pytest.mark.parametrize(
    ("choice", "kv_heads"), [("CUDNN_ATTENTION", 2), ("FLASH_ATTENTION", 2), ("MATH", 6)]
)
def test_kv_is_shared_if_the_kernel_that_torch_prefers_can(choice, kv_heads, monkeypatch):
    seen, choose = [], torch._fused_sdp_choice
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, k, *_, **__: seen.append(k) or q
    )

    def answer(*args, **options):
        choose(*(torch.ones(1, 2, 9, 8) for _ in "qkv"), *args[3:], **options)  # The call binds.
        return getattr(SDPBackend, choice).value

    monkeypatch.setattr(torch, "_fused_sdp_choice", answer)
    with fake_tensors():
        query, key = (torch.ones(2, heads, 9, 8, device="cuda:0") for heads in (6, 2))
        kernels.grouped_attention(query, key, key, None, True, 0.0, 1.0)
    assert seen[0].size(1) == kv_heads


def test_a_causal_mask_from_the_end_takes_no_memory():
    query, key = (
        SimpleNamespace(size=lambda _, n=n: n, device=torch.device("cuda")) for n in (2**15, 2**17)
    )
    bias = kernels._causal_from_the_end(query, key)
    assert (bias.seq_len_q, bias.seq_len_kv) == (2**15, 2**17)
    assert bias.untyped_storage().nbytes() <= 8


def test_experts_take_one_grouped_product_each_way(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    with fake_tensors(), Trace("cuda") as trace:
        tokens, *weights = (
            torch.ones(rows, 72, device="cuda:0", dtype=torch.bfloat16) for rows in (37, 40, 40, 40)
        )
        output = kernels.grouped_product(tokens, [each.t() for each in weights], [20, 0, 17])
        assert kernels.grouped_product(output, weights, [20, 0, 17]).shape == tokens.shape
    assert (trace.operators["_grouped_mm"], trace.operators["mm"], trace.syncs) == (2, 0, 0)
