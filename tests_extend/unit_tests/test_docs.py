import re

import pytest

from ci.generate_docs import DOCS, regenerate

PAGES = sorted([*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_is_current_and_its_links_work(page):
    text = page.read_text()
    assert regenerate(text) == text, "run `make docs`"
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
