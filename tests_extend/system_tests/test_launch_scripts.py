"""`megatron.training` under `mindspeed-tp run`, with the flags of a CUDA script."""

import pytest

from tests_extend.launch_scripts import logged, needs_training, pretrain

pytestmark = [needs_training, pytest.mark.training]
MINDSPEED = "--use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb --use-flash-attn"
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"


@pytest.mark.parametrize("pp", [1, 2])
def test_losses_equal_those_of_stock_at_tp_1(pp):
    # At one pipeline size, because the initial weights depend on it.
    flags = DOCUMENTS if pp == 1 else ""
    reference = pretrain(f"{flags} --transformer-impl local", pp=pp)
    assert "stock's layers" in reference
    output = pretrain(f"{flags} {MINDSPEED}", tp=2, pp=pp)
    assert len(logged(output)) >= 5
    assert logged(output) == pytest.approx(logged(reference), rel=2e-5)
    assert output.count("stands in for Transformer Engine") == 1
    assert output.count("heads (5, 4), K/V (1, 2), FFN (27, 26), vocabulary (192, 192)") == 1


def test_options_that_need_even_shards_are_refused():
    output = pretrain("--tp-comm-overlap", tp=2, code=1)
    assert "tp_comm_overlap=True) is not supported with uneven shards (9 heads" in output
