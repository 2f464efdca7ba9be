import json
import sys

import pytest

from mindspeed_tp.cli import main
from tests_extend.harness.programs import python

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

GPT_FLAGS = "--num-layers 2 --hidden-size 768 --num-attention-heads 12 --vocab-size 32000"


@pytest.fixture(autouse=True)
def not_forced(monkeypatch):
    monkeypatch.delenv("MINDSPEED_TP_FORCE", raising=False)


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
    assert [entry["tp"] for entry in result["plans"]] == [11, 12, 13, 14]
    assert result["more_ranks_than_heads"] == [13, 14]
    assert [rank["heads"][0] for rank in result["plans"][-1]["ranks"]] == [
        0,
        0,
        1,
        1,
        *range(2, 12),
    ]


def test_a_range_ends_where_the_model_cannot_be_split(saved, report):
    tiny = {"hidden_size": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    result = report(saved(QWEN | tiny), "--tp=2-1024")
    assert [entry["tp"] for entry in result["plans"]] == [2, 3, 4]
    assert result["left_out"].startswith("TP 5 and above are left out. Cannot split 2 attention")


def test_sharing_follows_the_device_the_sizes_and_the_variable(saved, report, monkeypatch):
    def planned(*flags):
        (entry,) = report(saved(QWEN), "--tp=8", *flags)["plans"]
        uses = entry["sharing"]
        assert entry["device_use"] == uses[f"device_use_{'with' if uses['on'] else 'without'}"]
        return uses["on"], sum(rank["sent_bytes"]["attention"] for rank in entry["ranks"])

    monkeypatch.delenv("MINDSPEED_TP_DEVICE", raising=False)
    alone, shared = planned(), planned("--device=cpu")
    assert (alone[0], shared[0]) == (False, True) and shared[1] > alone[1]
    assert not planned("--seq-length=131072")[0]  # No GPU's cost has been measured.
    monkeypatch.setenv("MINDSPEED_TP_SHARE", "700,3e10,0,0")
    assert planned() == alone
    assert (
        planned("--seq-length=32768")[0]
        and planned("--seq-length=16384", "--micro-batch-size=64")[0]
    )
    monkeypatch.setenv("MINDSPEED_TP_SHARE", "1")
    assert planned() == shared
    monkeypatch.setenv("MINDSPEED_TP_SHARE", "0")
    assert planned("--device=cpu") == alone


QWEN3_MOE = QWEN | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8}
QWEN3_MOE |= {"moe_intermediate_size": 768, "mlp_only_layers": [0]}
MOE_FLAGS = "--num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-layer-freq"


def test_128_experts_on_6_ranks(saved, report, capsys):
    groups = "--tp=6", "--ep=6", "--etp=1"
    result = report(saved(QWEN3_MOE), *groups)
    assert result == report(*f"{QWEN_FLAGS} {MOE_FLAGS} ([0]+27*[1])".split(), *groups)
    (entry,) = result["plans"]
    assert [rank["experts"][0] for rank in entry["ranks"]] == [0, 22, 44, 65, 86, 107]
    assert sum(rank["parameters"] for rank in entry["ranks"]) == result["model"]["parameters"]
    assert main(["plan", saved(QWEN3_MOE), *groups]) == 0
    assert "107-127 (21)" in capsys.readouterr().out


def test_experts_that_span_data_parallel_replicas(saved, report):
    result = report(saved(QWEN3_MOE), "--tp=2", "--ep=3")
    ranks = result["plans"][0]["ranks"]
    assert [rank["experts"][0] for rank in ranks] == [0, 0, 43, 43, 86, 86]
    assert [rank["expert_ffn"][0] for rank in ranks] == [0, 384] * 3
    assert sum(rank["parameters"] for rank in ranks) == result["model"]["parameters"]


