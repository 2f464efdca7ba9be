"""How patches arrive and leave. Most of this needs a fresh interpreter."""

import pytest
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.transformer.transformer_config import TransformerConfig

import mindspeed_tp_patches
from tests_extend.harness.programs import python

UNEVEN = """
        from megatron.core.transformer.transformer_config import TransformerConfig
        def accepts_uneven_heads():
            try:
                TransformerConfig(
                    num_layers=1, hidden_size=9, num_attention_heads=9, tensor_model_parallel_size=2
                )
            except ValueError:
                return False
            return True
"""


def test_install_is_idempotent_and_undoable():
    patched = scatter_to_sequence_parallel_region
    mindspeed_tp_patches.install()
    assert tensor_parallel.scatter_to_sequence_parallel_region is patched
    with mindspeed_tp_patches.stock_megatron():
        assert scatter_to_sequence_parallel_region is patched.__wrapped__
        with pytest.raises(ValueError, match="must be a multiple"):
            TransformerConfig(
                num_layers=1, hidden_size=72, num_attention_heads=9, tensor_model_parallel_size=2
            )
    assert scatter_to_sequence_parallel_region is not patched.__wrapped__


@pytest.mark.parity
def test_import_after_megatron_and_uninstall():
    python(f"""{UNEVEN}
        import torch
        from torch.distributed import init_process_group
        from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
        import mindspeed_tp, mindspeed_tp.layers
        before = torch.zeros, torch.Tensor.to, init_process_group, vocab_parallel_cross_entropy
        assert not accepts_uneven_heads()

        from mindspeed_tp import megatron_adaptor
        assert accepts_uneven_heads()
        assert vocab_parallel_cross_entropy.__wrapped__ is before[-1]
        assert init_process_group is torch.distributed.init_process_group

        import mindspeed_tp_patches
        mindspeed_tp_patches.uninstall()
        assert not accepts_uneven_heads()
        assert before == (
            torch.zeros, torch.Tensor.to, init_process_group, vocab_parallel_cross_entropy
        )
    """)


@pytest.mark.parity
def test_import_before_megatron_leaves_the_choice_of_megatron_to_the_script():
    output = python(f"""
        import sys
        import mindspeed_tp.megatron_adaptor
        assert "megatron.core" not in sys.modules
        from mindspeed_tp.layers import UnalignedRowParallelLinear
        {UNEVEN}
        assert accepts_uneven_heads()
    """)
    assert "mindspeed-tp" not in output


@pytest.mark.long
def test_a_missing_target_is_named_and_nothing_is_patched():
    python(f"""{UNEVEN}
        import torch
        from megatron.core.models.common.embeddings import RotaryEmbedding
        del RotaryEmbedding.get_rotary_seq_len
        zeros = torch.zeros
        try:
            import mindspeed_tp.megatron_adaptor
        except RuntimeError as error:
            assert "RotaryEmbedding.get_rotary_seq_len" in str(error), error
        else:
            raise SystemExit("no error")
        assert not accepts_uneven_heads() and torch.zeros is zeros
    """)


@pytest.mark.long
def test_an_untested_version_gets_one_warning():
    output = python("""
        import megatron.core
        megatron.core.__version__ = megatron.core.__version__.split("+")[0] + ".7"
        import mindspeed_tp.megatron_adaptor, mindspeed_tp_patches
        mindspeed_tp_patches.install()
    """)
    assert output.count("is tested with megatron-core") == 1
