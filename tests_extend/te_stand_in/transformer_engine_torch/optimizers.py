"""Each takes a chunk size, a flag for overflow, and lists of tensors."""

import torch


def multi_tensor_l2norm(chunk, overflow, lists, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm()[None], norms


def multi_tensor_scale(chunk, overflow, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * scale)


multi_tensor_scale_tensor = multi_tensor_scale


@torch.no_grad()
def multi_tensor_adam(chunk, overflow, lists, lr, beta1, beta2, eps, step, adamw, unbiased, decay):
    assert isinstance(step, int), "The kernel takes no other type."
    for gradient, parameter, mean, square, *master in zip(*lists, strict=True):
        weight = master[0] if master else parameter
        gradient = gradient.float() + (0 if adamw else decay * weight)
        mean.copy_(mean.float().lerp(gradient, 1 - beta1))  # The moments may be in bf16.
        square.copy_(square.float().lerp(gradient.square(), 1 - beta2))
        biases = (1 - beta1**step, 1 - beta2**step) if unbiased else (1, 1)
        update = mean / biases[0] / ((square / biases[1]).sqrt() + eps)
        weight -= lr * (update + (decay * weight if adamw else 0))
        parameter.copy_(weight)


@torch.no_grad()
def multi_tensor_sgd(chunk, overflow, lists, decay, momentum, dampening, lr, nesterov, first, *_):
    assert (dampening, nesterov) == (0, False)
    for gradient, parameter, velocity in zip(*lists, strict=True):
        velocity.mul_(0 if first else momentum).add_(gradient + decay * parameter)
        parameter -= lr * velocity
