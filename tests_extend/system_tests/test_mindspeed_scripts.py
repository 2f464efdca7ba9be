"""Command lines with the flags of MindSpeed's scripts, on small models and indexed data."""

import pytest

from tests_extend.harness import hf_models, indexed_data
from tests_extend.harness.launch_scripts import logged, needs_training, pretrain

pytestmark = [needs_training, pytest.mark.training]

# Weights and steps are large, so that a wrong shard shows. On the device, each rank draws its own.
SHRUNK = """--seq-length 26 --max-position-embeddings 64 --train-iters 3 --init-method-std 0.2
    --lr 1e-3 --use-cpu-initialization --num-workers 0"""
OF_ALL = """--swiglu --normalization RMSNorm --disable-bias-linear --group-query-attention
    --use-rotary-position-embeddings --attention-dropout 0.0 --hidden-dropout 0.0
    --transformer-impl local --sequence-parallel --no-masked-softmax-fusion
    --attention-softmax-in-fp32 --no-gradient-accumulation-fusion --distributed-backend nccl
    --min-lr 1.25e-7 --weight-decay 1e-1 --clip-grad 1.0 --adam-beta1 0.9 --adam-beta2 0.95
    --initial-loss-scale 4096 --no-load-optim --no-load-rng --split 100,0,0 --log-interval 1
    --save-interval 1000 --eval-interval 1000 --tokenizer-type PretrainedFromHF
    --tokenizer-name-or-path {inputs}/model --data-path {inputs}/documents"""
FUSED = "--use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb"
UNTIED = """--untie-embeddings-and-output-weights --lr-decay-style cosine --lr-warmup-fraction 0.01
    --eval-iters 10"""

UNALIGNED_LINEAR = f"""{UNTIED} --unaligned-linear --variable-seq-lengths --use-mcore-models
    --num-layers 8 --num-layers-per-virtual-pipeline-stage 1 --hidden-size 50
    --num-attention-heads 25 --num-query-groups 5 --no-position-embedding
    --make-vocab-size-divisible-by 1 --micro-batch-size 1 --global-batch-size 4
    --use-distributed-optimizer --ckpt-format torch --no-save-optim --no-save-rng"""
LLAMA_3 = f"""{UNTIED} {FUSED} --num-layers 2 --hidden-size 64 --ffn-hidden-size 56
    --num-attention-heads 32 --num-query-groups 8 --position-embedding-type rope --seq-length 24
    --rotary-base 500000 --norm-epsilon 1e-5 --make-vocab-size-divisible-by 13
    --micro-batch-size 2 --global-batch-size 4 --save {{saved}}"""
QWEN_3 = f"""{FUSED} --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec --use-mcore-models
    --num-layers 3 --hidden-size 36 --ffn-hidden-size 53 --num-attention-heads 9 --kv-channels 8
    --num-query-groups 3 --qk-layernorm --position-embedding-type rope --norm-epsilon 1e-6
    --make-vocab-size-divisible-by 1 --padded-vocab-size 112 --micro-batch-size 2
    --global-batch-size 6 --seed 42 --use-distributed-optimizer --log-throughput --eval-iters 0
    --no-shared-storage --handler-name GeneralPretrainHandler --ckpt-format torch
    --enable-hf2mg-convert --model-type-hf qwen3 --exit-on-missing-checkpoint
    --load {{inputs}}/model --save {{saved}}"""
# Else each context-parallel rank would divide by its own count of tokens.
DOCUMENTS = """--reset-attention-mask --reset-position-ids --eod-mask-loss --seq-length 28
    --calculate-per-token-loss"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    sizes = {"vocab_size": 112, "num_hidden_layers": 3, "tie_word_embeddings": True}
    indexed_data.save_tokenizer(hf_models.save_tiny("qwen3", folder / "model", **sizes))
    indexed_data.save_documents(folder / "documents")
    return folder


@pytest.fixture(scope="module")
def train(inputs, tmp_path_factory):
    def run(flags, stock=False, **options):
        saved = tmp_path_factory.mktemp("saved")
        line = f"{SHRUNK} {OF_ALL} {flags}".format(inputs=inputs, saved=saved)
        line = line.replace("--unaligned-linear", "") if stock else f"{line} --use-flash-attn"
        output = pretrain(line, bare=True, indexed=True, CUDA_DEVICE_MAX_CONNECTIONS="1", **options)
        divides = stock or flags.startswith(LLAMA_3)
        assert options.get("code") or ("stock's layers" in output) == divides
        return output

    return run


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "tp", "pp"),
    [(UNALIGNED_LINEAR, 2, 4), (LLAMA_3, 8, 1), (QWEN_3, 2, 1)],
    ids=["unaligned linear", "Llama 3", "Qwen3"],
)
def test_a_script_gives_the_losses_of_tp_1(train, flags, tp, pp):
    expected = logged(train(flags, stock=True, pp=pp))
    assert len(expected) == 3
    assert logged(train(flags, tp=tp, pp=pp)) == pytest.approx(expected, rel=2e-5)
    assert logged(train(f"{flags} --bf16", tp=tp, pp=pp)) == pytest.approx(expected, rel=2e-2)


@pytest.fixture(scope="module")
def under_stocks_matrix(train):
    losses = logged(train(f"{QWEN_3} {DOCUMENTS}", stock=True))
    assert len(losses) == 3
    return losses


@pytest.mark.parametrize(
    ("more", "sizes"),
    [
        ("--num-workers 1", {"tp": 2}),
        pytest.param("--context-parallel-size 2", {"tp": 2, "dp": 2}, marks=pytest.mark.long),
        pytest.param("", {"tp": 2, "pp": 3}, marks=pytest.mark.long),
    ],
    ids=["from a worker", "context parallel", "with a middle stage"],
)
def test_documents_travel_as_lengths(train, under_stocks_matrix, more, sizes):
    output = train(f"{QWEN_3} {DOCUMENTS} {more}", **sizes)
    assert logged(output) == pytest.approx(under_stocks_matrix, rel=2e-5)
    assert output.count("computes the same without MindSpeed's --no-shared-storage") == 1


def test_one_message_has_all_refusals(train):
    flags = QWEN_3.replace("--qk-layernorm", "--geglu --lora-r 8 --no-such-flag")
    output = train(flags, tp=2, code=1)
    for part in ("--geglu: Megatron has no", "--lora-r 8: It belongs", "needs --qk-layernorm"):
        assert part in output
    assert "--no-such-flag: Neither" in output and "unrecognized arguments" not in output
