"""Adds multi-token prediction to a saved model, under the names of its family's published files.

transformers saves no such layers, so they are put together here from its own modules.
"""

import copy

import torch

from tests_extend.harness.hf_models import edit, load, replace_tensors, tokens

AROUND = ("enorm", "hnorm", "eh_proj", "final")
QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def _names(kind, layers):
    """Returns the prefix of each layer, the modules of `AROUND`, and the key in the config."""
    if kind.startswith("qwen"):
        return ["mtp.layers.0."], QWEN, "mtp_num_hidden_layers" if "3_5" in kind else None
    if kind == "nemotron_h":
        prefixes, final = ["mtp.layers.0.", "mtp.layers.1."], "mtp.layers.1.final_layernorm"
    else:
        prefixes, final = [f"model.layers.{layers}."], f"model.layers.{layers}.shared_head.norm"
    return (
        prefixes,
        [*(prefixes[0] + name for name in AROUND[:3]), final],
        "num_nextn_predict_layers",
    )


def _with_separate_experts(layer):
    for name, tensor in layer.state_dict().items():
        block, is_expert, leaf = name.partition(".experts.")
        if not is_expert:
            yield name, tensor
            continue
        leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for number, expert in enumerate(tensor):
            for each, part in zip(leaves, expert.chunk(len(leaves)), strict=True):
                yield f"{block}.experts.{number}.{each}.weight", part


@torch.no_grad()
def add_mtp(folder):
    """Returns its hidden states for `tokens()`, as `[batch, tokens - 1, hidden]`."""
    model = load(folder).eval()
    base, config = model.model, model.config
    prefixes, around, key = _names(config.model_type, len(base.layers))
    layers = copy.deepcopy(base.layers[-len(prefixes) :])
    norm = base.norm_f if config.model_type == "nemotron_h" else base.norm
    enorm, hnorm, final = (copy.deepcopy(norm) for _ in range(3))
    projection = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    modules = torch.nn.ModuleList([enorm, hnorm, projection, final])
    for parameter in (*layers.parameters(), *modules.parameters()):
        parameter += 0.05 * torch.randn_like(parameter)

    added = {f"{name}.weight": each.weight for name, each in zip(around, modules, strict=True)}
    for prefix, layer in zip(prefixes, layers, strict=True):
        added |= {prefix + name: tensor for name, tensor in _with_separate_experts(layer)}
    words = model.get_input_embeddings()
    if prefixes[0].startswith("model."):
        added[f"{prefixes[0]}embed_tokens.weight"] = words.weight
        added[f"{prefixes[0]}shared_head.head.weight"] = model.lm_head.weight
    added = {name: tensor.to(model.dtype).clone() for name, tensor in added.items()}
    replace_tensors(folder, added)
    edit(folder / "config.json", **{key: 1} if key else {})

    hidden, following = base(tokens()).last_hidden_state[:, :-1], words(tokens()[:, 1:])
    hidden = projection(torch.cat([enorm(following), hnorm(hidden)], dim=-1))
    positions = torch.arange(hidden.size(1)).expand(len(hidden), -1)
    rope = getattr(base, "rotary_emb", None)
    for layer in layers:
        hidden = layer(hidden, **{"position_embeddings": rope(hidden, positions)} if rope else {})
    return final(hidden)
