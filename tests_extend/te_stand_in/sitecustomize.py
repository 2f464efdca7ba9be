"""With this folder on PYTHONPATH, Transformer Engine's real Python package runs on the CPU.

Only its compiled module is replaced, by `transformer_engine_torch` here. A process must import the
adaptor before it imports Megatron.
"""

import os
import sys

import wrapt

os.environ.update(
    NVTE_PROJECT_BUILDING="1",  # TE then loads no shared library.
    # These three choose TE's own plain torch code.
    NVTE_TORCH_COMPILE="0",
    NVTE_UNFUSED_FP8_UPDATE="1",
    NVTE_MASKED_SOFTMAX_FUSION="0",
)


def _te_is_asking():
    """Or Megatron-Bridge, on behalf of DeepEP."""
    asking = sys._getframe(2).f_globals.get("__name__", "")
    return asking.startswith(("transformer_engine", "megatron.bridge.training.flex_dispatcher"))


@wrapt.when_imported("mindspeed_tp.backends.abilities")
def _let_the_cpu_run_te(abilities):
    vars(abilities.BACKENDS["cpu"])["runs_transformer_engine"] = True


@wrapt.when_imported("transformer_engine.common")
def _show_te_an_h100(common):
    import torch

    common.load_framework_extension = lambda framework: None
    properties, wrapper = torch.cuda.get_device_properties, torch.Tensor._make_wrapper_subclass

    def get_device_properties(*device):
        found = properties(*device)
        found.major = 9 if _te_is_asking() else found.major
        return found

    def make_wrapper_subclass(*args, **options):
        return wrapper(*args, **options | ({"device": "cpu"} if _te_is_asking() else {}))

    torch.cuda.get_device_properties = get_device_properties
    torch.cuda.get_device_capability = lambda *device: (9, 0)
    torch.cuda.is_available = lambda: _te_is_asking()
    torch.Tensor.is_cuda = property(lambda tensor: _te_is_asking())
    torch.Tensor._make_wrapper_subclass = staticmethod(make_wrapper_subclass)


@wrapt.when_imported("transformer_engine.pytorch.distributed")
def _use_the_cpu_backends_generator(distributed):
    import torch

    distributed._get_cuda_rng_state = lambda *args, **options: torch.cuda.get_rng_state()
    distributed._set_cuda_rng_state = lambda state, **options: torch.cuda.set_rng_state(state)


@wrapt.when_imported("transformer_engine.pytorch.distributed")
def _coalesce_as_gloo_can(_):
    import torch.distributed as dist

    manager = dist._coalescing_manager

    def without_device(group=None, device=None, async_ops=False):
        return manager(group, None if _te_is_asking() else device, async_ops)

    dist._coalescing_manager = without_device


@wrapt.when_imported("transformer_engine.pytorch.utils")
def _make_the_cpu_its_device(utils):
    import torch

    utils.canonicalize_device = lambda device: torch.device("cpu")
    # In place, it could not follow the casts with which TE emulates attention in FP8.
    utils.attention_mask_func = lambda scores, mask: scores.masked_fill(mask, -10000.0)


@wrapt.when_imported("transformer_engine.pytorch.module.grouped_linear")
def _take_a_bare_index_for_the_cpu(grouped_linear):
    @wrapt.patch_function_wrapper(grouped_linear.GroupedLinear, "__init__")
    def build(original, _, args, options):
        is_index = isinstance(options.get("device"), int)
        original(*args, **options | ({"device": "cpu"} if is_index else {}))


@wrapt.when_imported("transformer_engine.pytorch.quantization")
def _allow_a_scale_for_each_block(quantization):
    """A real GPU needs CUDA 12.9 for the first, and must be a Blackwell for the second."""
    quantization.check_fp8_block_scaling_support = lambda: (True, "")
    quantization.check_mxfp8_support = lambda: (True, "")


@wrapt.when_imported("transformer_engine.pytorch.tensor.storage.mxfp8_tensor_storage")
def _dequantize_on_the_cpu(storage):
    from transformer_engine_torch.fp8 import as_float

    storage._FromMXFP8Func.forward = staticmethod(lambda _, x, dtype: as_float(x).to(dtype))
