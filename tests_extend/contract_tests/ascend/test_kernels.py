"""Whole steps and single kernels, bound to the real operators' schemas."""

import pytest
import torch
from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.backends.kernels import attention, available, packed_attention, pointwise
from mindspeed_tp.cli.doctor import attention as doctors_attention
from mindspeed_tp.cli.doctor import kernels as doctor
from mindspeed_tp.collectives import forward_context
from mindspeed_tp.environment import KERNELS
from mindspeed_tp.ops.attention.document_mask import DocumentMask
from mindspeed_tp.ops.pass_cache import cached_for
from tests_extend.contract_tests.tracing import (
    Trace,
    assert_ranks_agree,
    fake_tensors,
    trace_experts,
    trace_step,
)
from tests_extend.harness.cases import BF16, FULL_RECOMPUTE, LLAMA, MLA, MOE, Case

FUSED = LLAMA | {"bias_activation_fusion": True, "gradient_accumulation_fusion": True}
HALF = Case(config=FUSED | BF16)
PACKED = "npu_fusion_attention"


def test_every_job_has_its_kernel():
    assert tuple(available.chosen("npu")) == KERNELS


@pytest.mark.parametrize(
    ("case", "ranks", "sequence"),
    [
        (HALF, 2, True),
        (HALF.but(config=FULL_RECOMPUTE | {"attention_dropout": 0.1}), 2, False),
        (Case(heads=7, groups=1, head_size=6, lengths=(3,), config=FUSED), 4, True),
    ],
    ids=["bf16", "dropout and recomputation", "few tokens and an odd head size"],
)
def test_a_training_step(case, ranks, sequence):
    traces = [trace_step(case, "npu", rank, ranks, sequence) for rank in range(ranks)]
    assert_ranks_agree(traces)
    for trace in traces:
        assert not any("softmax" in name or "bmm" in name for name in trace.operators)
        assert not trace.operators["_assert_async"]  # It would fall back to the host.
    backward = ("fusion_attention_grad", "swiglu_backward", "rms_norm_back", "rotary_mul_backward")
    for kernel in (*(f"npu_{name}" for name in backward), "_fused_adamw_", "_foreach_norm"):
        assert any(name.startswith(kernel) for name in traces[0].operators), kernel
    assert traces[0].operators["cos"] == 1
    linears = 4 * case.layers + 1 if case.config.get("bf16") else 0
    assert traces[0].operators["npu_grouped_matmul_add_"] == linears


@pytest.mark.parametrize(("layers", "microbatches"), [(1, 1), (4, 3)])
@pytest.mark.parametrize("distributed", [False, True], ids=["whole", "distributed optimizer"])
def test_one_host_sync_a_step_and_one_a_microbatch(layers, microbatches, distributed):
    case = HALF.but(layers=layers, lengths=(13,) * microbatches)
    trace = trace_step(case, "npu", 0, 2, True, use_distributed_optimizer=distributed)
    assert trace.syncs == 1 + microbatches  # the gradient norm; the check of the token ids


@pytest.mark.parametrize("layers", [1, 3])
def test_32_packed_documents_take_a_call_for_each_run_of_groups(layers):
    case = HALF.but(heads=28, groups=7, layers=layers, batch=1, lengths=(112,))
    trace = trace_step(case, "npu", 1, 3, True, documents=[3, 4] * 16)
    assert trace.operators[PACKED] == trace.operators[f"{PACKED}_grad"] == 3 * layers
    for call in trace.calls[PACKED]:
        assert (call["input_layout"], call["sparse_mode"]) == ("TND", 3)
        assert call["actual_seq_qlen"][:3] == call["actual_seq_kvlen"][:3] == [3, 7, 10]
        assert call["atten_mask"].shape == (2048, 2048)
    assert trace.syncs == 3  # the documents' bounds too
    assert trace.operators["cos"] == 1  # though Megatron makes new angles in each call


def test_the_cache_forgets_a_tensor_that_is_freed():
    """Some models make new angles in each layer."""
    with fake_tensors(), forward_context.changed(cache={}):
        kept = torch.ones(3, device="cuda")
        cosines = cached_for([kept], "cos", kept.cos)
        for _ in range(5):
            cached_for([torch.ones(3, device="cuda")], "cos", kept.cos)
        assert len(forward_context.current().cache) == 2
        assert cached_for([kept.detach()], "cos", kept.cos) is cosines


def test_a_copy_from_unpinned_memory_counts_as_a_sync():
    with fake_tensors(), Trace("npu") as trace:
        to_device(torch.ones(3), torch.device("npu:0"))
        assert trace.syncs == 0
        torch.ones(3).to("npu:0", non_blocking=True)
    assert trace.syncs == 1


def test_the_loaders_documents_cost_no_sync_and_no_matrix():
    mask = DocumentMask(((6, 7), (1, 9, 3)), "npu:0")
    trace = trace_step(HALF, "npu", 0, 2, True, mask=mask)
    assert {tuple(call["actual_seq_kvlen"]) for call in trace.calls[PACKED]} == {
        (6, 14, 15, 24, 28)  # Each sample has a spare row.
    }
    assert trace.syncs == 2 and DocumentMask.is_unread(mask)


def test_a_window_tells_the_kernel_its_band():
    trace = trace_step(HALF.but(config={"window_size": (5, 0)}), "npu", 0, 2, True)
    told = {(c["sparse_mode"], c["pre_tockens"], c["next_tockens"]) for c in trace.calls[PACKED]}
    assert told == {(4, 5, 0)}
    assert not trace.operators["tril_"]


