"""What the README, the manual, the guides and the chapters tell people to type or to open must exist."""

import doctest
import functools
import re
import shlex

import nbformat
import pytest

import rooflab
from rooflab.cli.main import COMMANDS, build_parser
from rooflab.errors import RooflabError
from rooflab.files import bundled
from rooflab.publish.links import move_links
from rooflab.report.guides import lab_anchors

ROOT = bundled("book").parent
MANUAL = ROOT / "book" / "manual"
PAGES = [ROOT / "README.md", *ROOT.glob("book/**/*.md"), *ROOT.glob("knowledge/*.md"), *ROOT.glob("notebooks/*.ipynb")]
FENCED = re.compile(r"^[ \t]*```.*?^[ \t]*```", re.DOTALL | re.MULTILINE)


@pytest.fixture(params=sorted(path.relative_to(ROOT).as_posix() for path in PAGES))
def page(request):
    return request.param


def prose(page):
    if page.endswith(".md"):
        return (ROOT / page).read_text(encoding="utf-8")
    cells = nbformat.read(ROOT / page, as_version=4).cells
    return "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


@functools.cache
def flags(command):
    parser = next(action for action in build_parser(command)._actions if action.dest == "command").choices[command]
    return {flag for action in parser._actions for flag in action.option_strings}


def faults(text):
    """Whole command lines must parse. A mention within a sentence may lack arguments, but not invent any."""
    blocks = "\n".join(FENCED.findall(text)).replace("\\\n", " ")
    typed = re.findall(r"(?:^[ \t]*(?:\$ |- run: |\w+=\S+ )?|[|&] +)rooflab +([a-z].*)", blocks, re.MULTILINE)
    mentioned = re.findall(r"`rooflab\s+([a-z][^`]*)`", FENCED.sub("", text))
    for line in [*typed, *mentioned]:
        command, *words = shlex.split(re.split(r"\s(?:--\s|[|&<>]+\s|2>|#)", line)[0])
        if command not in COMMANDS:
            yield f"no command {command}"
            continue
        used = [word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)]
        yield from (f"{command} has no {flag}" for flag in used if flag not in flags(command))
        if line in typed and "--help" not in words:
            try:
                build_parser(command).parse_args([command, *words])
            except RooflabError as error:
                yield f"rooflab {line}: {error}"


def test_commands_and_flags_exist(page):
    assert list(faults(prose(page))) == []


@pytest.mark.parametrize(
    "text",
    ["`rooflab spex`", "`rooflab book --output site`", "```sh\n$ rooflab roofline --gpu mi300x  # no work\n```"],
)
def test_a_wrong_command_is_noticed(text):
    assert list(faults(text))


def test_flags_that_a_commands_page_names_alone_exist():
    known = {flag for command in COMMANDS for flag in flags(command)}
    others = {"--offload-arch", "--full", "--query-gpu"}  # Of hipcc, hipconfig and nvidia-smi.
    for path in MANUAL.glob("*.md"):
        if path.stem == "index" or set(path.stem.split("-")) <= set(COMMANDS):
            named = re.findall(r"`(--[a-z][\w-]*)[^`]*`", FENCED.sub("", path.read_text(encoding="utf-8")))
            assert set(named) - known - others == set(), path.name


def test_links_work_in_the_repository(page):
    links = []
    move_links(prose(page), page, lambda target, anchor: links.append((target, anchor)))
    assert [target for target, _ in links if not (ROOT / target).exists()] == []
    assert [target + anchor for target, anchor in links if anchor and anchor not in lab_anchors(prose(target))] == []


def test_the_manual_covers_every_command_export_and_page():
    index = prose("book/manual/index.md")
    assert [name for name in COMMANDS if f"`rooflab {name}" not in index] == []
    assert [name for name in rooflab.__all__ if f"`{name}`" not in index] == []
    assert [path.name for path in MANUAL.glob("*.md") if f"({path.name}" not in index] == ["index.md"]


def test_the_python_examples_give_what_they_show():
    outcome = doctest.testfile(str(MANUAL / "index.md"), module_relative=False, encoding="utf-8")
    assert outcome.attempted > 0 == outcome.failed


def test_the_finding_in_inspects_example_quotes_the_line_that_it_numbers():
    text = prose("book/manual/inspect.md")
    script = FENCED.search(text, text.index("## An example"))[0].splitlines()
    number, quoted = re.search(r"linear\.py:(\d+): .*\n +\| (.*)", text).groups()
    assert script[int(number)].strip() == quoted
