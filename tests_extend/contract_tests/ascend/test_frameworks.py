"""ms-swift and verl beside the real torch_npu, with neither MindSpeed nor TE. No kernel runs."""

import sys
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads, param_and_grad_buffer

from mindspeed_tp.collectives import sequence_length
from tests_extend.contract_tests import tracing
from tests_extend.harness.programs import CLI, run

pytestmark = pytest.mark.skipif(not find_spec("swift"), reason="needs ms-swift and verl")
RANKS = 3

STARTS = {
    "ms-swift": "import swift.megatron.pipelines.train.rlhf, mcore_bridge.model.register",
    "verl": """from verl.workers.engine import EngineRegistry
assert "Megatron" in str(EngineRegistry.get_engine_cls("language_model", "megatron").__mro__)""",
}
AFTERWARDS = """
import importlib.util, sys, transformers.utils
assert transformers.utils.is_torch_npu_available()
assert "mindspeed_tp.megatron_adaptor" in sys.modules
assert not any(map(importlib.util.find_spec, ("mindspeed", "transformer_engine")))
"""


@pytest.mark.parametrize("name", STARTS)
def test_it_starts_under_our_command(name):
    run(*CLI, "run", sys.executable, "-c", STARTS[name] + AFTERWARDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests_extend.framework_tests.models import save_model

    return save_model("dense", tmp_path_factory.mktemp("model"))


@contextmanager
def building(bridge):
    """A fake parameter can neither move nor take a file's values."""
    with (
        mock.patch(f"{bridge}.load_weights"),
        mock.patch.object(torch.nn.Module, "_apply", lambda module, *args, **options: module),
        mock.patch.object(dist, "all_gather_object", tracing.as_if_all_ranks_agree),
        mock.patch.object(parallel_state, "get_data_parallel_group_gloo"),
        mock.patch.object(parallel_state, "get_expert_data_parallel_group_gloo"),
        torch.device("npu:0"),
        tracing.Trace("npu"),
    ):
        yield


@contextmanager
def stepping():
    with (
        mock.patch.object(param_and_grad_buffer, "_coalescing_manager"),  # It has no fake form.
        mock.patch.object(param_and_grad_buffer._ParamAndGradBucketGroup, "check_grads"),
        tracing.Trace("npu") as trace,
    ):
        yield trace


def step_of_ms_swift(folder, output, tuner):
    from swift.megatron.pipelines.train.sft import MegatronSft

    from tests_extend.framework_tests import swift_jobs

    options = {"model": folder, "dataset": swift_jobs.write_chats(output / "chats.jsonl")}
    options |= {"tensor_model_parallel_size": RANKS, "sequence_parallel": True}
    options |= {"tuner_type": tuner, "padding_free": False, "output_dir": output}
    options |= {"global_batch_size": 2}
    options = swift_jobs.USUAL | swift_jobs.TRAINING | swift_jobs.with_model_type(options)
    command = MegatronSft(swift_jobs.as_flags(options))
    rows, _ = command._prepare_dataset()
    command.args.init_iters(rows, None)
    rows = [rows[0], rows[1]]
    with tracing.fake_tensors():
        with building("mcore_bridge.bridge.gpt_bridge.GPTBridge"):
            trainer = command.prepare_trainer()
        trainer.setup_model_training()
        batch = trainer.data_collator(rows)
        # The ranks would exchange their rows' counts, and the fake group carries no values.
        with stepping() as trace, sequence_length(batch["input_ids"].size(1)):
            trainer.train_step(iter([batch]))
    return trace


def step_of_verl(folder, output, tuner):
    """verl's packing reads values, so the batch goes straight into the model that it built."""
    from verl.utils.megatron import tensor_parallel

    from tests_extend.framework_tests import verl_jobs

    options = {"overrides": {"perform_initialization": False}}
    with tracing.fake_tensors():
        with building("mbridge.core.bridge.Bridge"):
            engine = verl_jobs.start(folder, tensor_model_parallel_size=RANKS, **options)
        ids = torch.zeros(2, 12, dtype=torch.long, device="npu:0")
        with stepping() as trace:
            logits = engine.module[0](ids, ids, None)
            tensor_parallel.vocab_parallel_log_probs_from_logits(logits, ids).sum().backward()
            finalize_model_grads(engine.module)
            engine.optimizer_step()
    return trace


@pytest.mark.parametrize(
    ("step", "tuner"),
    [(step_of_ms_swift, "full"), (step_of_ms_swift, "lora"), (step_of_verl, None)],
)
def test_a_step(step, tuner, folder, tmp_path, monkeypatch):
    traces = []
    for rank in range(RANKS):
        for name, value in {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": RANKS}.items():
            monkeypatch.setenv(name, str(value))
        with tracing.fake_rank(rank, RANKS):
            traces.append(step(folder, tmp_path, tuner))
    tracing.assert_ranks_agree(traces)
    for trace in traces:
        assert trace.operators["npu_rms_norm"] and trace.collectives