@pytest.mark.parametrize("heads", [4, 2], ids=["lending", "more ranks than heads"])
def test_shared_work_needs_no_matrix_and_no_sync(heads, monkeypatch):
    monkeypatch.setenv("MINDSPEED_TP_SHARE", "1")
    case = HALF.but(heads=heads, groups=heads, hidden=11, lengths=(40,))
    traces = [trace_step(case, "npu", rank, 3, True) for rank in range(3)]
    assert_ranks_agree(traces)
    assert [(trace.syncs, trace.operators["tril_"]) for trace in traces] == [(2, 0)] * 3
    calls = [call for trace in traces for call in trace.calls[PACKED]]
    late = [call for call in calls if call["actual_seq_qlen"] != call["actual_seq_kvlen"]]
    assert late and {call["sparse_mode"] for call in late} == {3}


def test_context_parallelism_gives_each_chunk_only_the_keys_before_it():
    # Megatron cuts RoPE by an index in pinned memory, which the driver's stub does not have.
    case = HALF.but(batch=1, lengths=(16,), model={"position_embedding_type": "none"})
    trace = trace_step(case, "npu", 0, 2, True, cp=2)
    assert trace.calls[PACKED] and not trace.operators["tril_"]
    for call in trace.calls[PACKED]:
        told = call["sparse_mode"], call["actual_seq_qlen"], call["actual_seq_kvlen"]
        assert told == (3, [4, 8], [4, 20])


def test_latent_attention_rotates_by_the_kernel():
    trace = trace_step(HALF.but(config=MLA | {"rope_type": "rope"}), "npu", 0, 2, True)
    assert trace.operators["npu_rotary_mul"] == 2 * HALF.layers


@pytest.mark.parametrize("te_spec", [False, True], ids=["local spec", "TE's spec"])
def test_experts_take_one_product_each_way_for_each_linear(te_spec):
    config = MOE | FUSED | BF16 | {"moe_grouped_gemm": True}
    trace = trace_experts(Case(config=config, te_spec=te_spec), "npu", [20, 0, 17, 5])
    products = [trace.operators[name] for name in ("npu_grouped_matmul", "npu_grouped_matmul_add_")]
    assert (products, trace.operators["mm"], trace.syncs) == ([4, 2], 0, 0)


@pytest.mark.parametrize("shape", [(2, 1, 1, 9), (1, 4, 9, 9), (1, 1, 9, 9)])
def test_masks_take_a_shape_that_the_kernel_documents(shape):
    with fake_tensors():
        query = torch.ones(2, 4, 9, 8, device="cuda")
        allowed = torch.ones(shape, dtype=torch.bool, device="cuda")
        assert attention._as_npu_mask(allowed, query, query).shape in [
            (*leading, 9, 9) for leading in ((2, 4), (2, 1), (1, 1))
        ]
        with Trace("npu") as trace:
            attention.grouped_attention(query.requires_grad_(), query, query, allowed, False, 0, 1)
    assert any(name.startswith(PACKED) for name in trace.operators)


def test_the_plain_path_where_a_kernel_does_not_fit():
    with fake_tensors(), Trace("npu") as trace:
        assert pointwise.swiglu(torch.ones(0, 2, 6, device="cuda")).shape == (0, 2, 3)
        pointwise.rms_norm(torch.ones(0, 6, device="cuda"), torch.ones(6, device="cuda"), 1e-5)
        many_heads, factor = (torch.ones(3, 1, n, 8, device="cuda") for n in (1000, 1))
        pointwise.rotate(many_heads, factor, factor, False)
        assert packed_attention.fits(factor, factor, 0.1, 1024, 2**20)
        assert not packed_attention.fits(factor, factor, 0, 1025, 2000)
        assert not packed_attention.fits(many_heads, many_heads, 0, 2, 3)
    assert not any(name.startswith("npu_") for name in trace.operators)


def test_each_kernel_can_be_turned_off(monkeypatch):
    # torch's own attention and RMSNorm may call these too.
    fused = set(available.chosen("npu").values()) - {PACKED, "npu_rms_norm"}
    monkeypatch.setenv("MINDSPEED_TP_PLAIN", ",".join(KERNELS))
    monkeypatch.setattr(available, "_chosen", available.chosen)
    trace = trace_step(HALF.but(config={"window_size": (5, 0)}), "npu", 0, 2, True)
    assert available.chosen("npu") == {} and fused.isdisjoint(trace.operators)
    assert "TND" not in {call["input_layout"] for call in trace.calls[PACKED]}


def test_doctor_reaches_every_kernel():
    with fake_tensors(), Trace("npu") as trace, torch.autograd.set_multithreading_enabled(False):
        for kernel, shapes in doctor.CASES.values():
            kernel(*(torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes))
        for case in doctors_attention.CASES.values():
            options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
            inputs = [torch.ones(shape, **options) for shape in case.shapes()]
            doctors_attention.on_kernels(case, *inputs).sum().backward()
    assert set(available.chosen("npu").values()) <= set(trace.operators)
    modes = {call["sparse_mode"] for call in trace.calls[PACKED] if call["input_layout"] == "TND"}
    assert modes == {0, 3, 4}


def test_a_save_copies_to_the_host_before_it_forks():
    with fake_tensors(), Trace("npu") as trace:
        bucket = "file", "key", ([], [(None, torch.ones(3, device="cuda"))])
        FileSystemWriterAsync.preload_tensors([bucket], True)
    assert [call["non_blocking"] for call in trace.calls["_to_copy"]] == [False]
