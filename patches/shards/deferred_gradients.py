"""Defers the output layer's weight gradient to the end of a pipeline's schedule.

Stock keeps tensors in two lists, and takes their rows to be equal. Our GEMM instead appends a
function to the list of gradients, and that function computes the weight's gradient.
"""

from __future__ import annotations

from mindspeed_tp_patches.engine import Call, patch


@patch(
    "megatron.core.utils:drain_embedding_wgrad_compute",
    reason="Its gather buffer assumes that all ranks bring the same number of rows.",
)
def drain(call: Call, embedding_activation_buffer: list, grad_output_buffer: list) -> None:
    if embedding_activation_buffer:  # Only stock's layer fills that one.
        return call()
    while grad_output_buffer:
        grad_output_buffer.pop(0)()
    return None