@pytest.mark.parametrize(("pattern", "layers"), [("3", 10), ("[0,1]*14", 14), ("[0]*28", 0)])
def test_layers_with_experts(report, pattern, layers):
    model = report(*f"{QWEN_FLAGS} {MOE_FLAGS} {pattern}".split())["model"]
    assert model.get("experts", {"layers": 0})["layers"] == layers


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"intermediate_size": None}, [], "lacks intermediate_size"),
        ({"hidden_size": "wide"}, [], "hidden_size in"),
        ({"num_experts": 8}, [], "num_experts"),
        ({"hidden_size": "3584"}, [], "without quotes"),
        ({"hidden_size": 3584.5}, [], "3584.5"),
        ({"hidden_size": float("inf")}, [], "Infinity"),
        ({"hidden_size": float("nan")}, [], "NaN"),
        ({"hidden_size": 7}, [], "28 heads, but a hidden size of only 7"),
        ({"tie_word_embeddings": "false"}, [], "true or false"),
        ({"model_type": "smollm3", "tie_word_embeddings": None}, [], "true or false"),
        ({"model_type": "gpt2", "n_embd": 64}, [], "n_embd=64 and hidden_size=3584"),
        ({"per_layer_config": {"1": {"head_dim": 8}}}, [], "per_layer_config"),
        ({"model_type": "mpt", "expansion_ratio": 2}, [], "expansion_ratio"),
        ({"model_type": "mpt", "attn_config": {"attn_type": "multiquery"}}, [], "attn_type"),
        ({"model_type": "lfm2", "full_attn_idxs": [0]}, [], "conv.weight (model_type lfm2)"),
        ({"model_type": "olmo", "num_hidden_layers": 10**7}, [], "limit of 10,000"),
        ({"model_type": "new", "moe_k": 6}, [], "experts (moe_k)"),
        ({"model_type": "new", "layer_types": ["conv"]}, [], "conv among its layer_types"),
        ({"model_type": "new", "attn_output_gate": True}, [], "gated attention"),
        ({"model_type": "vl", "text_config": {"model_type": "rwkv"}}, [], "model_type rwkv"),
        ({"num_attention_heads": 10**6}, [], "1,000,000, above mindspeed-tp's limit of 1,024"),
        ({"num_hidden_layers": 10**7}, [], "10,000,000, above mindspeed-tp's limit of 10,000"),
        ({"vocab_size": 10**400}, [], "limit of 4,294,967,296"),
        ({}, ["--tp=1-1000000000"], "--tp is 1,000,000,000, above mindspeed-tp's limit of 1,024"),
        ({}, [f"--seq-length={10**20}"], "--seq-length is"),
        ({"num_attention_heads": 1024}, ["--tp=1-200"], "20,100 ranks in all"),
        ({}, ["--swiglu"], "(--swiglu), not both"),
        ({"intermediate_size": 28}, ["--tp=29"], "at most 28"),
        (QWEN3_MOE, ["--ep=129"], "at most 128"),
        (QWEN3_MOE | {"mlp_only_layers": "0"}, [], "a list of layer numbers"),
        ({}, ["--hidden-size=8"], "not both"),
        ({}, ["--plot=/no/such/folder/plan.png"], "plan.png"),
    ],
)
def test_bad_input_is_named(saved, capsys, change, flags, message):
    assert main(["plan", saved(QWEN | change), *flags]) == 2
    assert message in capsys.readouterr().err


def test_line_ends_floats_nulls_and_repeats_change_nothing(saved, report, tmp_path):
    expected = report(saved(QWEN))
    loose = QWEN | {"hidden_size": 3584.0, "head_dim": None, "tie_word_embeddings": None}
    text = json.dumps(loose, indent=2).replace("{", '{"vocab_size": 152064,')
    (tmp_path / "config.json").write_text(text, newline="\r\n")
    assert report(str(tmp_path)) == expected


def test_an_unknown_type_is_planned_with_its_assumptions(saved, report, capsys):
    config = {key: QWEN[key] for key in QWEN.keys() - {"tie_word_embeddings"}}
    assumed = report(saved(config | {"model_type": "newer"}))["assumed"]
    assert assumed == [
        "Every layer is ordinary attention and a gated MLP of three matrices: "
        "plan does not know model_type newer.",
        "There are no other matrices, such as learned position embeddings.",
        "The head size is 128, the hidden size over the heads.",
        "The output layer is not tied to the embedding.",
    ]
    assert main(["plan", saved(config | {"model_type": "newer"})]) == 0
    assert "\n  - ".join(["Assumed", *assumed]) in capsys.readouterr().out
    assert "no model_type" in report(saved(config | {"model_type": None}))["assumed"][0]
    assert (
        "auto_map" in report(saved(config | {"auto_map": {"AutoModel": "own.Model"}}))["assumed"][0]
    )
    assert report(saved(config))["assumed"] == []


