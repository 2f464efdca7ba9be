"""A head whose weights lie on several ranks, against one rank."""

import pytest
import torch
import torch.distributed as dist

from mindspeed_tp import UnsupportedError, sharding
from mindspeed_tp.backends.libraries import has_te
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.cases import LLAMA, MLA, Case, Parallel
from tests_extend.harness.direct import logits_of, model_and_batch
from tests_extend.harness.load_balancing import train_sharing
from tests_extend.harness.models import make_config, make_model
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import assert_same_training, oracle, reruns_of, train
from tests_extend.system_tests.test_checkpoints import STOCK, stop_and_resume

pytestmark = [pytest.mark.parity, pytest.mark.te]
either_way = pytest.mark.parametrize("run", [train, train_sharing], ids=["alone", "sharing"])
BASE = Case(heads=2, groups=1, layers=1, steps=2, te_spec=has_te())
THREE = Parallel(3, sequence=True)
NORMS = LLAMA | {"qk_layernorm": True}

KINDS = {
    "gates": BASE.but(groups=2, config=NORMS | {"attention_output_gate": True}),
    "mla": BASE.but(config=MLA),
    "fixed sinks": BASE.but(config={"softmax_type": "off-by-one", "window_size": (3, 0)}),
    "t5": BASE.but(kind="t5", groups=2),
}


@either_way
@pytest.mark.parametrize(("heads", "ranks"), [(4, 6), (1, 3)])
def test_sizes(heads, ranks, run):
    case = BASE.but(heads=heads, config=NORMS)
    assert_same_training(run(case, Parallel(ranks, sequence=heads > 1)), oracle(case))


@either_way
@pytest.mark.parametrize("kind", KINDS)
def test_kinds(kind, run):
    assert_same_training(run(KINDS[kind], THREE), oracle(KINDS[kind]))


def test_packed_latent_attention():
    case = KINDS["mla"].but(batch=1, documents="padded")
    assert_same_training(train_sharing(case, THREE), oracle(case.but(documents="apart")))


def test_a_member_with_no_query_still_has_all_gradients():
    case = BASE.but(heads=1, lengths=(2, 2), te_spec=False, config=NORMS)
    parallel = Parallel(3, dp=2, ddp={"overlap_grad_reduce": True})
    assert_same_training(train_sharing(case, parallel), oracle(case), reruns=reruns_of(case))


@pytest.mark.long
@pytest.mark.skipif(has_te(), reason="the cell without TE runs it")
@pytest.mark.parametrize(
    ("heads", "first", "second"),
    [(4, Parallel(6), THREE), (4, STOCK, Parallel(6)), (1, THREE, STOCK)],
    ids=["6-3", "stock-6", "3-stock"],
)
def test_resuming_at_other_sizes(heads, first, second, tmp_path):
    stop_and_resume(BASE.but(heads=heads, steps=4, named_weights=True), first, second, tmp_path)


def core_attention(**config):
    use_parallel()
    case = BASE.but(heads=1, te_spec=False, config=config)
    return make_model(case, make_config(case, 2)).decoder.layers[0].self_attention.core_attention


def dropped():
    ones = torch.ones(20, 50, 1, 8).cuda()
    return core_attention(attention_dropout=0.25)(ones, ones, ones, None).cpu().numpy()


def test_all_features_of_a_head_get_the_same_dropout():
    first, second = run_on(2, dropped)
    assert (first == second).all() and first.std() > 0.1


def refusals():
    with pytest.raises(UnsupportedError, match="Learned attention sinks on more ranks than heads"):
        core_attention(softmax_type="learnable")
    core, ones = core_attention(attention_dropout=0.25), torch.ones(5, 1, 1, 8).cuda()
    core.scale_mask_softmax.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="Turn attention dropout off"):
        core(ones, ones, ones, None)
    return dist.get_rank()


def test_what_a_team_cannot_do_is_refused():
    assert run_on(2, refusals) == [0, 1]


class Adapted(torch.nn.Module):
    """Adds a second linear of the same shards."""

    def __init__(self, base):
        super().__init__()
        self.base, self.added = base, sharding.linear_like(base)
        self.added.weight.data.copy_(base.weight.flip(1))

    def forward(self, x):
        return self.base(x)[0] + self.added(x)[0], None


def adapted_logits():
    model, batch = model_and_batch(KINDS["mla"].but(heads=1, layers=1))
    attention = model.decoder.layers[0].self_attention
    before = logits_of(model, batch, runtime_gather_output=True)
    attention.linear_q_up_proj = Adapted(attention.linear_q_up_proj)
    return (logits_of(model, batch, runtime_gather_output=True) - before).detach().cpu()


def test_an_adapter_on_a_latent_up_projection():
    (expected,) = run_on(1, adapted_logits)
    assert expected.abs().max() > 0.1
    assert_close(run_on(2, adapted_logits)[0], expected)


def train_and_evaluate():
    core, ones = core_attention(attention_dropout=0.25), torch.ones(2048, 1, 1, 64).cuda()
    core(ones, ones, ones, None)
    return core.eval()(ones, ones, ones, None).cpu()


def test_one_plan_at_two_prices():
    assert_close(run_on(2, train_and_evaluate)[0], torch.ones(2048, 1, 32))
