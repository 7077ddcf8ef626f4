import re
from pathlib import Path

import pytest
from zoo import CLASSES, convnet, images, stream

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page):
    names = {"__name__": __name__, "model": convnet(), "stream": stream(), "x": images()}
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, names)
        assert names["adapter"](images()).shape == (8, CLASSES)
        status = names["adapter"].status()
        assert status.updates or status.drift  # on noise, the default only measures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.is_file()
        text = target.read_text("utf-8") if anchor else ""
        headings = [re.sub(r"[^\w -]", "", h).lower() for h in re.findall(r"(?m)^#+ (.*)", text)]
        assert anchor in ["", *(heading.replace(" ", "-") for heading in headings)]
