"""What to train, and on which ranks."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
FP16 = {"fp16": True, "params_dtype": torch.float16}
MOE = LLAMA | {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 19,
    "moe_token_dispatcher_type": "alltoall",
    "moe_aux_loss_coeff": 0.5,  # large, so that a wrong count of tokens shows
    "moe_z_loss_coeff": 0.1,
}
MLA = {
    "multi_latent_attention": True,
    "q_lora_rank": 11,
    "kv_lora_rank": 9,
    "qk_head_dim": 6,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 5,
    "qk_layernorm": True,
    "original_max_position_embeddings": 8,
}
FULL_RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


@dataclass(frozen=True)
class Case:
    """A model and its data. By default nothing about it divides by 2, 3, 4 or 8."""

    heads: int = 9
    groups: int = 3
    hidden: int = 37
    head_size: int = 8
    ffn: int = 53
    vocabulary: int = 101
    layers: int = 2
    #: One microbatch of each length makes a step.
    lengths: tuple = (13,)
    batch: int = 2
    steps: int = 3
    mask: str | None = None
    #: The name of the `AttnMaskType` in a GPT's spec.
    mask_type: str = "causal"
    #: What a user does to the model: a `user_programs.Program`.
    program: object = None
    #: Freezes all parameters but those whose name in the one-rank model contains this.
    frozen: str | None = None
    #: Draws each weight from its name, because stock's own draws depend on the pipeline size.
    named_weights: bool = False
    #: Cuts each microbatch into documents: "packed", "padded" (packed with gaps) or "apart".
    documents: str | None = None
    #: For each microbatch of one row, its documents as `(tokens, slot)`. The slots fill its length.
    #: They are packed, unless `documents` is "apart".
    packs: tuple = ()
    #: A user's loss that takes a shard's first token as rank x width: "outside" or in a "subclass".
    own_loss: str | None = None
    te_spec: bool = False
    #: "gpt", "bert", "t5", whose encoder gets another length, one of `other_models`, or a function.
    kind: object = "gpt"
    #: Tells a mixture of experts that the last tokens of each row are padding.
    padding_mask: bool = False
    #: The TP size on whose ranks' rows the oracle drops, balances and pads routes, one by one.
    routed_on: int | None = None
    config: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)

    def but(self, **changes):
        for name in ("config", "model", "optimizer"):
            changes[name] = getattr(self, name) | changes.get(name, {})
        return replace(self, **changes)


EVEN = Case(heads=8, groups=4, hidden=32, ffn=48, vocabulary=96, lengths=(12,))


@dataclass(frozen=True)
class Parallel:
    tp: int = 1
    dp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int | None = None
    #: Model chunks per pipeline stage.
    chunks: int | None = None
    sequence: bool = False
    stock: bool = False
    ddp: dict = field(default_factory=dict)
    #: Whether a mixer finds stand-ins for its kernels. Stock always does.
    kernels: bool = False
    #: The config's options that change only speed or memory. The oracle runs without them.
    config: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)

    @property
    def world_size(self):
        return self.tp * self.dp * self.pp * self.cp
