import ast
import re

import pytest

from ci.generate_docs import DOCS, regenerate

ROOT = DOCS.parent
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def strings(file):
    """Returns a file's strings, without docstrings. The parser joins adjacent literals."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant))
    return [
        each.value for each in constants if isinstance(each.value, str) and each not in docstrings
    ]


@each_page
def test_generated_tables_are_current(page):
    text = page.read_text()
    assert regenerate(text) == text, "run `make docs`"


@each_page
def test_relative_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_quoted_messages_occur_in_the_source():
    files = [*(ROOT / "mindspeed_tp").rglob("*.py"), *(ROOT / "patches").rglob("*.py")]
    source = "\n".join(string for file in files for string in strings(file))
    page = (DOCS / "errors.md").read_text()
    fragments = re.findall(r'\*\*"(.+?)"\*\*', page)
    assert len(fragments) == page.count('**"') > 0
    assert [fragment for fragment in fragments if fragment not in source] == []
