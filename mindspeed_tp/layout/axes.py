"""The names of the axes along which a model is split.

An axis is one size of the model that is split over ranks. All parameters along it take their
shards from the same `Split`. A new kind of layer may add an axis under a name of its own.
"""

#: The query heads of attention.
HEADS = "heads"
#: The width of a dense MLP.
FFN = "ffn"
VOCABULARY = "vocabulary"
#: The number of experts, over the expert-parallel group.
EXPERTS = "experts"
#: The width of one expert, over the experts' own tensor-parallel group.
EXPERT_WIDTH = "expert_width"
SHARED_EXPERT_WIDTH = "shared_expert_width"
#: The outputs of the two down-projections in multi-latent attention.
QUERY_LATENT, KV_LATENT = "query_latent", "kv_latent"
#: The output of the projection in multi-token prediction.
MTP = "mtp_projection"
#: The value heads of Gated DeltaNet, and the heads of Mamba.
GDN_HEADS, MAMBA_HEADS = "gdn_heads", "mamba_heads"
#: The sequence, under sequence parallelism. It changes from call to call, so no layout has it.
TOKENS = "tokens"
#: Placeholders for an axis. `ANY`, as for a layer whose axis is unknown, conflicts with every
#: feature in `refusals.py`. `NONE` conflicts only with the features that need all axes equal.
ANY, NONE = "any", "none"

OF_ATTENTION = frozenset({HEADS, QUERY_LATENT, KV_LATENT})
OF_MIXERS = frozenset({GDN_HEADS, MAMBA_HEADS})
OF_EXPERTS = frozenset({EXPERTS, EXPERT_WIDTH, SHARED_EXPERT_WIDTH})
