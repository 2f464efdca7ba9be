"""A new Megatron version brings new options, and each may assume even shards."""

from collections import Counter
from dataclasses import fields

import pytest
from megatron.core.transformer.transformer_config import MLATransformerConfig

from mindspeed_tp.layout.refusals import REFUSED, refused_settings
from tests_extend.harness.config_fields import REFUSED_WITH, TESTED, UNAFFECTED

pytestmark = [pytest.mark.parity, pytest.mark.brief]


def test_every_field_has_one_class():
    classed = Counter(" ".join([TESTED, *UNAFFECTED.values(), *REFUSED_WITH.values()]).split())
    classed.update(name for entry in REFUSED.values() for name in entry.fields)
    assert [each.name for each in fields(MLATransformerConfig) if classed[each.name] != 1] == []
    assert REFUSED_WITH.keys() <= REFUSED.keys()


def test_no_default_is_refused():
    config = MLATransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=2
    )
    assert not any(refused_settings(config))
