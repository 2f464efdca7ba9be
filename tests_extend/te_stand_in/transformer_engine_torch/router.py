"""The fused router. What TE keeps for the backward pass is up to the kernel: here, the logits."""

import torch


def _scores(logits, score_function):
    assert logits.numel() > 0, "num_tokens and num_experts must be greater than 0"
    assert score_function in ("softmax", "sigmoid")
    return logits.float().softmax(-1) if score_function == "softmax" else logits.float().sigmoid()


def _largest(scores, count):
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    return chosen.scatter(-1, scores.topk(count).indices, True)


def _probs(logits, chosen, topk, pre_softmax, factor, score_function):
    probs = _scores(logits, score_function) * chosen
    if topk > 1 if score_function == "sigmoid" else not pre_softmax:
        probs = probs / probs.sum(-1, keepdim=True)
    return (probs * (factor or 1)).to(logits.dtype)


def _gradient(function, logits, of_result, out=None):
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        (found,) = torch.autograd.grad(function(logits), logits, of_result)
    return found if out is None else out.copy_(found)


def fused_topk_with_score_function_fwd(
    logits, topk, pre_softmax, groups, group_topk, factor, score_function, bias, *newer
):
    assert bias is None or score_function == "sigmoid"
    assert not any(newer[:1]) and not any(map(torch.is_tensor, newer)), "Only a bool map is known."
    keys = _scores(logits, score_function) + (0 if bias is None else bias)
    if group_topk:
        by_group = keys.unflatten(-1, (groups, -1))
        is_kept = _largest(by_group.topk(topk // group_topk).values.sum(-1), group_topk)
        keys = by_group.masked_fill(~is_kept[..., None], -torch.inf).flatten(-2)
    chosen = _largest(keys, topk)
    return _probs(logits, chosen, topk, pre_softmax, factor, score_function), chosen, logits.clone()


def fused_topk_with_score_function_bwd(*arguments):
    if torch.is_tensor(arguments[0]):
        chosen, logits, of_probs, out, *options = arguments[:8]
    else:  # Older versions begin with two sizes, and return the gradient.
        (chosen, logits, of_probs, *options), out = arguments[2:], None
    return _gradient(lambda each: _probs(each, chosen, *options), logits, of_probs, out)


def _shares(logits, score_function):
    scores = _scores(logits, score_function)
    return scores / scores.sum(-1, keepdim=True)


def fused_score_for_moe_aux_loss_fwd(logits, topk, score_function, routing_map_format=0):
    assert topk > 0 and not routing_map_format
    shares = _shares(logits, score_function)
    return shares, _largest(shares, topk), logits.clone()


def fused_score_for_moe_aux_loss_bwd(
    intermediate_output, grad_scores, score_function, grad_logits=None, **sizes
):
    logits = intermediate_output
    return _gradient(lambda each: _shares(each, score_function), logits, grad_scores, grad_logits)


def fused_moe_aux_loss_fwd(total_num_tokens, **inputs):
    is_capturing = torch.cuda.is_current_stream_capturing()
    assert not (is_capturing and torch.is_tensor(total_num_tokens)), "The binding reads an int."
    return _aux_loss(total_num_tokens=total_num_tokens, **inputs)


def fused_moe_aux_loss_fwd_graph_safe(total_num_tokens, **inputs):
    assert total_num_tokens.dtype == torch.int64, "total_num_tokens must be int64"
    return _aux_loss(total_num_tokens=total_num_tokens, **inputs)


def _aux_loss(
    probs, tokens_per_expert, total_num_tokens, num_experts, num_rows, num_cols, topk, coeff
):
    tokens = int(total_num_tokens)
    assert min(topk, tokens, num_experts) > 0 and probs.shape == (num_rows, num_cols)
    factor = torch.tensor(num_experts * coeff / (topk * tokens**2))
    return (probs.sum(0) * tokens_per_expert).sum() * factor, factor


def fused_moe_aux_loss_bwd(Const_buf, tokens_per_expert, num_rows, num_cols, grad_aux_loss):
    return (Const_buf * grad_aux_loss * tokens_per_expert).expand(num_rows, num_cols).clone()
