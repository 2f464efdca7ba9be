"""The layers on fake CUDA tensors. No kernel runs."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import mindspeed_tp_patches
from mindspeed_tp.backends.detection import BACKENDS
from mindspeed_tp.backends.kernels import attention, gemm, packed_attention
from mindspeed_tp.cli.doctor import attention as doctors_attention
from mindspeed_tp.cli.doctor import kernels as doctor
from mindspeed_tp_patches import installation
from tests_extend.contract_tests.tracing import Trace, assert_ranks_agree, fake_tensors, trace_step
from tests_extend.harness.cases import BF16, LLAMA, Case

FUSED = LLAMA | BF16 | {"gradient_accumulation_fusion": True}
FLASH, FLASH_BACKWARD = "_flash_attention_forward", "_flash_attention_backward"


@pytest.fixture(scope="module", autouse=True)
def cuda_backend():
    """The patches of a CUDA machine, in place of the CPU's."""
    mindspeed_tp_patches.uninstall()
    untouched = torch.zeros, torch.Tensor.cuda, torch.distributed.init_process_group
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(installation, "current_backend", lambda: BACKENDS["cuda"])
        patch.setattr(torch.cuda, "current_device", lambda: torch.device("cuda", 0))
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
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
def test_a_training_step_syncs_only_for_the_gradient_norm(case, ranks, sequence):
    traces = [trace_step(case, "cuda", rank, ranks, sequence) for rank in range(ranks)]
    assert_ranks_agree(traces)
    assert [trace.syncs for trace in traces] == [1] * ranks
    others = {name for name, _ in traces[0].collectives} - {"alltoall_base_"}
    assert others <= {"_allgather_base_", "_reduce_scatter_base_", "allreduce_"}


def test_32_packed_documents_take_a_call_for_each_run_of_groups():
    case = Case(heads=28, groups=7, layers=3, batch=1, lengths=(112,), config=FUSED)
    trace = trace_step(case, "cuda", 1, 3, True, documents=[3, 4] * 16)
    assert trace.operators[FLASH] == trace.operators[FLASH_BACKWARD] == 3 * 3
    assert trace.syncs == 2


@pytest.mark.parametrize("heads", [4, 2], ids=["lending", "more ranks than heads"])
def test_shared_work_needs_no_matrix_and_no_sync(heads, monkeypatch):
    monkeypatch.setenv("MINDSPEED_TP_SHARE", "1")
    case = Case(heads=heads, groups=heads, hidden=11, lengths=(40,), config=FUSED)
    traces = [trace_step(case, "cuda", rank, 3, True) for rank in range(3)]
    assert_ranks_agree(traces)
    assert [(trace.syncs, trace.operators["tril_"]) for trace in traces] == [(1, 0)] * 3
    assert any(trace.operators[FLASH_BACKWARD] for trace in traces)


def test_a_window_needs_no_matrix():
    trace = trace_step(Case(config=FUSED | {"window_size": (5, 0)}), "cuda", 0, 2, True)
    windows = {(call["window_size_left"], call["window_size_right"]) for call in trace.calls[FLASH]}
    assert windows == {(5, 0)}
    assert not trace.operators["tril_"]


@pytest.mark.parametrize("documents", [[13], [6, 1, 6]], ids=["one document", "three"])
@pytest.mark.parametrize(
    "changes", [{}, {"config": {"attention_dropout": 0.1}}, {"head_size": 256}], ids=str
)
def test_a_pack_takes_one_flash_call_and_never_cudnn(documents, changes):
    """cuDNN, which torch's attention prefers on an H100, builds a graph for each new length."""
    case = Case(heads=7, groups=1, layers=1, batch=1, config=FUSED).but(**changes)
    trace = trace_step(case, "cuda", 0, 2, True, documents=documents)
    assert trace.operators[FLASH] == trace.operators[FLASH_BACKWARD] == 1
    assert not any("scaled_dot_product" in name or "softmax" in name for name in trace.operators)
    (call,) = trace.calls[FLASH]
    assert call["dropout_p"] == case.config.get("attention_dropout", 0)
    assert call["key"].size(1) == 1 < call["query"].size(1)
    assert trace.syncs == 2  # the gradient norm; the documents' bounds


def test_a_pack_with_sinks_stays_on_flash_attention():
    case = Case(heads=7, groups=1, layers=1, batch=1, config=FUSED | {"softmax_type": "learnable"})
    trace = trace_step(case, "cuda", 0, 2, True, documents=[6, 7])
    assert trace.operators[FLASH] == 2
    assert not any("scaled_dot_product" in name or "softmax" in name for name in trace.operators)


