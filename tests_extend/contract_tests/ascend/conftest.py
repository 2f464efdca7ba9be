import pytest
import torch.nn.functional as F
import torch_npu
from packaging.version import Version


@pytest.fixture(autouse=True)
def traceable_attention(monkeypatch):
    """In older torch_npu, torch's attention allocates on the device even for fake tensors.

    The call of the fused kernel that its source makes takes its place.
    """

    def attend(query, key, value, allowed, dropout, causal, *, scale, enable_gqa):
        options = {"scale": scale, "keep_prob": 1 - dropout}
        return torch_npu.npu_fusion_attention(query, key, value, query.size(1), "BNSD", **options)[
            0
        ]

    if Version(torch_npu.__version__) < Version("2.7.1.post4"):
        monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
