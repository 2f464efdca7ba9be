"""Every flag of MindSpeed and MindSpeed-LLM that Megatron lacks, and how it is translated.

An entry is a flag without its dashes. `name=` matches any value, and `name=word` only that value.
An entry applies only if the script's own parser does not accept the flag or the value.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mindspeed_tp.mindspeed_flags import experts, layers
from mindspeed_tp.mindspeed_flags.line import Line, Refusal

#: Ignored: these only choose how MindSpeed computes, communicates or logs the same result.
SAME_MATHS = """
    context-parallel-algo= ulysses-degree-in-cp= cp-window-size= use-cp-send-recv-overlap
    use-fused-ring-attention-update megatron-cp-in-bnsd use-ulysses-allgather-kv
    kv-head-repeat-before-uly-alltoall context-parallel-kv-cache-policy=
    context-parallel-cache-interval= attention-mask-type= cp-attention-mask-type=
    attention-mask-on-cpu adaptive-cp-without-coarse adaptive-cp-dynamic-attn-mask
    adaptive-cp-only-reschedule
    use-ascend-mc2 use-mc2 use-ascend-coc coc-mode= coc-parallel-num= coc-fused-kernel tp-2d tp-x=
    tp-y= enable-overlap-ag-with-matmul enable-overlap-matmul-with-rs
    enable-backward-overlap-ag-with-matmul use-nd-matmul nd1-dim1-size= nd2-dim1-size=
    moe-model-type=megatron_moe moe-permutation-async-comm moe-alltoall-overlap-comm
    moe-allgather-overlap-comm moe-fb-overlap moe-bmm-mc2 moe-alltoall-mc2
    moe-hierarchical-alltoallv use-fused-moe-token-permute-and-unpermute
    gemm-gradient-accumulation-fusion use-pipe-experts pipe-experts-multi-data=
    pipe-experts-multi-stream ampipe-degree= ampipe-tp-sp-comm-overlap balanced-moe-experts
    balanced-moe-hot-expert-num= trans-hot-expert-group-num= enable-expert-placement
    expert-placement-freq= enable-fine-grained-expert-placement print-expert-load
    fine-grained-expert-placement-thre= topk-softmax-in-fp32 moe-revert-type-after-topk
    shared-expert-gate-output-dimension=1 mla-fa-without-pad mla-mm-split mla-fa-divide-qk
    mla-up-proj-tp-overlap padded-base-length= shape-order= use-fusion-attn-v2 sparse-mode=0
    sparse-mode=2 sparse-mode=3 next-tockens=0 alibi-fusion-attn-type=0 alibi-fusion-attn-type=2
    square-alibi-mask fill-neg-inf skip-bias-add input-layernorm-in-fp32 rmsnorm-weight-in-fp32
    schedules-method= dualpipev-dw-detach use-nanopipe
    optimize-send-recv-comm optimize-vpp-send-recv-comm optimizer-selection=fused_adamw
    optimizer-selection=fused_torch_adamw param-and-grad-buffer-pad= reset-bucket-group-order
    async-log-allreduce disable-gloo-group hccl-slice-size= hccl-group-buffer=
    hccl-group-buffer-adaptive hccl-ep-group-buffer-adaptive-factor= hccl-op-mode= aiqos aiqos-mode=
    aiqos-schedule= aiqos-enable-roce jit-compile optimization-level= op-cal-tflops
    ai-framework=pytorch enable-share-memory tokenizer-not-use-fast tokenizer-padding-side=
    no-shared-storage
"""

#: Ignored too, but they saved memory, so the job now needs more.
SAVED_MEMORY = """
    reuse-fp32-param swap-optimizer swap-optimizer-times= virtual-optimizer= compress-optimizer
    o2-optimizer o2-gradient recompute-activation-function recompute-activation-function-num-layers=
    recompute-norm recompute-norm-num-layers= recompute-in-bubble recompute-in-advance
    enable-recompute-layers-per-pp-rank swap-attention swap-modules= swap-layer-input smart-swap
    use-nanopipe-swap adaptive-memory-optimization adaptive-recompute-device-size=
    adaptive-recompute-profiling-step= adaptive-recompute-device-swap compress-activation=
    compress-dense= moe-zero-memory= moe-zero-memory-num-layers= moe-adaptive-recompute-activation
    moe-adaptive-recompute-activation-scale= moe-unperm2-mem-optim-swap mla-zero-memory
    recompute-mla-up-proj mla-swap-core-attn-out mtp-mem-efficient-logits loss-compute-mode=
    loss-chunk-size= output-layer-slice-num= enable-zero3 layerzero layerzero-config=
    fsdp2-config-path= use-custom-fsdp keep-fp8-transpose-cache-when-using-custom-fsdp
