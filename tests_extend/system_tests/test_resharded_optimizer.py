"""Stock's default optimizer format, which is per rank, resumes in another layout."""

import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from mindspeed_tp.checkpoint.torch_dist import read_chunk, read_metadata
from tests_extend.harness.cases import BF16, EVEN, LLAMA, MLA, MOE, Case, Parallel
from tests_extend.harness.ranks import run_on
from tests_extend.system_tests.test_checkpoints import (
    AS_TRAINING_SAVES,
    BUCKETS,
    GATED,
    PER_RANK,
    RESHARDABLE,
    SHARDED,
    TIED,
    leg,
    refused_load,
    stop_and_resume,
)

pytestmark = pytest.mark.parity
RUN = {"lengths": (12, 12), "steps": 4, "named_weights": True}
DIVIDING = EVEN.but(**RUN, config=LLAMA | {"qk_layernorm": True})
EXPERTS = DIVIDING.but(config=MOE | {"moe_ffn_hidden_size": 20, "moe_aux_loss_coeff": 0.0})
GROUPED = EXPERTS.but(te_spec=True, config={"moe_layer_freq": [0, 1]})


def sharded(tp=1, ddp=SHARDED, **sizes):
    return Parallel(tp, sequence=tp > 1, ddp=ddp, **sizes)


MOVES = {
    "stock's layers to ours": (DIVIDING, sharded(4), sharded(3)),
    "TE's spec": (DIVIDING.but(te_spec=True), sharded(2, dp=2), sharded(3)),
    "several buckets": (DIVIDING, sharded(2, BUCKETS, dp=2), sharded(1, BUCKETS, dp=2)),
    "uneven shards": (GATED.but(config={"attention_output_gate": True}), sharded(4), sharded(3)),
    "tied, from a pipeline": (DIVIDING.but(model=TIED), sharded(2, pp=2), sharded(3)),
    "tied, into a pipeline": (DIVIDING.but(model=TIED), sharded(3), sharded(1, pp=2, dp=2)),
    "virtual stages": (DIVIDING.but(layers=4), sharded(2, pp=2, chunks=2), sharded(3)),
    "frozen parameters": (DIVIDING.but(frozen="self_attention"), sharded(2, dp=2), sharded(3)),
    "one optimizer to two": (EXPERTS, sharded(2, dp=2), sharded(3, ep=3, expert_tp=1)),
    "two optimizers to one": (EXPERTS, sharded(2, dp=2, ep=2), sharded(3)),
    "grouped experts": (
        GROUPED,
        sharded(2, pp=2, ep=2, expert_tp=1),
        sharded(3, ep=3, expert_tp=1),
    ),
    # The buffers are just as long in both.
    "experts to widths": (EXPERTS, sharded(2, ep=2, expert_tp=1), sharded(2, dp=2, ep=2)),
    "mla and mtp": (Case(**RUN, config=MLA | {"mtp_num_layers": 1}), sharded(2, pp=2), sharded(3)),
}
MAIN_MOVES = ("stock's layers to ours", "TE's spec", "grouped experts")


@pytest.mark.parametrize(
    "move",
    [
        pytest.param(name, marks=[pytest.mark.by_version, pytest.mark.te] * (name in MAIN_MOVES))
        for name in MOVES
    ],
)
def test_the_run_continues(move, tmp_path):
    stop_and_resume(*MOVES[move], tmp_path, PER_RANK)
    assert any(".gbuf_idx_" in key for key in read_metadata(tmp_path).state_dict_metadata)


def test_half_precision_gets_the_state_of_the_format_by_name(tmp_path):
    """Its master weights differ from its weights, and its losses depend on the layout."""
    case, results = DIVIDING.but(config=BF16), []
    for name, metadata in {"per rank": PER_RANK, "by name": RESHARDABLE}.items():
        run_on(4, leg, case, sharded(2, dp=2), (0, 1), None, tmp_path / name, metadata)
        results.append(run_on(3, leg, case, sharded(3), (2, 3), tmp_path / name, None, metadata))
    assert results[0][0][0] == results[1][0][0]


@pytest.mark.parametrize(("saved", "loaded"), [(2, 1), (1, 2)])
@pytest.mark.parametrize(
    ("ddp", "metadata"),
    [({}, AS_TRAINING_SAVES), ({}, {}), (SHARDED, RESHARDABLE | AS_TRAINING_SAVES)],
    ids=["plain", "plain with prefixes", "distributed"],
)
@pytest.mark.by_version
def test_state_by_name_moves_between_one_optimizer_and_two(ddp, metadata, saved, loaded, tmp_path):
    first, second = (Parallel(dp=2, ep=ep, ddp=ddp) for ep in (saved, loaded))
    stop_and_resume(EXPERTS, first, second, tmp_path, metadata)


def test_master_weights_move_between_one_optimizer_and_two(tmp_path):
    """The first stage has no experts, so its second optimizer has no parameters."""
    case = EXPERTS.but(config=BF16 | {"moe_layer_freq": [0, 1]})
    one, two = (Parallel(dp=2, pp=2, ep=ep) for ep in (1, 2))
    run_on(4, leg, case, one, (0, 1), None, tmp_path / "one", AS_TRAINING_SAVES)
    run_on(4, leg, case, two, (), tmp_path / "one", tmp_path / "two", AS_TRAINING_SAVES)
    direct, by_way_of_two = (
        run_on(4, leg, case, one, (2, 3), tmp_path / name, None, AS_TRAINING_SAVES)[0][0]
        for name in ("one", "two")
    )
    assert by_way_of_two == direct


def change_one_weight(folder: Path, key: str):
    """Writes a chunk again, with one value changed and with valid checksums."""
    metadata = read_metadata(folder)
    offsets = metadata.state_dict_metadata[key].chunks[-1].offsets
    chunk, place = read_chunk(folder, metadata, key, offsets), MetadataIndex(key, offsets)
    chunk.view(-1)[-1] += 1
    torch.save(chunk, file := folder / f"{metadata.storage_data[place].relative_path}.new")
    metadata.storage_data[place] = replace(
        metadata.storage_data[place], relative_path=file.name, offset=0, length=file.stat().st_size
    )
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_master_weight_that_is_not_the_stored_weight_is_refused_on_all_ranks(tmp_path):
    run_on(2, leg, DIVIDING, sharded(2), (0,), None, tmp_path, PER_RANK)
    change_one_weight(tmp_path, "decoder.layers.mlp.linear_fc2.weight")
    message = r"linear_fc2\.weight at \(.*\) do not round to that weight.*--no-load-optim"
    run_on(3, refused_load, DIVIDING, sharded(3), tmp_path, PER_RANK, message)


@pytest.mark.parametrize(("saved", "loaded"), [("self_attention", None), ("linear_fc1", "mlp")])
def test_parameters_that_were_frozen_are_refused(saved, loaded, tmp_path):
    run_on(2, leg, DIVIDING.but(frozen=saved), sharded(2), (0,), None, tmp_path, PER_RANK)
    case = DIVIDING.but(frozen=loaded)
    run_on(3, refused_load, case, sharded(3), tmp_path, PER_RANK, "frozen parameters must be")