def test_flags_that_divide_keep_stocks_layers_and_pad_the_vocabulary(report):
    result = report(*GPT_FLAGS.split(), "--tp=3")
    (entry,) = result["plans"]
    assert (entry["divides"], entry["layers"]) == (True, "stock")
    rows = [rank["vocabulary"] for rank in entry["ranks"]]
    assert rows == [[0, 10752], [10752, 21504], [21504, 32256]]
    assert {rank["parameters"] for rank in entry["ranks"]} == {(24 * 768 + 32256) * 768 // 3}
    assert "Transformer Engine is installed" in result["assumed"][0]


def test_an_option_that_only_changes_speed_is_replaced(report):
    flex = "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep"
    flags = f"{GPT_FLAGS} --num-experts 8 {flex} --cuda-graph-impl none --tp 2".split()
    assert report(*flags)["plans"][0]["replaced"] == []
    (line,) = report(*flags, "--ep=3")["plans"][0]["replaced"]
    assert "moe_token_dispatcher_type='alltoall'" in line and "expert-parallel size 3" in line
    (line,) = report(*GPT_FLAGS.split(), "--enable-cuda-graph", "--tp=5")["plans"][0]["replaced"]
    assert "cuda_graph_impl='none'" in line


def test_latent_experts_are_counted_at_their_own_width(report):
    flags = f"{GPT_FLAGS} --num-experts 8 --moe-ffn-hidden-size 50 --tp 3 --ep 2".split()
    plain, latent = report(*flags), report(*flags, "--moe-latent-size=64")
    hidden, layers = plain["model"]["hidden"], plain["model"]["layers"]
    added = layers * (2 * hidden * 64 - 8 * 2 * 50 * (hidden - 64))
    assert latent["model"]["parameters"] == plain["model"]["parameters"] + added
    sent = [each["plans"][0]["ranks"][0]["sent_bytes"]["experts"] for each in (plain, latent)]
    assert sent[1] / sent[0] == pytest.approx(64 / hidden)


def test_the_decoders_sequence_decides_the_layers(report):
    flags = f"{GPT_FLAGS} --tp 2 --sequence-parallel --seq-length 577".split()
    assert report(*flags)["plans"][0]["layers"] == "unaligned"
    assert report(*flags, "--decoder-seq-length=1024")["plans"][0]["layers"] == "stock"


def test_forcing_applies_to_a_config_too(saved, report, monkeypatch):
    def reasons(*flags):
        return report(saved(QWEN), "--tp=2", *flags)["plans"][0]["unaligned_because"]

    assert (reasons(), reasons("--unaligned-linear")) == ([], ["--unaligned-linear"])
    monkeypatch.setenv("MINDSPEED_TP_FORCE", "1")
    assert reasons() == ["MINDSPEED_TP_FORCE=1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-experts 2 --moe-router-topk 4", "routed to 4 of 2 experts"),
        ("--tp 5 --test-mode --use-megatron-fsdp", "2 settings are refused"),
        ("--tp 5 --fp4-format e2m1", "(fp4='e2m1')"),
        ("--tp 13 --softmax-type learnable", "sinks on more ranks than heads"),
        ("--num-experts 8 --moe-layer-freq [1]*3", "for each of the 2 layers"),
        ("--num-experts 8 --moe-layer-freq exit(7)", "is 'exit(7)'"),
        ("--mtp-use-repeated-layer", "--mtp-use-repeated-layer adds"),
        ("--spec my.mamba_layer_specs mamba_stack_spec", "--spec adds recurrent layers"),
        ("--hybrid-attention-ratio 0.1", "layers that differ"),
        ("--linear-attention-type gated_delta_net", "another kind of attention"),
        ("--no-pad-vocab-size", "--padded-vocab-size"),
        ("--hidden-size 770", "Add --kv-channels"),
        ("--num-attention-heads 1000000", "limit of 1,024"),
        ("--num-layers 10000000", "limit of 10,000"),
        (f"--hidden-size {12 * 10**20}", "limit of 4,294,967,296"),
    ],
)
def test_bad_flags_are_named(capsys, flags, message):
    assert main(["plan", *GPT_FLAGS.split(), *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag",
    ["--spec local", "--spec my.module spec", "--use-checkpoint-args", "--vocab-extra-ids 9"],
)
def test_a_flag_that_need_not_change_the_count_is_an_assumption(report, flag):
    result = report(*GPT_FLAGS.split(), *flag.split())
    assert flag.split()[0] in result["assumed"].pop(0)
    assert result == report(*GPT_FLAGS.split())


def test_a_padded_size_settles_the_vocabulary(report):
    flags = [*GPT_FLAGS.split(), "--padded-vocab-size=32001"]
    assert report(*flags, "--no-pad-vocab-size") == report(*flags)


def test_a_flag_that_is_set_to_0_is_off(report):
    assert report(*GPT_FLAGS.split(), "--mtp-num-layers=0") == report(*GPT_FLAGS.split())


def test_thousands_of_digits_are_refused_briefly(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--tp", "9" * 5000])
    assert "5000 characters are too many" in capsys.readouterr().err


def test_it_needs_no_torch_and_draws(saved, tmp_path):
    picture = tmp_path / "plan.png"
    output = python(f"""
        import sys
        from mindspeed_tp.cli import main
        assert main(["plan", {saved(QWEN)!r}, "--plot", {str(picture)!r}]) == 0
        assert not {{"torch", "transformers"}} & set(sys.modules)
    """)
    assert "50% (TP 4)" in output
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN | {"model_type": "qwen3"}, "leaves out head_dim, and finding its default needs"),
        (QWEN | {"model_type": "olmo"}, "Planning model_type olmo needs"),
    ],
)
def test_without_transformers_it_says_what_needs_it(saved, capsys, monkeypatch, config, message):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["plan", saved(config)]) == 2
    assert f"{message} transformers. Install it" in capsys.readouterr().err


