"""Run the manual's examples in order and as written, but with short training, and check its links and names."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, TINY, TINY_HOLDOUT, TINY_TABLE, merge_overrides

import end2_lightning
from end2_lightning import registry
from end2_lightning.api import distillation, estimators
from end2_lightning.cli.main import COMMANDS

pytestmark = pytest.mark.usefixtures("short_detector_training")

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
OVERRIDES_BY_PAGE = {
    "README.md": TINY_TABLE,
    "own-data.md": [*TINY_HOLDOUT, "model.steps=60"],
    "extending.md": TINY,
    "lightning.md": [],
    "scikit-learn.md": TINY_TABLE,
}
# The README's other sections install, download or sweep.
README_SECTIONS = ("Tabular data", "scikit-learn estimators", "Lightning modules")


# Matches the path and the anchor of a Markdown link within the repository.
LOCAL_LINK_PATTERN = re.compile(r"\]\((?!https:)([^)#]*)#?([^)]*)\)")
# A code block that starts with a file name in a comment is saved under that name.
FILE_NAME_PATTERN = re.compile(r"(?:# @package.*\n)?# (\S+\.(?:py|yaml))\n")


def read_code_blocks(page_name):
    """Return the language and the text of each runnable code block of a page."""
    (path,) = [path for path in PAGES if path.name == page_name]
    text = path.read_text("utf-8")
    if page_name == "README.md":
        sections = dict(section.split("\n", 1) for section in text.split("\n## "))
        text = "".join(sections[title] for title in README_SECTIONS)
    blocks = re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
    return [(language, code) for language, code in blocks if language != "text"]


def run_command_line(workspace, line, overrides):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "end2"
    if arguments[0] not in COMMANDS:
        arguments = merge_overrides(*overrides, *arguments)
    result = workspace.run_command(*arguments)
    assert result.exit_code == 0, f"{line}: {result.stderr}"


def list_anchors(path):
    """Return the anchor of each heading of the Markdown file at `path`."""
    anchors = []
    for heading in re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE):
        words = re.sub(r"[^\w -]", "", heading)
        anchors.append(words.lower().replace(" ", "-"))
    return anchors


@pytest.mark.usefixtures("without_figures")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page_name", OVERRIDES_BY_PAGE)
def test_examples_run(workspace, monkeypatch, page_name):
    overrides = OVERRIDES_BY_PAGE[page_name]
    compose_config = distillation.compose_config
    for module in (distillation, estimators):
        monkeypatch.setattr(
            module, "compose_config", lambda arguments: compose_config([*arguments, *overrides])
        )
    monkeypatch.chdir(workspace.directory)
    monkeypatch.syspath_prepend(workspace.directory)

    blocks = read_code_blocks(page_name)
    assert len(blocks) >= 2
    namespace = {}
    for language, text in blocks:
        file_name_match = FILE_NAME_PATTERN.match(text)
        if file_name_match:
            path = Path(file_name_match[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        elif language == "python":
            exec(text, namespace)
        else:
            for line in text.splitlines():
                run_command_line(workspace, line, overrides)

    if page_name in ("README.md", "lightning.md"):
        # This fails for an undertrained student, which has no knowledge uncertainty.
        assert namespace["on_noise"] > 0.05 > 5 * namespace["on_digits"]
    if page_name == "lightning.md":
        assert namespace["follows"] > 0.8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in LOCAL_LINK_PATTERN.findall(page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in list_anchors(path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_mentioned_source_files_exist(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for name in re.findall(r"`([\w/]+\.py)`", prose):
        assert (ROOT / name).is_file() or (ROOT / "src" / "end2_lightning" / name).is_file(), name


def test_reference_lists_public_names_and_config_targets():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    listed_names = set(re.findall(r"`([\w/]+)[`(]", reference))
    assert set(end2_lightning.__all__) <= listed_names

    config_text = "".join(path.read_text("utf-8") for path in (ROOT / "conf").rglob("*.yaml"))
    targets = set(re.findall(r"_target_: (\S+)", config_text))
    built_in_targets = targets & set(registry.REGISTERED)
    assert "data/table" in built_in_targets
    assert built_in_targets <= listed_names
