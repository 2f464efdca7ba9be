"""How a patch finds its target, and what happens when Megatron lacks that."""

import re

import pytest
from megatron.core import utils

from mindspeed_tp.errors import PatchError
from mindspeed_tp_patches.engine import frameworks
from mindspeed_tp_patches.engine.registry import Patch, declared_patches, resolve
from mindspeed_tp_patches.engine.versions import Releases
from mindspeed_tp_patches.upstream_fixes import HELPERS
from tests_extend.harness.programs import ROOT, python

pytestmark = [pytest.mark.parity, pytest.mark.brief]
DIVIDE, ABSENT = "megatron.core.utils:divide", "megatron.core.utils:absent"


def doubled(call, numerator, later_argument=2):
    return call(numerator=numerator * later_argument)


def declared(*paths, wrapper=doubled, **scope):
    return Patch(paths, "A test needs it.", wrapper, **scope)


def test_arguments_go_by_name_and_the_first_path_that_exists_is_taken():
    (found,) = resolve([declared(ABSENT, DIVIDE)])
    assert (found.owner, found.name) == (utils, "divide")
    assert found.replacement(6, 3) == found.replacement(denominator=3, numerator=6) == 4


def test_an_argument_that_the_target_lacks():
    with pytest.raises(PatchError, match=f"lacks the argument dividend of {DIVIDE}"):
        resolve([declared(DIVIDE, wrapper=lambda call, dividend: call())])


def test_two_patches_on_one_target():
    with pytest.raises(PatchError, match=r"utils\.divide has more than one patch"):
        resolve([declared(DIVIDE), declared(ABSENT, DIVIDE)])


def test_a_patch_for_other_releases_needs_no_target():
    assert resolve([declared(ABSENT, releases=Releases(before="0.1"))]) == []


def test_missing_targets_stop_only_those_who_need_them():
    output = python(
        """
        import pytest
        from megatron.core.resharding import refit
        from megatron.core.transformer.moe.router import TopKRouter
        del refit.reshard_model_weights, TopKRouter.apply_z_loss

        import mindspeed_tp.megatron_adaptor
        import torch.distributed as dist
        from tests_extend.harness.cases import MOE, Case
        from tests_extend.harness.direct import model_and_batch
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model, batch = model_and_batch()
        model(**batch)
        with pytest.raises(RuntimeError, match="cannot split MoE unevenly.*apply_z_loss"):
            model_and_batch(Case(config=MOE))
    """,
        cwd=ROOT,
        MINDSPEED_TP_FORCE="1",
    )
    assert output.count("skips some optional patches") == 1
    assert "refit:reshard_model_weights" in output


def test_each_upstream_fix_links_to_a_line_of_a_release_or_to_a_report():
    links = [(p.paths[0], p.upstream) for p in declared_patches() if p.kind == "upstream_fixes"]
    assert links
    assert HELPERS
    place = r"blob/core_v[\d.]+/megatron/[\w/]+\.py#L\d+|(issues|pull)/\d+"
    for fix, link in [*links, *HELPERS.items()]:
        assert re.fullmatch(rf"https://github\.com/NVIDIA/[\w-]+/({place})", link or ""), fix


def test_each_patch_waits_for_a_package_that_is_watched():
    ported = (package for package, each in frameworks.TESTED.items() if each.tested)
    watched = {"megatron.core", "megatron.training", *ported}
    assert {each.package for each in declared_patches()} == watched
