"""Rewrites the tables in docs/ that come from the code. Run it with `make docs`."""

import re
from collections.abc import Iterable
from pathlib import Path

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.families import FAMILIES
from mindspeed_tp.hf.mapping import Mapping
from mindspeed_tp.layout.refusals import REFUSED, Needs
from mindspeed_tp.mindspeed_flags import table as mindspeed
from mindspeed_tp_patches.engine.registry import declared_patches
from mindspeed_tp_patches.upstream_fixes import HELPERS

DOCS = Path(__file__).parents[1] / "docs"
#: The refusals that follow from flags, though the config has no field for them.
OF_FLAGS = ("fsdp", "other_optimizers")
OUR_FLAGS = [f"--{name.replace('_', '-')}" for name in vars(Extras())]


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def _in_a_list(feature: str) -> str:
    is_a_name = feature.startswith(("FP", "FSDP", "BERT", "RoPE", "Megatron", "Transformer"))
    return feature if is_a_name else feature[0].lower() + feature[1:]


def refusals() -> str:
    by_axes: dict[str, list[str]] = {needs.value: [] for needs in Needs}
    for entry in (each for each in REFUSED.values() if each.names and not each.instead):
        more = ", ..." if entry.names[1:] else ""
        by_axes[entry.needs.value].append(f"{_in_a_list(entry.feature)} (`{entry.names[0]}`{more})")
    for entry in map(REFUSED.get, OF_FLAGS):
        by_axes[entry.needs.value].append(_in_a_list(entry.feature))
    rows = ((axes.capitalize(), "; ".join(each)) for axes, each in by_axes.items() if each)
    return table(("Axes that must be equal", "For"), rows)


def refused_uses() -> str:
    entries = (each for key, each in REFUSED.items() if not (each.names or key in OF_FLAGS))
    return "\n".join(
        f"- {each.feature}. {each.hint or 'Use sizes that divide'}." for each in entries
    )


def replaced() -> str:
    def row(entry):
        names = ", ".join(f"`{name}`" for name in entry.names)
        return f"{entry.feature} ({names})", entry.needs.value.capitalize()

    entries = (each for each in REFUSED.values() if each.instead)
    return table(("Option", "Axes that must be equal"), map(row, entries))


def patches() -> str:
    def row(patch):
        limits = {"on": patch.device, "for": patch.part, "with": patch.with_te and "TE"}
        limits |= patch.releases._asdict()
        applies = ", ".join(f"{name} {value}" for name, value in limits.items() if value)
        module, _, name = patch.paths[0].partition(":")
        target = f"`{name}` in `{module.removeprefix('megatron.')}`"
        why = f"{patch.reason} [Upstream]({patch.upstream})" if patch.upstream else patch.reason
        return f"`{patch.area.replace('.', '/')}.py`", target, why, applies or "always"

    return table(("File", "Target", "Why", "Applies"), sorted(map(row, declared_patches())))


def helper_fixes() -> str:
    declared_patches()  # imports the helpers
    rows = (
        (f"`{helper.__name__}`", f"{helper.__doc__} [Upstream]({link})")
        for helper, link in HELPERS.items()
    )
    return table(("Function", "What it does"), sorted(rows))


def families() -> str:
    def row(model_type, family):
        words = Mapping.of({"model_type": model_type}).architecture.flags()
        ours = [f"`{word}`" for word in words if word in OUR_FLAGS]
        return family.title, f"`{model_type}`", " ".join(ours), family.notes

    header = "Family", "`model_type`", "Flags that the adaptor adds", "Notes"
    return table(header, (row(*each) for each in FAMILIES.items()))


def flags(names: str) -> str:
    return ", ".join(f"`--{name.replace('=', ' ').strip()}`" for name in names.split())


def regenerate(text: str) -> str:
    mapped = ((flags(each.names), each.becomes) for each in mindspeed.MAPPED)
    refused = ((flags(names), hint) for hint, names in mindspeed.REFUSED.items())
    generators = {
        "refusals": refusals,
        "refused_uses": refused_uses,
        "replaced": replaced,
        "patches": patches,
        "helper_fixes": helper_fixes,
        "families": families,
        "same_maths": lambda: flags(mindspeed.SAME_MATHS),
        "saved_memory": lambda: flags(mindspeed.SAVED_MEMORY),
        "mapped_flags": lambda: table(("Flags", "Become"), mapped),
        "refused_flags": lambda: table(("Flags", "What to do"), refused),
    }
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{generators[match[2]]()}\n{match[3]}",
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerate(page.read_text()))
