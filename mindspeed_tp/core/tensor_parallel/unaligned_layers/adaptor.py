"""MindSpeed's names for the unaligned linear layers."""

from mindspeed_tp.layers import UnalignedColumnParallelLinear, UnalignedRowParallelLinear

UnalignedColumnParallelLinearAdaptor = UnalignedColumnParallelLinear
UnalignedRowParallelLinearAdaptor = UnalignedRowParallelLinear
