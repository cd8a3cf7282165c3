"""The documentation's code blocks run, one page at a time, with training limited to 10 steps."""

import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import ppgen
from ppgen.training.options import Options

matplotlib.use("Agg")
ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_BLOCKS = {
    name: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL) for name, path in PAGES.items()
}


@pytest.mark.filterwarnings("error::ppgen.UntrustedFitWarning")
@pytest.mark.parametrize("page", [name for name in CODE_BLOCKS if CODE_BLOCKS[name]])
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.setattr(Options, "get_planned_steps", lambda *_: 10)
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE_BLOCKS[page]), page, "exec"), {"__name__": "page"})
    plt.close("all")


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target
        assert path.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower()


def test_api_page_lists_all_public_names():
    assert [name for name in ppgen.__all__ if f"`{name}" not in PAGES["api.md"].read_text()] == []
