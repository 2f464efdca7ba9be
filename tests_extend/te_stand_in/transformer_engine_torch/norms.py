"""LayerNorm, and RMSNorm, which is the same with no mean and no bias."""

from .fp8 import TORCH_TYPES, quantize


def _centred(x, mean):
    return x.float() if mean is None else x.float() - mean[..., None]


def _forward(x, mean, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    assert x.is_contiguous(), "The kernel reads contiguous memory."
    assert x.numel(), "The kernel needs a row."
    centred = _centred(x, mean)
    scale = (centred.square().mean(-1) + eps).rsqrt()
    y = centred * scale[..., None] * (weight.float() + zero_centered) + bias
    return quantize(y.to(TORCH_TYPES[int(dtype)]), quantizer), mean, scale


def layernorm_fwd(x, weight, bias, *options):
    return _forward(x, x.float().mean(-1), weight, bias.float(), *options)


def rmsnorm_fwd(x, weight, *options):
    return _forward(x, None, weight, 0, *options)


def layernorm_bwd(gradient, x, mean, scale, weight, margin, zero_centered):
    gradient, normed = gradient.float().view(x.shape), _centred(x, mean) * scale[..., None]
    of_normed = gradient * (weight.float() + zero_centered)
    of_x = of_normed - normed * (of_normed * normed).mean(-1, keepdim=True)
    if mean is not None:
        of_x -= of_normed.mean(-1, keepdim=True)
    of_weight, of_bias = (each.flatten(0, -2).sum(0) for each in (gradient * normed, gradient))
    return (of_x * scale[..., None]).to(x.dtype), of_weight.to(weight), of_bias.to(weight)


def rmsnorm_bwd(gradient, x, *saved):
    return layernorm_bwd(gradient, x, None, *saved)[:2]
