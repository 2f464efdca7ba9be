"""The stand-ins for the mixers' kernels against the real packages, which are read and not run.

Our calls bind to the stand-ins in the parity tests, and so they would bind to the real kernels.
"""

import ast
import inspect
import os
from pathlib import Path

import pytest
import torch

from mindspeed_tp.ops import recurrence
from tests_extend.harness import hybrids

FOLDER = os.environ.get("MIXER_KERNELS")
FILES = {
    "chunk_gated_delta_rule": "fla/ops/gated_delta_rule/chunk.py",
    "causal_conv1d": "fla/modules/conv/causal_conv1d.py",
    "causal_conv1d_fn": "causal_conv1d/causal_conv1d_interface.py",
    "mamba_chunk_scan_combined": "mamba_ssm/ops/triton/ssd_combined.py",
    "mamba_split_conv1d_scan_combined": "mamba_ssm/ops/triton/ssd_combined.py",
}


@pytest.mark.te
@pytest.mark.skipif(not FOLDER, reason="`ci/run_cell te` installs the packages, and names them.")
@pytest.mark.parametrize("name", FILES)
def test_a_stand_in_has_the_real_signature(name):
    body = ast.parse(Path(FOLDER, FILES[name]).read_text()).body
    (real,) = (each.args for each in body if getattr(each, "name", None) == name)
    names = [each.arg for each in real.args]
    defaults = dict(zip(reversed(names), reversed(real.defaults), strict=False))
    ours = inspect.signature(getattr(hybrids, name)).parameters
    assert set(names) - defaults.keys() <= ours.keys()
    for place, parameter in enumerate(ours.values()):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            assert names[place] == parameter.name
        if parameter.default is not parameter.empty:
            assert parameter.default == ast.literal_eval(defaults[parameter.name])


@pytest.mark.parametrize("has_beta", [True, False], ids=["Gated DeltaNet", "Mamba"])
def test_plain_torch_saves_memory_in_proportion_to_the_sequence(has_beta):
    def saved_for_each_token(tokens):
        q, k, v = torch.randn(3, 1, tokens, 2, 4, requires_grad=True)
        log_decay, beta = torch.rand(2, 1, tokens, 2)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            if has_beta:
                recurrence.gated_delta_rule(q, k, v, -log_decay, beta, None)
            else:
                recurrence.state_space(q, k, v, -log_decay, None)
        return sum(sizes) / tokens

    assert saved_for_each_token(4096) == pytest.approx(saved_for_each_token(256), rel=0.02)