"""

#: These take several values. Every other `name=` takes one.
TAKE_SEVERAL_WORDS = ("json-keys", "spec", "virtual-optimizer")


class Mapped(NamedTuple):
    names: str
    #: What the flags become, as the docs show it.
    becomes: str
    #: Edits the line or raises `Refusal`. It runs once, before MindSpeed's flags are removed.
    apply: Callable[[Line], None] = lambda line: None


def _renamed(name: str, new: str) -> Mapped:
    def apply(line: Line) -> None:
        words = line.words(name.rstrip("="))
        if new in line and line.words(new) != words:
            raise Refusal(f"It contradicts --{new} {line.text(new)}. Leave one out")
        line.set(new, *words)

    return Mapped(name, f"`--{new}`", apply)


def _replaced(names: str, *flags: str) -> Mapped:
    def apply(line: Line) -> None:
        for flag in flags:
            line.set(*flag.split())

    return Mapped(names, " ".join(f"`--{flag}`" for flag in flags), apply)


def _only_if(names: str, condition: str, holds: Callable[[Line], bool], hint: str) -> Mapped:
    def apply(line: Line) -> None:
        if not holds(line):
            raise Refusal(f"It is accepted only {condition}. {hint}")

    return Mapped(names, f"Nothing, {condition}. Else it is refused: {hint}", apply)


def _hugging_face_tokenizer(line: Line) -> None:
    if not line.words("tokenizer-name-or-path"):
        raise Refusal("Name the tokenizer with --tokenizer-name-or-path")
    line.set("tokenizer-type", "HuggingFaceTokenizer")
    line.set("tokenizer-model", *line.words("tokenizer-name-or-path"))


def _data_is_indexed(line: Line) -> bool:
    """Whether --data-path names indexed datasets, whose prefixes are not files themselves."""
    paths = [path for word in line.words("data-path") for path in word.split(",") if path]
    return not any(Path(path).exists() and not Path(f"{path}.idx").exists() for path in paths)


def _llama3_rope(line: Line) -> None:
    names = ("low-freq-factor", "high-freq-factor", "original-max-position-embeddings")
    if missing := [name for name in names if not line.words(name)]:
        raise Refusal(f"It needs --{missing[0]}")
    line.set("llama3-rope", line.text("rope-scaling-factor", "8"), *map(line.text, names))


def _variable_lengths(line: Line) -> None:
    if "num-experts" not in line:  # Even unused, the default dispatcher refuses this option.
        line.set("moe-token-dispatcher-type", "alltoall")


def _plain_spec(line: Line) -> None:
    if "deepseek_spec" in line.text("spec") and "multi-latent-attention" not in line:
        raise Refusal("Add --multi-latent-attention")
    line.drop("spec")


SPECS = "mindspeed_llm.tasks.models.spec"

#: The translated flags, in the order in which they are applied.
MAPPED = (
    _renamed("multi-head-latent-attention", "multi-latent-attention"),
    _renamed("qk-rope-head-dim=", "qk-pos-emb-head-dim"),
    _renamed("qk-nope-head-dim=", "qk-head-dim"),
    _renamed("moe-intermediate-size=", "moe-ffn-hidden-size"),
    _renamed("n-group=", "moe-router-num-groups"),
    _renamed("topk-group=", "moe-router-group-topk"),
    _renamed("routed-scaling-factor=", "moe-router-topk-scaling-factor"),
    _renamed("shared-expert-gate", "moe-shared-expert-gate"),
    Mapped("partial-rotary-factor=0 partial-rotary-factor=0.0", "Nothing, as in MindSpeed"),
    _renamed("partial-rotary-factor=", "rotary-percent"),
    _renamed("input-embeds-norm", "scale-embedding"),
    _replaced("gelu-tanh", "swiglu", "tanh-gelu"),
    _replaced("position-embedding-type=alibi", "position-embedding-type none", "alibi"),
    _replaced("router-gating-in-fp32", "moe-router-dtype fp32"),
    _replaced("moe-token-dispatcher-type=alltoall_seq", "moe-token-dispatcher-type alltoall"),
    Mapped(
        "sliding-window=",
        "`--window-size N,0`",
        lambda line: line.set("window-size", f"{line.number('sliding-window')},0"),
    ),
    Mapped("rope-scaling-type=llama3", "`--llama3-rope`", _llama3_rope),
    _only_if(
        "low-freq-factor= high-freq-factor= original-max-position-embeddings=",
        "with --rope-scaling-type",
        lambda line: "rope-scaling-type" in line,
        "Leave it out",
    ),
    Mapped(
        "tokenizer-type=PretrainedFromHF",
        "`HuggingFaceTokenizer`, with `--tokenizer-name-or-path` as `--tokenizer-model`",
        _hugging_face_tokenizer,
    ),
    Mapped("tokenizer-name-or-path=", "Nothing, with another type of tokenizer"),
    Mapped(
        f"spec={SPECS}.qwen3_spec spec={SPECS}.bailing_spec spec={SPECS}.deepseek_spec",
        "Megatron's own spec, which has the same layers",
        _plain_spec,
    ),
    Mapped("n-shared-experts=", "`--moe-shared-expert-intermediate-size`", experts.shared_experts),
    Mapped(
        "moe-tp-extend-ep",
        "`--expert-tensor-parallel-size 1`, and TP times the expert-parallel size",
        experts.whole_experts,
    ),
    Mapped(
        "seq-aux",
        "Nothing, as in MindSpeed. Refused where it adds a loss: with the balancing type `none`",
        experts.sequence_loss,
    ),
    Mapped(
        "norm-topk-prob",
        "For `aux_loss`: the softmax after the choice, and no scaling factor",
        experts.normalise_chosen,
    ),
    Mapped(
        "moe-router-load-balancing-type=softmax_topk",
        "`none`, with `--moe-router-pre-softmax` unless `--norm-topk-prob`",
        experts.softmax_topk,
    ),
    Mapped(
        "moe-router-load-balancing-type=pai_megatron_aux_loss",
        "`aux_loss`, with `--moe-router-pre-softmax`",
        experts.pai_aux_loss,
    ),
    Mapped("first-k-dense-replace=", "`--moe-layer-freq`, as a list", layers.dense_layers_first),
    Mapped(
        "noop-layers= num-layer-list= pipeline-num-transformer-layers=",
        "`--pipeline-model-parallel-layout`, and a `--num-layers` without the idle ones",
        layers.stages,
    ),
    Mapped("variable-seq-lengths", "The config's `variable_seq_lengths`", _variable_lengths),
    Mapped("npu-deterministic use-deter-comp", "Deterministic kernels in torch and in HCCL"),
    Mapped(
        "enable-hf2mg-convert model-type-hf= mg-save-dir=",
        "`import-hf` of the folder in `--load`, whose config.json names the family",
    ),
    _only_if(
        "handler-name= workers= json-keys= append-eod split-sentences keep-newlines n-subs= "
        "output-prefix= dataset-impl= cache-dir= overwrite-cache streaming hf-datasets-params=",
        "on data that is already indexed",
        _data_is_indexed,
        "Index it with Megatron's tools/preprocess_data.py, and give the prefix as --data-path",
    ),
    _only_if(
        "pre-tockens=",
        "if it is the whole sequence",
        lambda line: line.number("pre-tockens") >= line.number("seq-length"),
        "For a window, use --window-size",
    ),
    _only_if(
        "add-dense-bias",
        "where all linears have a bias",
        lambda line: "disable-bias-linear" not in line,
        "Leave out either it or --disable-bias-linear",
    ),
    _only_if(
        "moe-train-capacity-factor= noisy-gate-policy= enable-token-rearrange-opt no-use-rts "
        "moe-no-drop moe-dynamic-padding moe-use-sinkhorn expert-interval=",
        "with Megatron's experts, which do not read it",
        lambda line: line.text("moe-model-type") != "deepspeed_moe",
        "Use Megatron's --moe-* flags",
    ),
)

#: The refused flags, by the hint that the user gets.
REFUSED = {
    "DeepSpeed's router is another model. Leave it out for Megatron's experts": "moe-model-type=",
    "Use aux_loss or seq_aux_loss, with --moe-router-num-groups for groups": """
        moe-router-load-balancing-type=group_limited_greedy
        moe-router-load-balancing-type=sparsemixer_topk moe-device-level-aux-loss-coeff=
        moe-comm-aux-loss-coeff= use-global-aux-loss""",
    "Use --moe-router-force-load-balancing": "fix-router",
    "Use --moe-input-jitter-eps": "input-jitter",
    "Megatron's RoPE scaling differs. `import-hf` prints the flags for YaRN and linear scaling": """
        rope-scaling-type= rope-scaling-beta-fast= rope-scaling-beta-slow= beta-fast= beta-slow=
        yarn-scaling-factor= rope-scaling-mscale= rope-scaling-mscale-all-dim=
        rope-scaling-original-max-position-embeddings= longrope-freqs-type= long-factor=
        short-factor= long-mscale= short-mscale= dynamic-factor=""",
    "Use --rotary-percent 0.5 --rotary-interleaved": "use-glm-rope",
    "Use --apply-layernorm-1p, whose weights start at 0": "add-rmsnorm-offset",
    "Use --window-size, and --window-attn-skip-freq for some layers": """
        interleave-sliding-window= sparse-mode= next-tockens=""",
    "Use --alibi, which has the usual slopes": "alibi-fusion-attn-type= alibi-diagonal-opposite",
    "Give the model your mask as attention_mask": """
        fix-sub-seq-length= adaptive-cp-manually-set-mask-list""",
    "For Gemma's layers, use the flags that `import-hf` prints": """
        post-norm query-pre-attn-scalar= output-logit-softcapping=""",
    "Megatron has no such layer, so train this model with MindSpeed-LLM": """
        spec= mtp-spec= no-post-layer-norm geglu fc-type= add-output-layer-bias scale-depth=
        scale-emb= dim-model-base= embedding-multiplier-scale= output-multiplier-scale=
        cla-share-factor= share-kvstates swiglu-limit= use-triton-swiglu-limit num-zero-experts=
        n-hash-layers= shared-expert-gate-output-dimension= moe-router-score-function=sqrtsoftplus
        enable-mla-scale-q-lora enable-mla-scale-kv-lora enable-mhc hc-mult= hc-sinkhorn-iters=
        hc-eps= use-triton-mhc use-fused-mhc position-embedding-type=deepseek4 o-groups=
        o-lora-rank= sliding-window-size= kv-compress compress-ratios= compress-rope-theta=
        rope-theta= rope-factor= original-seq-len= max-batch-size=""",
    "For sparse or linear attention, see Megatron's --experimental-attention-variant": """
        enable-dsa-indexer init-norm-weight-in-fp32 index-n-heads= index-head-dim= index-topk=
        index-topk-freq= index-topk-pattern= index-skip-topk-offset= index-share-for-mtp-iteration
        indexer-loss-coeff= indexer-qk-quant-scheme= scale-fmt= apply-rope-no-in-complex
        no-use-sparse-c8-indexer use-sparse-flash-attn enable-mla-absorb use-dsa-absorb
        use-fused-lightning-indexer use-fused-lightning-indexer-loss
        use-fused-lightning-indexer-kl-loss use-fused-sparse-flash-attention
        full-attention-interval= no-enable-linear-qkv use-triton-gdn use-naive-l2norm mamba-d-ssm=
        mamba-chunk-size= mamba-d-conv= mamba-expand=""",
    "A newer megatron-core has it": """
        experimental-attention-variant= linear-key-head-dim= linear-num-key-heads=
        linear-num-value-heads= linear-value-head-dim= apply-wd-to-qk-layernorm muon-momentum=
        muon-no-split-qkv muon-nesterov muon-scale-mode= muon-fp32-matmul-prec=
        muon-coefficient-type= muon-num-ns-steps= muon-tp-mode= muon-extra-scale-factor=
        muon-scalar-optimizer= optimizer=muon""",
    "There is no moving average of the weights. Leave it out, for plain AdamW": """
        optimizer-selection= ema-decay= use-ema""",
    "Leave it out, for Megatron's GPTModel": "use-legacy-models",
    "Ascend's low-precision formats are not supported. Train in bf16": """
        fp8-format=hif8 fp8-recipe=mxfp8-32x32 fp8-recipe=groupwise moe-router-dtype=fp8
        no-use-gmm-fp8 te-comparison-with-cpu te-comparison-with-bf16 te-gmm-mode=
        fp8-reuse-quantized-weight quant-states= quant-grads qat-scheme= qat-quant-block-size=
        qad-enable no-qad-enable qad-teacher-load= kl-temperature= kl-loss-weight=
        kl-loss-reduction=""",
    "Run `mindspeed-tp export-hf` on the checkpoint": """
        enable-mg2hf-convert only-convert-last-checkpoint hf-save-dir= hf-cfg-dir=
        save-layer-by-layer save-lora-to-hf""",
    "Use --dist-ckpt-strictness": "load-checkpoint-loosely",
    "Use --tokenizer-type TikTokenizer, or a Hugging Face tokenizer": """
        tokenizer-type=MagistralTokenizer""",
    "Use --padded-vocab-size": "pad-vocab-size-to=",
    "Use --profile --use-pytorch-profiler": """
        profile-level= profile-with-cpu profile-with-stack profile-with-memory
        profile-record-shapes profile-save-path= profile-export-type= profile-data-simplification
        npu-datadump""",
    "Give the sizes yourself. `mindspeed-tp plan` compares TP sizes": """
        auto-settings auto-settings-work-dir= auto-settings-ranks= auto-settings-log-level=
        auto-settings-type= auto-parallel target-nnodes= nnodes= nproc-per-node= node-rank=
        master-addr= master-port= prof-file= automated-pipeline automated-pipeline-perf
        save-memory-ratio= recompute-module-list= recompute-type= optimized-mbs-list= mbs-idx=
        pp-schedule-list= optimized-mbs-mode""",
    "A failed job is not repaired in place. Leave it out, and restart from --save": """
        enable-high-availability enable-hbmfault-repair enable-worker-reboot
        distributed-optimizer-no-replica enable-elastic-training ttp-enabled ttp-server-ip=
        ttp-server-port= ttp-dump-dir= ttp-max-dump-ckpt-to-keep= ttp-save-optimizer
        ttp-save-rng ttp-dump-timeout-seconds= ttp-wait-dump-file-timeout=
        ttp-heartbeat-interval-ms= ttp-heartbeat-timeout-ms= ttp-max-missed-count=""",
    "It belongs to MindSpeed-LLM's fine-tuning. Use ms-swift or verl instead": """
        stage= is-instruction-dataset full-shuffle-instruction-dataset no-cut-token cut-max-seqlen
        dataset-additional-keys= no-pad-to-seq-lengths no-shuffle neat-pack pack padded-samples
        pad-to-multiple-of= prompt-type= prompt-type-path= enable-thinking= reasoning-effort=
        drop-thinking= datasets= dataset-dir= interleave-probs= mix-strategy= max-samples=
        map-keys= script-data-dir= reward-tokens= merge-group-keys= dpo-loss-type= dpo-beta=
        dpo-label-smoothing= pref-ftx= is-pairwise-dataset ref-model= refer-model-iter=
        lora-target-modules= lora-load= lora-r= lora-alpha= lora-modules-to-save=
        lora-register-forward-hook= lora-fusion lora-ckpt-filter lu-lora-final-layer-index=
        lu-lora-lr= lu-lora-lr-ratio=""",
    "Use --wandb-project": "use-wandb",
    "To generate or evaluate, run `mindspeed-tp export-hf` and use transformers": """
        task= task-data-path= evaluation-batch-size= greedy instruction-template= no-chat-template
        eval-language= max-eval-samples= broadcast alternative-prompt origin-postprocess
        chain-of-thought top-p= top-k= temperature= max-length= max-new-tokens= hf-chat-template
        add-eos-token= use-kv-cache history-turns=""",
    "Only MindSpeed has it. Leave it out, or keep using MindSpeed": """
        ai-framework= additional-config= dist-train use-multiparameter-pipeline-model-parallel
        layerwise-disaggregated-training use-batch-invariant-ops
        use-flash-attn-npu-batch-invariant""",
}
