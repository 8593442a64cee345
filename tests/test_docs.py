"""The manual's commands, links and examples."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import typer
from support import cli

from meshfit.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    """The arguments of each `meshfit` in its shell blocks."""
    blocks = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text()))
    lines = (shlex.split(line, comments=True) for line in blocks.replace("\\\n", "").splitlines())
    return [words[words.index("meshfit") + 1 :] for words in lines if "meshfit" in words]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_every_command_and_flag_exists(page):
    for words in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for each in command.params for flag in each.opts + each.secondary_opts}
        assert {word for word in words if re.match(r"--?[a-z]", word)} - known == set()


def needs_only_the_planner(words):
    plans = words[0] == "plan" and "MODEL" not in words
    return plans or words[:2] in (["export", "plan.json"], ["simulate", "plan.json"])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(needs_only_the_planner, commands(page)))],
    ids=lambda page: page.name,
)
def test_the_planning_commands_work_in_their_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{n / 2},{500 + 37 * n % 900},{50 + 11 * n % 200}" for n in range(200))
    Path("requests.csv").write_text("\n".join(["arrival_s,input_tokens,output_tokens", *rows]))
    for words in filter(needs_only_the_planner, commands(page)):
        result = cli.meshfit(*words)
        assert result.status == 0, (words, result.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_example_plans_for_each_cluster():
    result = cli.spawn([sys.executable, ROOT / "examples/compare_clusters.py"])
    steps_s = {name: float(time) for name, time in re.findall(r"(.*): ([\d.]+) s", result.out)}
    assert set(steps_s) == {path.stem for path in ROOT.glob("examples/*.toml")}, result.err
    assert steps_s["gaming-pair"] > 10 * steps_s["two-generations"]
