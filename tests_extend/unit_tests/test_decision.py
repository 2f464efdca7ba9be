"""Which layers a model gets, and what a refusal then says."""

from argparse import Namespace
from dataclasses import replace

import pytest

from mindspeed_tp import UnsupportedError
from mindspeed_tp.layout import ModelShape, options, plan
from mindspeed_tp.layout.decision import Stock, Unaligned, decide
from mindspeed_tp.layout.model import Experts
from mindspeed_tp.layout.options import Options
from mindspeed_tp.layout.refusals import Setting

EVEN = ModelShape(hidden=32, heads=8, groups=4, head_size=8, ffn=48, gated=True, vocabulary=96)
FP8 = (Setting("quantisation", "fp8='hybrid'"),)


def reasons(shape=EVEN, ranks=4, **given):
    decision = decide(shape, ranks, Options(**given))
    return [] if isinstance(decision, Stock) else [each.text for each in decision.reasons.items]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"hidden": 37}, []),
        ({"groups": 2}, []),
        ({"heads": 6, "groups": 2}, ["6 heads"]),
        ({"heads": 12, "groups": 3}, ["3 KV groups"]),
        ({"groups": 1, "head_size": 3}, ["30 QKV rows"]),
        ({"ffn": 50, "vocabulary": 97}, ["FFN width 50", "vocabulary 97"]),
        ({"experts": Experts(width=6, ranks=2)}, []),
        ({"experts": Experts(width=6, ranks=4)}, ["expert width 6"]),
        ({"experts": Experts(8, 4, shared_width=9)}, ["shared expert width 9"]),
        ({"ffn": 50, "experts": Experts(8, 4, in_every_layer=True)}, []),
        ({"hidden": 37, "mtp": True}, ["MTP projection width 37"]),
    ],
)
def test_each_size_that_does_not_divide_is_a_reason(change, expected):
    assert reasons(replace(EVEN, **change)) == expected


def test_the_other_reasons():
    assert reasons(sequence=12) == []
    assert reasons(sequence=13) == ["a sequence of 13"]
    gated = replace(EVEN, groups=2, output_gate=True)
    assert reasons(gated) == []
    assert reasons(gated, stock_splits_gates=False) == ["gated KV groups 2"]


def test_only_stocks_layers_pad_the_vocabulary():
    shape, padding = replace(EVEN, vocabulary=97), Options(vocabulary_multiple=128)
    assert decide(shape, 4, padding) == Stock(replace(shape, vocabulary=512))
    decision = decide(shape, 3, padding)
    assert isinstance(decision, Unaligned)
    assert decision.layout == plan(shape, 3)


def test_a_preference_gives_way_to_a_refused_option():
    assert reasons(preferred=(options.TE_SPEC,)) == ["TE's spec without TE"]
    assert reasons(preferred=(options.TE_SPEC,), refused=FP8) == []


@pytest.mark.parametrize(
    ("shape", "required", "ending"),
    [
        (
            EVEN,
            (options.ALIBI,),
            "(chosen for ALiBi on 4 ranks). Turn it off.",
        ),
        (EVEN, (options.FORCED,), "Turn it off, or unset MINDSPEED_TP_FORCE."),
        (
            replace(EVEN, ffn=50),
            (options.ALIBI,),
            "with uneven shards (FFN width 50, ALiBi on 4 ranks). Turn it off, or choose a "
            "tensor-parallel size that divides every size.",
        ),
    ],
)
def test_a_refusal_gives_the_true_reason(shape, required, ending):
    with pytest.raises(UnsupportedError) as raised:
        decide(shape, 4, Options(required=required, refused=FP8))
    assert str(raised.value).endswith(ending)


def test_the_environment_counts_only_through_the_options(monkeypatch):
    monkeypatch.setenv("MINDSPEED_TP_FORCE", "1")
    assert reasons() == []
    assert Options().with_environment().required == (options.FORCED,)


@pytest.mark.parametrize(
    ("flags", "has_te", "expected"),
    [
        ({}, True, Options()),
        ({"use_flash_attn": True}, True, Options()),
        ({}, False, Options(preferred=(options.TE_SPEC,))),
        (
            {"optimizer": "soap"},
            True,
            Options(refused=(Setting("other_optimizers", "optimizer='soap'"),)),
        ),
        ({"use_torch_fsdp2": True}, True, Options(refused=(Setting("fsdp", "--use-torch-fsdp2"),))),
        ({"transformer_impl": "local"}, False, Options()),
        ({"alibi": True}, True, Options(required=(options.ALIBI,))),
        (
            {"sequence_parallel": True, "seq_length": 26, "context_parallel_size": 2},
            True,
            Options(sequence=13),
        ),
    ],
)
def test_the_options_of_a_command_line(flags, has_te, expected):
    assert Options.of_flags(Namespace(**flags), has_te) == expected
