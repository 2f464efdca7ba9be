import json

import pytest

from mindspeed_tp.cli import main
from tests_extend.programs import python

QWEN = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}
QWEN_FLAGS = """--lr 1e-4 --num-layers 28 --hidden-size 3584 --num-attention-heads 28 --bf16
    --group-query-attention --num-query-groups 4 --ffn-hidden-size 18944 --swiglu --seed 7
    --vocab-size 152064 --untie-embeddings-and-output-weights --tensor-model-parallel-size 8"""


@pytest.fixture
def saved(tmp_path):
    def save(config, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding)
        return str(tmp_path)

    return save


@pytest.fixture
def report(capsys):
    def plan(*arguments):
        assert main(["plan", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_qwen_on_eight_ranks(saved, report):
    (entry,) = report(saved(QWEN), "--tp", "8")["plans"]
    assert (entry["padded"]["heads"], entry["padded"]["groups"]) == (32, 4)
    assert entry["largest_dividing"] == {"tp": 4, "device_use": 0.5}
    # The published 7,615,616,512 parameters, less biases and norms.
    vectors = 28 * (4608 + 2 * 3584) + 3584
    assert sum(rank["parameters"] for rank in entry["ranks"]) == 7_615_616_512 - vectors
    assert [rank["kv_groups"] for rank in entry["ranks"]] == [[], [0], [], [1], [], [2], [], [3]]


def test_all_forms_of_one_model_agree(saved, report):
    expected = report(saved(QWEN), "--tp", "8")
    assert report(*QWEN_FLAGS.split()) == expected
    assert report(saved(QWEN, "utf-8-sig") + "/config.json", "--tp=8") == expected
    assert report(saved(QWEN, "utf-16"), "--tp=8") == expected
    assert report(saved({"model_type": "vl", "text_config": QWEN}), "--tp=8") == expected


def test_gpt2s_names_and_a_range_beyond_the_heads(saved, report):
    config = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None, "vocab_size": 50257}
    result = report(saved(config), "--tp", "11-14")
    assert (result["model"]["ffn"], result["model"]["gated"], result["model"]["tied"]) == (
        3072,
        False,
        True,
    )
    assert [entry["tp"] for entry in result["plans"]] == [11, 12]
    assert result["more_ranks_than_heads"] == [13, 14]


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"intermediate_size": None}, [], "lacks intermediate_size"),
        ({"hidden_size": "wide"}, [], "hidden_size in"),
        ({"num_experts": 8}, [], "num_experts"),
        ({}, ["--tp=29"], "at most 28"),
        ({}, ["--jsn"], "--jsn"),
        ({}, ["--hidden-size=8"], "not both"),
        ({}, ["--plot=/no/such/folder/plan.png"], "plan.png"),
    ],
)
def test_bad_input_is_named(saved, capsys, change, flags, message):
    assert main(["plan", saved(QWEN | change), *flags]) == 2
    assert message in capsys.readouterr().err


def test_it_needs_no_torch_and_draws(saved, tmp_path):
    picture = tmp_path / "plan.png"
    output = python(f"""
        import sys
        from mindspeed_tp.cli import main
        assert main(["plan", {saved(QWEN)!r}, "--plot", {str(picture)!r}]) == 0
        assert "torch" not in sys.modules
    """)
    assert "50% (TP 4)" in output
    assert picture.read_bytes().startswith(b"\x89PNG")
