"""The adaptor beside the real torch_npu, whose driver is a stub. No kernel runs."""

import inspect

import pytest
import torch
import torch.distributed as dist
import torch_npu
from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions import fused_bias_swiglu
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.optimizer import Float16OptimizerWithFloat16Params

from mindspeed_tp import UnsupportedError
from mindspeed_tp.backends import current_backend
from mindspeed_tp.collectives.strategies import ALL_STRATEGIES, strategy_for
from mindspeed_tp.errors import DeviceError
from mindspeed_tp.layout import Split
from mindspeed_tp.local_ranks.pool import RankPool
from mindspeed_tp_patches.devices import npu
from mindspeed_tp_patches.installation import applied_patches
from tests_extend.contract_tests.tracing import (
    Trace,
    fake_rank,
    fake_tensors,
)
from tests_extend.harness.programs import CLI, python, run


def test_the_adaptor_detects_and_patches():
    assert (current_backend().device, current_backend().collectives) == ("npu", "hccl")
    assert {patch.device for patch in applied_patches()} == {None, "npu"}
    assert not hasattr(fused_bias_swiglu.swiglu, "_torchdynamo_orig_callable")


def test_importing_after_megatron():
    python("""
        import torch, warnings
        from torch.distributed import all_reduce
        from megatron.core import tensor_parallel
        filters = list(warnings.filters)
        import mindspeed_tp.megatron_adaptor
        assert all_reduce is torch.distributed.all_reduce
        assert warnings.filters == filters
        tensor_parallel.random._set_cuda_rng_state(torch.zeros(16, dtype=torch.uint8))
        assert not torch.npu.get_rng_state().any()
    """)


def test_megatrons_random_streams_reach_the_npus_generator():
    with fake_rank(1, 2):
        tensor_parallel.model_parallel_cuda_manual_seed(7)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            forked = torch.npu.initial_seed()
        assert (forked, torch.npu.initial_seed()) == (7 + 2718 + 1, 7)


def test_what_transfer_to_npu_leaves_out():
    properties = torch.cuda.get_device_properties(torch.device("cuda:0"))
    assert (properties.name, properties.major) == ("Ascend910B1", 0)
    assert torch.cuda.get_device_capability() == (0, 0)
    called = []
    torch.cuda._lazy_call(lambda: called.append(True))
    assert called
    with torch.cuda.nvtx.range("work"):
        torch.cuda.nvtx.mark("here")
    with fake_tensors():
        x = torch.ones(2, device="cuda")
        assert x.type() in ["torch.cuda.FloatTensor"]
        assert x.type("torch.cuda.FloatTensor").device.type == "npu"
        assert x.cuda(torch.device("cuda", 0)).device.type == "npu"


def test_megatrons_optimizer_takes_npu_parameters():
    with fake_tensors():
        weight = torch.nn.Parameter(torch.ones(2, device="cuda", dtype=torch.bfloat16))
        optimizer = Float16OptimizerWithFloat16Params(
            torch.optim.SGD([weight]), OptimizerConfig(bf16=True), None, None
        )
    assert optimizer.fp32_from_float16_groups[0][0].device.type == "npu"


def test_the_loss_can_tell_whether_it_may_overwrite_the_logits():
    storage = (tensor := torch.ones(3)).untyped_storage()
    assert torch._C._storage_Use_Count(storage._cdata) == 2, tensor


def test_a_path_may_contain_cuda(tmp_path):
    torch.save(7, tmp_path / "cuda_run.pt")
    assert torch.load(f"{tmp_path}/cuda_run.pt", "cpu") == 7


def test_nccl_options_become_hccls():
    tuning = {"is_high_priority_stream": True, "max_ctas": 8, "net_name": "IB"}
    options = parallel_state.get_nccl_options("tp", {"tp": tuning})
    assert isinstance(options, torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options)
    assert options.is_high_priority_stream


def test_nccl_groups_become_hccls(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/cuda-nccl", rank=0, world_size=1)
    try:
        group = dist.new_group([0], backend="nccl")
        assert dist.get_backend() == dist.get_backend(group) == "hccl"
        assert npu.signal_device(call=None, local_rank=1) == torch.device("npu:1")
        with fake_tensors():
            assert strategy_for(group, torch.ones(1, device="cuda")) is ALL_STRATEGIES["padded"]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float64])
def test_types_that_hccl_cannot_reduce(dtype):
    with fake_rank(0, 2), fake_tensors(), Trace("npu") as trace:
        dist.all_reduce(torch.ones(3, dtype=dtype, device="cuda"), op=dist.ReduceOp.MIN)
        dist.reduce(torch.ones((), dtype=dtype, device="cuda"), 0, async_op=True).wait()
    assert len(trace.collectives) == 3


def test_hccls_own_uneven_collectives(monkeypatch):
    calls, strategy = {}, ALL_STRATEGIES["hccl_uneven"]
    for name in ("all_gather_into_tensor_uneven", "reduce_scatter_tensor_uneven"):
        assert hasattr(torch_npu._C._distributed_c10d.ProcessGroupHCCL, name)
        signature = inspect.signature(getattr(torch_npu.distributed, name))

        def record(*args, name=name, signature=signature, **kwargs):
            calls[name] = signature.bind(*args, **kwargs).arguments

        monkeypatch.setattr(torch_npu.distributed, name, record)

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with fake_rank(1, 2) as group, fake_tensors():
        whole = torch.ones(5, 3, device="cuda")
        strategy.gather(whole[:0], Split((1, 0)), group).wait()
        assert not calls
        strategy.gather(whole[:2], Split((3, 2)), group)
        strategy.reduce_scatter(whole, Split((3, 2)), group)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
        with pytest.raises(UnsupportedError, match="one machine"):
            strategy.gather(whole[:2], Split((3, 2)), group)
    gather, scatter = calls.values()
    assert gather["output_split_sizes"] == scatter["input_split_sizes"] == [3, 2]
    assert [len(call[side]) for call in calls.values() for side in ("input", "output")] == [
        2,
        5,
        5,
        2,
    ]
    assert gather["async_op"] and scatter["async_op"]


def test_ranks_cannot_share_an_npu():
    with pytest.raises(DeviceError, match="2 ranks cannot share 1 NPUs"):
        RankPool(2)


def test_doctor():
    output = run(*CLI, "doctor")
    for expected in ("npu, 1 x Ascend910B1", "hccl", "npu_rms_norm", "ok    torch_npu"):
        assert expected in output


@pytest.mark.parametrize(
    ("variables", "code", "message"),
    [
        ({}, 1, "TORCH_DEVICE_BACKEND_AUTOLOAD=0"),
        ({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, 0, "does not use Ascend"),
    ],
)
def test_a_torch_npu_that_cannot_load_is_explained(variables, code, message):
    variables = {"TORCH_DEVICE_BACKEND_AUTOLOAD": None, "MINDSPEED_TP_DEVICE": None} | variables
    output = run(*CLI, "doctor", code=code, LD_LIBRARY_PATH=None, **variables)
    for expected in (message, "libhccl.so", "set_env.sh"):
        assert expected in output
