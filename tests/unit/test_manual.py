"""The manual's reference tables and links, against the code."""

import re
from pathlib import Path

from dra_gpu.cli.run import command

ROOT = Path(__file__).parents[2]


def table(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[set(re.findall(r"`([^`]+)`", cell)) for cell in row] for row in rows]


def test_every_flag_of_run_is_listed_with_its_variable():
    rows = table("configuration.md", "Flags")
    assert len(rows) == len(command.params)
    for option in command.params:
        ((flags, variables, *_),) = (row for row in rows if option.opts[0] in row[0])
        assert flags <= {*option.opts, *option.secondary_opts}
        assert option.envvar is None or option.envvar in variables


def test_every_event_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "dra_gpu/daemon").rglob("*.py"))
    sent = set(re.findall(r'"((?:[A-Z]+[a-z]+){2,}|(?:GPU|MPS|MIG)[A-Z][A-Za-z]+)"', source))
    assert sent == {reason for row in table("troubleshooting.md", "Events") for reason in row[0]}


def test_every_link_leads_to_a_file_and_every_page_is_in_the_readme():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = {page: re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()) for page in pages}
    assert [(page.name, link) for page in pages for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[pages[0]]} >= set(pages[1:])