def test_a_ranks_vocabulary_begins_at_rank_x_width(saved, report):
    (entry,) = report(saved(QWEN), "--tp", "7")["plans"]
    assert [rank["vocabulary"][0] for rank in entry["ranks"]] == [n * 21728 for n in range(7)]


def test_a_plot_never_replaces_the_config(saved, tmp_path, capsys):
    folder = saved(QWEN)
    (tmp_path / "plan.png").symlink_to("config.json")
    assert main(["plan", folder, "--plot", str(tmp_path / "plan.png")]) == 2
    assert "is the model's config" in capsys.readouterr().err
    assert json.loads((tmp_path / "config.json").read_text()) == QWEN


@pytest.mark.parametrize("form", ["{}\r", "{}\xa0", "\ufeff{}", " {}\t"])
def test_white_space_around_words_changes_nothing(report, form):
    words = f"{QWEN_FLAGS} --max-position-embeddings 64 --position-embedding-type learned_absolute"
    expected = report(*words.split())
    assert report(*words.replace("--swiglu", "").split(), form.format("--swiglu")) == expected
    assert report(*map(form.format, words.split())) == expected


def test_flags_after_a_launchers_double_dash_are_read(report):
    assert report("srun", "--", *QWEN_FLAGS.split()) == report(*QWEN_FLAGS.split())


@pytest.mark.parametrize(
    "words",
    [
        *(
            [f"--swiglu{after}"]
            for after in ('"', "'", "\\", ",", "\u200b", "\xa0--bf16", "--bf16")
        ),
        *([f"{dashes}swiglu"] for dashes in ('"--', "\u201c--", "-", "\u2014", "\u2212\u2212")),
        ["--SwiGLU"],
        ["--bf16 --swiglu"],
        ["--lr", "1e-4\xa0--swiglu"],
        ["--optimizer=adam\xa0--swiglu"],
        ["--spec", "local", "'--swiglu'"],
        ["--ffn_hidden_size=64"],
    ],
    ids=ascii,
)
def test_a_mangled_flag_is_named(capsys, words):
    assert main(["plan", *GPT_FLAGS.split(), *words]) == 2
    assert f"{words[-1]!a} looks like --" in capsys.readouterr().err


def test_skipped_words_are_named(capsys):
    others = "--swilgu --lr 1e-4 --save runs/gpt--swiglu --wandb-exp-name gpt-swiglu --seed\u200b"
    assert main(["plan", *GPT_FLAGS.split(), *others.split()]) == 0
    named = capsys.readouterr().err.split()
    assert set(ascii(others)[1:-1].split()) - set(named) == {"1e-4"}


def test_a_name_in_quotes_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["plan", *GPT_FLAGS.split(), "--position-embedding-type", '"learned_absolute"'])
    assert "invalid choice" in capsys.readouterr().err


@pytest.mark.parametrize(("heads", "tp"), [(1000, 1024), (9, 2)])
@pytest.mark.parametrize("width", [64, 2**32])
def test_sizes_at_the_limits_are_planned(report, heads, tp, width):
    flags = f"""--num-layers 2 --num-attention-heads {heads} --tp {tp} --vocab-size 32000
        --hidden-size {width} --kv-channels {width} --ffn-hidden-size {32 * tp}
        --seq-length {2**32}"""
    (entry,) = report(*flags.split())["plans"]
    assert entry["sharing"]["device_use_with"] == pytest.approx(1, abs=0.1)
