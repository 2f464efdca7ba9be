"""A job that stock Megatron runs keeps stock's layers, padding, collectives and host syncs."""

import re
import sys
from dataclasses import replace

import pytest
import torch
from megatron.core import ModelParallelConfig, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlock
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_tp.checkpoint.torch_dist import read_metadata
from mindspeed_tp.collectives import history
from mindspeed_tp.layers.sharded import ShardedLayer
from tests_extend.commons import use_parallel
from tests_extend.harness.cases import EVEN, MOE, Parallel
from tests_extend.harness.direct import logits_of, model_and_batch
from tests_extend.harness.launch_scripts import logged, needs_training, pretrain
from tests_extend.harness.models import make_config
from tests_extend.harness.programs import ROOT
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import Trainer, assert_matches_one_rank, set_up
from tests_extend.unit_tests.common import DistributedTest

pytestmark = pytest.mark.parity
EXPERTS = MOE | {"moe_ffn_hidden_size": 24, "moe_shared_expert_intermediate_size": 16}
LINEARS = {
    "linear_fc1": tensor_parallel.ColumnParallelLinear,
    "linear_fc2": tensor_parallel.RowParallelLinear,
}
_READS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "cpu")


class Collectives(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            shapes = [tuple(each.shape) for each in tree_leaves(args) if torch.is_tensor(each)]
            self.events.append((function._opname, shapes))
        return function(*args, **kwargs or {})


class HostSyncs(TorchFunctionMode):
    """On an accelerator, each of these calls would wait for the device."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, function, types, args=(), kwargs=None):
        # The CPU's stand-in for the device's random streams reads their states.
        is_the_backends = "backends" in sys._getframe(1).f_globals["__name__"]
        if function.__name__ in _READS and not is_the_backends:
            self.events.append(function.__name__)
        return function(*args, **kwargs or {})


def forget_earlier_tests():
    history.histories.clear()


def events_of_a_step(case, parallel):
    forget_earlier_tests()
    with set_up(case, parallel):
        Trainer(case, parallel)  # The first one has to make the process groups.
    with set_up(case, parallel), Collectives(events := []), HostSyncs(events):
        trainer = Trainer(case, parallel)
        loss, norm = trainer.backward(0), trainer.update()
    return events, loss, norm


@pytest.mark.parametrize(
    ("case", "parallel"),
    [
        (EVEN, Parallel(2, sequence=True)),
        (EVEN.but(groups=1, config={"mtp_num_layers": 1}), Parallel(2)),
        (EVEN.but(config=EXPERTS), Parallel(2, ep=2, expert_tp=1, sequence=True)),
        (EVEN.but(layers=3, lengths=(12, 6, 8)), Parallel(2, pp=3, sequence=True)),
    ],
    ids=["dense", "shared groups and mtp", "experts", "pipeline with variable lengths"],
)
@pytest.mark.brief
def test_the_collectives_and_host_syncs_are_stocks(case, parallel):
    ours = run_on(parallel.world_size, events_of_a_step, case, parallel)
    stocks = run_on(parallel.world_size, events_of_a_step, case, replace(parallel, stock=True))
    assert len(stocks[0][0]) > 10
    assert ours == stocks


def test_later_stages_learn_of_an_uneven_length():
    run_on(6, forget_earlier_tests)
    case = EVEN.but(layers=3, lengths=(12, 7, 8), steps=1, named_weights=True)
    assert not assert_matches_one_rank(case, Parallel(2, pp=3, sequence=True)).unaligned


class OwnGate(SelfAttention):
    def get_query_key_value_tensors(self, *args, **kwargs):
        return super().get_query_key_value_tensors(*args, **kwargs)


def is_stocks(module):
    return not any(isinstance(part, ShardedLayer) for part in module.modules())


def config_of(**changes):
    """With an option that uneven shards refuse."""
    use_parallel()
    return make_config(EVEN.but(config=changes | {"test_mode": True}), 2)


class TestOnTwoRanks(DistributedTest):
    @pytest.mark.parametrize("kind", [GPTModel, TransformerBlock])
    def test_sizes_that_no_layer_uses(self, kind):
        def build(config, spec):
            return kind(config, spec, *((96, 12) if kind is GPTModel else ()))

        sparse = config_of(**EXPERTS, ffn_hidden_size=47, moe_layer_freq=2)
        assert is_stocks(build(sparse, get_gpt_layer_local_spec(num_experts=4)))
        dense = config_of(**EXPERTS | {"moe_ffn_hidden_size": 19})
        assert is_stocks(build(dense, get_gpt_layer_local_spec()))
        without_mlp = get_gpt_layer_local_spec()
        without_mlp.submodules.mlp = IdentityOp
        assert is_stocks(build(config_of(ffn_hidden_size=47), without_mlp))

    def test_a_part_goes_by_its_own_size(self):
        config, linears = config_of(), MLPSubmodules(**LINEARS)
        config.num_attention_heads = config.num_query_groups = 3  # as for a vision projection
        assert is_stocks(MLP(config, linears))
        config.ffn_hidden_size, config.test_mode = 47, False
        assert not is_stocks(MLP(config, linears))

    def test_an_attention_that_cuts_its_own_gate(self):
        spec = get_gpt_layer_local_spec()
        spec.submodules.self_attention.module = OwnGate
        config = config_of(attention_output_gate=True, num_query_groups=1)
        assert is_stocks(GPTModel(config, spec, 96, 12))

    def test_a_loss_function_called_directly(self):
        forget_earlier_tests()
        model, batch = model_and_batch(EVEN)
        logits = logits_of(model, batch)
        with Collectives(events := []):
            tensor_parallel.vocab_parallel_cross_entropy(logits, batch["labels"])
        assert len(events) == 3

    def test_weights_that_are_not_drawn_are_marked_as_split(self):
        use_parallel()
        config = ModelParallelConfig(2, perform_initialization=False, use_cpu_initialization=True)
        options = {"config": config, "init_method": None}
        of_row = {"bias": False, "input_is_parallel": True, "skip_bias_add": False}
        layers = (
            tensor_parallel.VocabParallelEmbedding(4, 6, **options),
            tensor_parallel.ColumnParallelLinear(4, 6, **options),
            tensor_parallel.RowParallelLinear(4, 6, **options, **of_row),
        )
        assert [getattr(each.weight, "partition_dim", None) for each in layers] == [0, 0, 1]
        assert all(each.weight.tensor_model_parallel for each in layers)


DIVIDING = """--transformer-impl local --num-attention-heads 6 --num-query-groups 2
    --ffn-hidden-size 48 --max-position-embeddings 32 --seq-length 32 --train-iters 2 --eval-iters 0
    --use-distributed-optimizer --save-interval 2"""
# As pretrain_vlm.py does, it sets the length after the flags have been checked.
LATE_LENGTH = f"""import sys
sys.path.insert(0, {str(ROOT / "examples")!r})
import pretrain_text
from megatron.training import arguments

validate = arguments.validate_args

def with_another_length(args, *rest, **options):
    result = validate(args, *rest, **options)
    args.seq_length = 32
    return result

arguments.validate_args = with_another_length
if __name__ == "__main__":  # Some versions spawn a process to save, which imports this again.
    pretrain_text.main()
"""


def stored(folder):
    (iteration,) = folder.glob("iter_*")
    entries = read_metadata(iteration).state_dict_metadata
    shapes = {key: getattr(entry, "size", None) for key, entry in entries.items()}
    return shapes, sorted(file.name for file in iteration.iterdir())


@needs_training
@pytest.mark.training
@pytest.mark.long
def test_flags_that_stock_runs_give_stocks_model_and_checkpoint(tmp_path):
    (script := tmp_path / "late_length.py").write_text(LATE_LENGTH)
    plain = pretrain(f"{DIVIDING} --save {tmp_path}/plain", tp=2)
    assert stored(tmp_path / "plain")[0]["embedding.word_embeddings.weight"] == (512, 36)
    for name, flags, options in (
        ("flash", "--use-flash-attn", {}),
        ("late", "--seq-length 31", {"script": script}),
    ):
        output = pretrain(f"{DIVIDING} {flags} --save {tmp_path / name}", tp=2, **options)
        assert re.search("mindspeed-tp: .* stock's layers", output)
        assert logged(output) == pytest.approx(logged(plain), rel=2e-5)
        assert stored(tmp_path / name) == stored(tmp_path / "plain")
