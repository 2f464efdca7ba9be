"""Generation with Megatron's static KV cache, against one rank that has no cache."""

from contextlib import nullcontext

import pytest
import torch
from megatron.core.inference import utils
from megatron.core.inference.contexts import StaticInferenceContext

from mindspeed_tp_patches import stock_megatron
from tests_extend.commons import assert_close, use_parallel
from tests_extend.harness.batches import make_batch
from tests_extend.harness.cases import EVEN, LLAMA, MLA, MOE, Case
from tests_extend.harness.models import make_config, make_model, perturb
from tests_extend.harness.ranks import run_on

pytestmark = [pytest.mark.parity, pytest.mark.by_version]
CASES = {
    "llama": Case(config=LLAMA),
    "gpt": Case(heads=7, groups=1, model={"position_embedding_type": "learned_absolute"}),
    "more ranks than heads": Case(heads=3, config=LLAMA),
    "experts": Case(config=MOE),
    "mla": Case(config=MLA),
    "sinks, window and gate": Case(
        config={"softmax_type": "learnable", "window_size": (3, 0), "attention_output_gate": True}
    ),
}


def model_of(case, sequence=False, stock=False):
    group = use_parallel()
    model = make_model(case, make_config(case, group.size(), sequence), stock=stock).eval()
    perturb([model])
    return model


@torch.no_grad()
def all_logits(case):
    with stock_megatron():
        batch = make_batch(case, 0, 0) | {"labels": None}
        return model_of(case, stock=True)(**batch).cpu().numpy()


@torch.no_grad()
def cached_logits(case, sequence, ends):
    """Feeds the text in pieces, and returns the logits of each piece's last token."""
    model, batch, logits = model_of(case, sequence), make_batch(case, 0, 0), []
    context = StaticInferenceContext(case.batch, ends[-1] + 3)
    with utils.InferenceMode.active() if hasattr(utils, "InferenceMode") else nullcontext():
        for end in ends:
            piece = slice(context.sequence_len_offset, end)
            inputs = batch["input_ids"][:, piece], batch["position_ids"][:, piece], None
            logits.append(model(*inputs, inference_context=context, runtime_gather_output=True))
            context.sequence_len_offset = end
    return torch.cat([each[:, -1:] for each in logits], dim=1).cpu().numpy()


def assert_generates_alike(case, ranks, sequence, ends):
    expected = run_on(1, all_logits, case)[0][:, [end - 1 for end in ends]]
    for logits in run_on(ranks, cached_logits, case, sequence, ends):
        assert_close(torch.from_numpy(logits), torch.from_numpy(expected))


@pytest.mark.parametrize("sequence", [False, True], ids=["tp", "sp"])
@pytest.mark.parametrize("case", CASES)
def test_a_prompt_in_two_pieces_and_then_token_by_token(case, sequence):
    assert_generates_alike(CASES[case], 4, sequence, (7, 10, 11, 12, 13))


def test_stocks_layers_with_sequence_parallelism():
    assert_generates_alike(EVEN, 4, True, (9, 10, 11, 12))
