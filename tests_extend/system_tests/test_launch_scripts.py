"""`megatron.training` under `mindspeed-tp run`, with the flags of a CUDA script."""

import ast
import re

import pytest

from tests_extend.harness.launch_scripts import logged, needs_training, pretrain

pytestmark = [needs_training, pytest.mark.training]
MINDSPEED = "--use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb --use-flash-attn"
DOCUMENTS = "--reset-attention-mask --reset-position-ids --eod-mask-loss"


@pytest.mark.brief
@pytest.mark.parametrize("pp", [1, 2])
def test_losses_equal_those_of_stock_at_tp_1(pp):
    # At one pipeline size, because the initial weights depend on it.
    flags = DOCUMENTS if pp == 1 else ""
    reference = pretrain(f"{flags} --transformer-impl local", pp=pp)
    assert "stock's layers" in reference
    output = pretrain(f"{flags} {MINDSPEED}", tp=2, pp=pp, torchrun=pp == 1)
    assert len(logged(output)) >= 5
    assert logged(output) == pytest.approx(logged(reference), rel=2e-5)
    assert output.count("stands in for Transformer Engine") == 1
    assert output.count("heads (5, 4), K/V (1, 2), FFN (27, 26), vocabulary (192, 192)") == 1


@pytest.mark.long
def test_the_padding_of_gpt2s_vocabulary_does_not_depend_on_the_tp_size():
    outputs = [pretrain("--vocab-size 50257 --train-iters 2", tp=tp) for tp in (2, 3)]
    assert len(logged(outputs[0])) >= 2
    assert logged(outputs[1]) == pytest.approx(logged(outputs[0]), rel=2e-5)
    for output in outputs:
        assert sum(ast.literal_eval(re.search(r"vocabulary (\([\d, ]+\))", output)[1])) == 50304


@pytest.mark.long
def test_context_parallelism():
    flags = "--seq-length 28"
    output = pretrain(f"{flags} --context-parallel-size 2", tp=2, dp=2)
    assert len(logged(output)) >= 5
    assert logged(output) == pytest.approx(logged(pretrain(flags)), rel=2e-5)


def test_experts_mla_and_mtp():
    flags = """--num-experts 4 --moe-ffn-hidden-size 19 --moe-shared-expert-intermediate-size 23
        --moe-grouped-gemm --moe-aux-loss-coeff 0.5 --moe-z-loss-coeff 0.1 --mtp-num-layers 1
        --moe-token-dispatcher-type alltoall --multi-latent-attention --q-lora-rank 11
        --kv-lora-rank 9 --qk-head-dim 6 --qk-pos-emb-head-dim 4 --v-head-dim 5 --qk-layernorm"""
    outputs = [pretrain(flags, tp=tp, without="--group-query-attention") for tp in (1, 2)]
    for name in ("lm loss", "load_balancing_loss", "mtp_1 loss"):
        expected, losses = (logged(output, name) for output in outputs)
        assert len(losses) >= 4
        assert losses == pytest.approx(expected, rel=2e-5)


@pytest.mark.long
def test_8_experts_and_2_heads_on_3_ranks_resume_on_2(tmp_path):
    flags = """--num-experts 8 --moe-ffn-hidden-size 19 --moe-grouped-gemm --moe-aux-loss-coeff 0.5
        --moe-token-dispatcher-type alltoall --expert-tensor-parallel-size 1 --num-query-groups 1
        --num-attention-heads 2 --use-distributed-optimizer --dist-ckpt-optim-fully-reshardable
        --save-interval 1 --load {0} --expert-model-parallel-size {1}"""
    # Stock's first weights depend on the expert-parallel size, so all start from one checkpoint.
    saving = f"--save {tmp_path} --exit-interval"
    pretrain(f"{flags.format(tmp_path, 1)} {saving} 1")
    expected = pretrain(f"{flags.format(tmp_path, 1)} --no-load-optim")
    on_three = f"{flags.format(tmp_path, 3)} --no-load-optim {saving} 3"
    outputs = pretrain(on_three, tp=3, MINDSPEED_TP_SHARE="1")
    outputs += pretrain(flags.format(tmp_path, 2), tp=2)
    for name in ("lm loss", "load_balancing_loss", "grad norm"):
        assert len(logged(expected, name)) >= 3
        assert logged(outputs, name) == pytest.approx(logged(expected, name), rel=2e-5)


def test_options_that_need_even_shards_are_refused():
    output = pretrain("--test-mode", tp=2, code=1)
    assert "test_mode=True) is not supported with uneven shards (9 heads" in output
