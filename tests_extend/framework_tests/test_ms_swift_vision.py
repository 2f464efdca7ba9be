"""ms-swift's models that see pictures, Qwen3.5 among them, beside the same command on one rank."""

from functools import cache

import pytest
import torch

from tests_extend.commons import assert_close
from tests_extend.framework_tests import models
from tests_extend.framework_tests.swift_jobs import sft, write_chats
from tests_extend.framework_tests.test_ms_swift import BRIEF, LORA, PADDED, layers_and_logits
from tests_extend.harness.ranks import run_on

pytestmark = pytest.mark.vision
IMPORTED_ONCE = ["swift.megatron.pipelines.train.rlhf", "swift.megatron.pipelines.export"]
QWEN3_5, PACKED = "qwen3.5 with pictures", {"packing": True, "max_length": 171}


@pytest.fixture(scope="module")
def train(tiny, tmp_path_factory):
    from PIL import Image

    data = tmp_path_factory.mktemp("data")
    for n in range(2):
        pixels = torch.randint(256, (64, 64 + 32 * n, 3), generator=torch.manual_seed(n))
        Image.fromarray(pixels.byte().numpy()).save(data / f"{n}.png")
    chats = write_chats(data / "chats.jsonl", "<image>", images=lambda n: [f"{data}/{n % 2}.png"])

    @cache
    def train(kind, **options):
        folder, template = tmp_path_factory.mktemp("run"), models.KINDS[kind][0]
        return folder, *sft(folder, model=tiny(kind), dataset=chats, template=template, **options)

    return train


def test_nemotron_h(tiny, tmp_path):
    """It sees no pictures, but needs this cell's Megatron."""
    chats = write_chats(tmp_path / "chats.jsonl")
    options = {"model": tiny("nemotron_h"), "dataset": chats, "no_save_optim": True} | PADDED
    (expected_logits, expected), (logits, steps) = (
        sft(tmp_path / str(tp), tp, **options) for tp in (1, 3)
    )
    models.assert_same_steps(steps, expected)
    assert_close(logits, expected_logits)
    exported = (models.weights_in(tmp_path / f"{tp}/checkpoint-3") for tp in (3, 1))
    models.assert_same_weights(*exported, 2e-5)


def test_qwen3_5_gives_transformers_logits(tiny):
    for _, logits in run_on(3, layers_and_logits, tiny(QWEN3_5)):
        assert_close(logits, models.logits_of(tiny(QWEN3_5))[:, :12])


def test_qwen3_5_with_packing_context_parallelism_and_lora(train):
    # Where a gradient is nearly zero, Adam multiplies its rounding error by lr / eps.
    options = PACKED | LORA | {"adam_eps": 1e-3}
    one, _, expected = train(QWEN3_5, **options)
    folder, _, steps = train(QWEN3_5, tp=3, cp=2, **options)
    models.assert_same_steps(steps, expected)
    assert_close(*(models.logits_of(each / "checkpoint-3-merged") for each in (folder, one)))


@pytest.mark.parametrize("kind", ["qwen2.5 vl", "qwen3 vl"])
def test_training_with_pictures(train, kind):
    options = PACKED | BRIEF | {"freeze_vit": False, "freeze_aligner": False}
    models.assert_same_steps(train(kind, tp=3, **options)[2], train(kind, **options)[2])