@pytest.mark.parametrize(
    ("dtype", "size", "capability", "fits"),
    [
        (torch.float32, 8, (9, 0), False),
        (torch.bfloat16, 8, (7, 5), False),
        (torch.bfloat16, 192, (8, 6), True),
        (torch.bfloat16, 200, (8, 6), False),
        (torch.bfloat16, 264, (9, 0), False),
    ],
)
def test_what_flash_attention_lacks_takes_the_plain_path(
    dtype, size, capability, fits, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    with fake_tensors():
        query = torch.ones(9, 2, size, device="cuda:0", dtype=dtype)
        assert packed_attention.fits(query, query, 0.1, 2, 9) == fits


@pytest.mark.parametrize("rank", [0, 5])
def test_the_output_layers_matrices_have_aligned_rows(rank):
    """Qwen's 151,936 tokens over 6 ranks are 25,323, and the fast GEMMs need multiples of 8."""
    case = Case(
        heads=6, groups=6, hidden=48, ffn=48, vocabulary=151936, lengths=(48,), config=FUSED
    )
    trace = trace_step(case, "cuda", rank, 6, True)
    operands = [
        each for call in trace.calls["mm"] for each in call.values() if torch.is_tensor(each)
    ]
    of_logits = [each for each in operands if max(each.shape) > 25000]
    assert len(of_logits) >= 4
    assert all(max(each.stride()) % 8 == each.storage_offset() % 8 == 0 for each in of_logits)


def test_nothing_is_balanced_until_the_user_gives_a_cost(monkeypatch):
    case = Case(heads=3, groups=3, head_size=128, layers=1, batch=1, lengths=(2**17,), config=FUSED)

    def exchanges():
        return [
            name for name, _ in trace_step(case, "cuda", 0, 2, True).collectives if "toall" in name
        ]

    assert not exchanges()
    monkeypatch.setenv("MINDSPEED_TP_SHARE", "700,3e11,0,0")
    assert len(exchanges()) == 4


def test_an_uneven_sequence_adds_no_kernel_to_a_layer():
    def kernels(layers, length):
        case = Case(heads=28, groups=4, layers=layers, lengths=(length,), config=FUSED)
        trace = trace_step(case, "cuda", 7, 8, True)
        return sum(trace.operators[name] for name in ("cat", "zero_", "copy_", "constant_pad_nd"))

    assert kernels(3, 63) - kernels(1, 63) == kernels(3, 64) - kernels(1, 64)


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
        output = attention.grouped_attention(query, key, value, None, True, 0.0, 1.0)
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
        attention.grouped_attention(query, key, key, None, True, 0.0, 1.0)
    assert seen[0].size(1) == kv_heads


def test_a_causal_mask_from_the_end_takes_no_memory():
    query, key = (
        SimpleNamespace(size=lambda _, n=n: n, device=torch.device("cuda")) for n in (2**15, 2**17)
    )
    bias = attention._causal_from_the_end(query, key)
    assert (bias.seq_len_q, bias.seq_len_kv) == (2**15, 2**17)
    assert bias.untyped_storage().nbytes() <= 8


@pytest.mark.parametrize("dtype", doctor.TOLERANCE)
def test_doctors_cases_mix_no_devices_and_reach_every_kernel(dtype, monkeypatch):
    # torch's own mask from the end is a tensor subclass, which has no fake form.
    monkeypatch.setattr(attention, "_causal_from_the_end", lambda query, key: None)
    options = {"device": "cuda:0", "dtype": dtype}
    with fake_tensors(), Trace("cuda") as trace, torch.autograd.set_multithreading_enabled(False):
        for case in doctors_attention.CASES.values():
            inputs = [torch.ones(shape, **options).requires_grad_() for shape in case.shapes()]
            doctors_attention.on_kernels(case, *inputs).sum().backward()
        for kernel, shapes in doctor.CASES.values():
            kernel(*(torch.ones(shape, **options) for shape in shapes))
    if dtype == torch.bfloat16:
        assert {FLASH_BACKWARD, "_grouped_mm", "_foreach_norm"} <= trace.operators.keys()
        assert {call["query"].size(-1) for call in trace.calls[FLASH]} >= {64, 128, 192, 256}


def test_experts_take_one_grouped_product_each_way():
    with fake_tensors(), Trace("cuda") as trace:
        tokens, *weights = (
            torch.ones(rows, 72, device="cuda:0", dtype=torch.bfloat16) for rows in (37, 40, 40, 40)
        )
        output = gemm.grouped_gemm(tokens, [each.t() for each in weights], [20, 0, 17])
        assert gemm.grouped_gemm(output, weights, [20, 0, 17]).shape == tokens.shape
    assert (trace.operators["_grouped_mm"], trace.operators["mm"], trace.syncs) == (2, 0, 0)
