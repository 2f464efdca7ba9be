"""Rewrites the tables in docs/ that come from the code. Run it with `make docs`."""

import re
from collections.abc import Iterable
from pathlib import Path

from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.families import FAMILIES
from mindspeed_tp.hf.mapping import Mapping
from mindspeed_tp.layout.refusals import REFUSED
from mindspeed_tp.mindspeed_flags import table as mindspeed
from mindspeed_tp_patches.engine.registry import declared_patches
from mindspeed_tp_patches.upstream_fixes import HELPERS

DOCS = Path(__file__).parents[1] / "docs"
OUR_FLAGS = [f"--{name.replace('_', '-')}" for name in vars(Extras())]


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def refusals() -> str:
    rows = (
        (
            entry.feature,
            ", ".join(f"`{name}`" for name in entry.names),
            entry.needs.value if entry.names else "",
            "Nothing: it is replaced, unless an uneven sequence comes unannounced"
            if entry.instead
            else entry.hint or "Use sizes that divide",
        )
        for entry in REFUSED.values()
    )
    return table(("Feature", "Config fields", "Axes that must be equal", "What to do"), rows)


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
