import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.detection import detect
from mindspeed_tp.errors import DeviceError
from tests_extend.commons import use_parallel
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.skipif(
    current_backend().device != "cpu", reason="needs a CPU-only machine"
)


class TestDetection:
    @pytest.fixture(autouse=True)
    def unset(self, monkeypatch):
        monkeypatch.delenv("MINDSPEED_TP_DEVICE")
        monkeypatch.delitem(sys.modules, "torch_npu")  # the stand-in for MindSpeed's tests

    @pytest.mark.parametrize(("rank", "warnings"), [("0", 1), ("1", 0)])
    def test_falling_back_warns_once_per_job(self, tmp_path, caplog, monkeypatch, rank, warnings):
        monkeypatch.setenv("RANK", rank)
        assert detect(tmp_path).collectives == "gloo"
        assert caplog.text.count("runs on the CPU") == warnings

    @pytest.mark.parametrize("file", ["nvidia0", "davinci3"])
    def test_unusable_hardware_stops_unless_the_cpu_is_asked_for(
        self, tmp_path, monkeypatch, caplog, file
    ):
        (tmp_path / file).touch()
        with pytest.raises(DeviceError, match=f"{file}.*MINDSPEED_TP_DEVICE=cpu"):
            detect(tmp_path)
        monkeypatch.setenv("MINDSPEED_TP_DEVICE", "CPU")
        assert detect(tmp_path).device == "cpu"
        assert not caplog.text

    @pytest.mark.parametrize(
        ("value", "message"),
        [("cuda", "=cuda, but torch"), ("npu", "=npu, but torch_npu"), ("gpu", "npu, cuda, cpu")],
    )
    def test_forcing_an_absent_device(self, monkeypatch, value, message):
        monkeypatch.setenv("MINDSPEED_TP_DEVICE", value)
        with pytest.raises((DeviceError, ValueError), match=message):
            detect()


class TestCudaCallsOnTheCpu:
    @pytest.mark.parametrize("device", ["cuda", "cuda:1", 0, torch.device("cuda", 0)])
    def test_tensors(self, device):
        x, file = torch.ones(2), io.BytesIO()
        torch.save(x, file)
        file.seek(0)
        with torch.device("cuda"):
            by_default = torch.ones(2)
        for result in (
            torch.tensor([1.0, 1.0], device=device),
            torch.ones_like(x, device=device, pin_memory=True),
            x.new_ones(2, device=device),
            x.to(device, torch.float32, non_blocking=True),
            x.to(device=device),
            x.pin_memory().cuda(device),
            x.type("torch.cuda.FloatTensor"),
            torch.cuda.FloatTensor([1, 1]),
            torch.load(file, map_location=device),
            torch.nn.LayerNorm(2).to(device).cuda().weight,
            by_default,
        ):
            assert torch.equal(result, x)

    def test_type_names(self):
        name = torch.ones(1).type()
        assert name in ["torch.cuda.FloatTensor"]
        assert name in {"torch.FloatTensor"}
        assert name != "torch.cuda.HalfTensor"

    def test_streams_and_events(self):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("work"):
            torch.cuda.current_stream().record_event(end)
        torch.cuda.synchronize()
        assert start.elapsed_time(end) > 0

    def test_host_and_device_streams_are_apart(self):
        torch.manual_seed(1)
        host, device = torch.rand(3), torch.rand(3, device="cuda")
        torch.manual_seed(1)
        torch.cuda.manual_seed(2)
        assert not torch.equal(torch.rand(3, device="cuda"), device)
        assert torch.equal(torch.rand(3), host)


def scripted(x: torch.Tensor):
    return x + torch.ones(2) + x.new_zeros(2).to(torch.float32)


class TestTheRestOfTorch:
    def test_cuda_is_not_claimed(self):
        assert not torch.cuda.is_available()

    def test_meta_device_pickle_and_torchscript(self):
        with torch.device("meta"):
            assert torch.zeros(1).is_meta
        assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
        assert torch.jit.script(scripted)(torch.ones(2)).tolist() == [2, 2]

    def test_the_compilers_cache_can_describe_the_device(self):
        from torch._inductor.codecache import CacheBase

        assert CacheBase.get_system()["hash"]

    def test_compile(self):
        compiled = torch.compile(scripted, backend="aot_eager", fullgraph=True)
        assert compiled(torch.ones(2)).tolist() == [2, 2]

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing_repeats_dropout(self, reentrant):
        x = torch.ones(99, requires_grad=True)
        y = torch.utils.checkpoint.checkpoint(
            lambda x: F.dropout(x) * 1, x, use_reentrant=reentrant
        )
        y.sum().backward()
        assert torch.equal(x.grad, y)

    def test_transformers(self):
        import transformers

        config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9)
        model, ids = transformers.GPT2LMHeadModel(config), torch.tensor([[1, 2, 3]])
        model.gradient_checkpointing_enable()
        model(ids, labels=ids).loss.backward()
        assert model.lm_head.weight.grad.abs().sum() > 0
        assert model.eval().generate(ids, max_new_tokens=2).shape == (1, 5)


@pytest.mark.parity
class TestMegatronStreams(DistributedTest):
    def test_forks_differ_by_rank_and_leave_the_other_streams_alone(self):
        use_parallel()
        tracker, draws = tensor_parallel.get_cuda_rng_tracker(), [None, None]
        host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
        with tracker.fork():
            first = F.dropout(torch.ones(99))
            with tracker.fork(tensor_parallel.random.get_data_parallel_rng_tracker_name()):
                shared = F.dropout(torch.ones(99))
        with tracker.fork():
            assert not torch.equal(F.dropout(torch.ones(99)), first)
        torch.distributed.all_gather_object(draws, (first.tolist(), shared.tolist()))
        assert draws[0][0] != draws[1][0]
        assert draws[0][1] == draws[1][1]
        assert torch.equal(host, torch.get_rng_state())
        assert torch.equal(device, torch.cuda.get_rng_state())


def test_kernels_are_turned_off_by_name(monkeypatch):
    monkeypatch.setenv("MINDSPEED_TP_PLAIN", " RoPE, adamw")
    assert environment.plain_kernels() == {"rope", "adamw"}
    monkeypatch.setenv("MINDSPEED_TP_PLAIN", "rope,adam")
    with pytest.raises(ValueError, match=r"names 'adam'\. Choose among .*adamw"):
        environment.plain_kernels()
