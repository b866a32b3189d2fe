"""What the manual and the messages point to must exist."""

import re

import pytest
from helpers import ROOT

import run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [*sorted(ROOT.glob("*.py")), *sorted(ROOT.glob("examples/*.py")), *sorted(ROOT.glob("deploy/*.py"))]
OF_OTHER_PROGRAMS = {
    *("--force-reinstall", "--index-url", "--query-gpu", "--format", "--maxprocesses", "--dist"),
    *("--master-addr", "--master-port", "--nnodes", "--node-rank", "--nproc-per-node"),
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z\d-]*", text))


def test_every_flag_that_is_named_exists():
    texts = {path.name: path.read_text(encoding="utf-8") for path in PAGES + SOURCES}
    everything = "\n".join(texts.values())
    known = OF_OTHER_PROGRAMS | set(run.make_parser()._option_string_actions)
    known |= set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', everything))
    known |= {"--" + name.replace("_", "-") for name in re.findall(r'"(\w+)": (?:dict\(|\{")', everything)}  # own flags
    assert {(name, flag) for name, text in texts.items() for flag in flags_in(text) - known} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
