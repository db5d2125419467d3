"""Gather the book's sources into one tree: Jupyter Book cannot reach outside the folder that it builds."""

import contextlib
import functools
import json
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from rooflab.errors import RooflabError, unknown
from rooflab.files import bundled, decode, write_atomic
from rooflab.process import Child, Died
from rooflab.publish.links import move_links, move_notebook_links, read_folder, relative, shipped
from rooflab.publish.runner.job import digest
from rooflab.publish.runner.notebook import our_notebooks
from rooflab.publish.runner.plan import installation
from rooflab.publish.site.chapters import as_markdown, chapter_page, for_download, take_images
from rooflab.publish.site.markup import link, page
from rooflab.publish.site.overviews import generate
from rooflab.store import load_results
from rooflab.store.result import read_json
from rooflab.store.stored import FOLDER_VARIABLE, stored_files

_PAGES = (".md", ".ipynb")
_PART = re.compile(r"^<!-- generated: ([\w-]+) -->$", re.MULTILINE)
# The theme has a button for a repository on these hosts, and fails the build for a host that it does not know.
_HAS_A_BUTTON = re.compile(r"https://(github\.com|gitlab\.com|bitbucket\.org)/[^/]+/")


def _title(text: str) -> str:
    return match[1] if (match := re.search(r"(?m)^# (.+)", text)) else ""


def check_address(repository: str) -> str:
    if not re.fullmatch(r"https://[\w.-]+(:\d+)?(/[\w.~-]+)+/?", repository):
        raise RooflabError("--repository takes a web address with no login, such as https://github.com/OWNER/rooflab")
    return repository.rstrip("/").removesuffix(".git")


def _draw(titles: Mapping[str, str]) -> Iterator[dict[str, bytes]]:
    yield generate(load_results(), titles)


@contextlib.contextmanager
def drawing(work: Path, variables: Mapping[str, str]) -> Iterator[Callable[[], dict[str, bytes]]]:
    """Start on the computed pages and plots, and give the function that waits for them. They are kept until stale.

    They are made in a child, which sees the results and the GPU file that `variables` name, as the chapters do.
    """
    titles = {name: _title(as_markdown(read_json(path))) for name, path in our_notebooks().items()}
    inputs = [*sorted(Path(__file__).parent.glob("*.py")), *stored_files(folder=variables[FOLDER_VARIABLE])]
    folder, mark, state = work / "generated", work / "generated.mark", digest(installation(variables), titles, inputs)
    if mark.is_file() and decode(mark.read_bytes()) == state and folder.is_dir():
        yield functools.partial(read_folder, folder)
        return

    def draw() -> dict[str, bytes]:
        try:
            [files] = child.run(functools.partial(_draw, titles))
        except Died as error:
            raise RooflabError(f"the GPU pages cannot be drawn: {error}") from None
        mark.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in files.items():
            write_atomic(folder / name, content)
        write_atomic(mark, state)
        return files

    with ThreadPoolExecutor(1) as thread, Child(None, variables) as child:
        yield thread.submit(draw).result


def _contents(staged: Mapping[str, bytes]) -> dict[str, list[str]]:
    """The pages of each part of the table of contents, in order, without their suffixes."""

    def walk(entries: list[dict]) -> list[str]:
        return [name for entry in entries for name in (entry["file"], *walk(entry.get("sections", [])))]

    return {part["caption"]: walk(part["chapters"]) for part in yaml.safe_load(staged["_toc.yml"])["parts"]}


def _list_gpus(staged: dict[str, bytes]) -> None:
    """Put the GPU pages under the comparison, in its order and without the maker's name that they all start with."""
    pages = [name for name in staged if re.fullmatch(r"gpus/(?!index\.).*\.md", name)]
    order = re.findall(r"\]\(([\w+-]+\.md)\)", staged["gpus/index.md"].decode())
    pages.sort(key=lambda name: [*order, posixpath.basename(name)].index(posixpath.basename(name)))
    sections = [
        {"file": name.removesuffix(".md"), "title": re.sub(r"^(AMD|NVIDIA) |\\", "", _title(staged[name].decode()))}
        for name in pages
    ]
    contents = yaml.safe_load(staged["_toc.yml"])
    for chapter in (chapter for part in contents["parts"] for chapter in part["chapters"]):
        if chapter["file"] == "gpus/index":
            chapter["sections"] = sections
    staged["_toc.yml"] = yaml.safe_dump(contents).encode()


def _llms_txt(staged: dict[str, bytes], plain: Mapping[str, str]) -> str:
    """The site's index for coding agents, in the form of https://llmstxt.org."""
    blocks = [decode(staged.pop("llms.txt")).strip()]
    for caption, names in _contents(staged).items():
        paths = [path for name in names if (path := f"{name}.md") in plain]
        blocks += [f"## {caption}", "\n".join(f"- [{_title(plain[path])}]({path})" for path in paths)]
    return page(*blocks)


def _plain_copies(plain: Mapping[str, str], staged: Mapping[str, bytes]) -> dict[str, bytes]:
    """Each page as Markdown, with links that work on the published site."""
    files: dict[str, bytes] = {}

    def move(here: str, name: str, anchor: str) -> str:
        if name.endswith(".png"):
            name = f"_images/{posixpath.basename(name)}"
        elif name in staged and not name.endswith(_PAGES):
            files[name] = staged[name]
        return relative(re.sub(r"\.ipynb$", ".md", name), here) + anchor

    return {
        name: move_links(text, name, functools.partial(move, name)).encode() for name, text in plain.items()
    } | files


def gather(
    made: Mapping[str, bytes], executed: Mapping[str, Path], why_not: Mapping[str, str], repository: str | None
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The files that go through Jupyter Book, and those that join the site as they are.

    `made` is what `drawing` gave. Each chapter is in `executed` or, with the reason that it is not, in `why_not`.
    """
    staged = {name: content for name, content in made.items() if not name.startswith("generated/")}
    parts = {name.partition("/")[2]: made[name].decode() for name in made.keys() - staged.keys()}
    parts["repository"] = f"The repository is {link(repository, repository)}." if repository else ""
    parts["clone"] = f"```sh\ngit clone {repository} rooflab && cd rooflab\n```" if repository else ""

    def fill(match: re.Match[str]) -> str:
        if match[1] not in parts:
            raise unknown("generated part", match[1], parts)
        return parts[match[1]]

    def in_repository(name: str, anchor: str) -> str | None:
        return repository and f"{repository}/blob/HEAD/{name}{anchor}"

    def on_site(here: str, name: str, anchor: str) -> str | None:
        """A link to a file that is no page makes it a download. One to a missing file stays, for Sphinx to report."""
        path, place = shipped(name), name.removeprefix("book/")
        if path is None or path.is_dir():
            return in_repository(name, anchor)
        if path.is_file() and path.suffix not in _PAGES:
            staged[place] = path.read_bytes()
        return relative(place, here.removeprefix("book/")) + anchor

    for folder in ("book", "knowledge"):
        for name, content in read_folder(bundled(folder)).items():
            if (here := f"{folder}/{name}").endswith(".md"):
                content = move_links(_PART.sub(fill, decode(content)), here, functools.partial(on_site, here)).encode()
            staged[here.removeprefix("book/")] = content
    plain = {name: content.decode() for name, content in staged.items() if name.endswith(".md")}
    beside = {".nojekyll": b""}
    for name, path in our_notebooks().items():
        here = f"notebooks/{path.name}"
        notebook = chapter_page(path, executed.get(name), why_not.get(name, ""))
        notebook = move_notebook_links(notebook, here, functools.partial(on_site, here))
        plain[f"notebooks/{name}.md"] = as_markdown(notebook)
        staged |= {f"notebooks/{file}": image for file, image in take_images(notebook, name).items()}
        staged[here] = json.dumps(notebook).encode()
        beside[here] = for_download(move_notebook_links(read_json(path), here, in_repository), repository)
    _list_gpus(staged)
    if repository and _HAS_A_BUTTON.match(repository):
        config = yaml.safe_load(staged["_config.yml"])
        config["sphinx"]["config"]["html_theme_options"] |= {
            "repository_url": repository,
            "use_repository_button": True,
        }
        staged["_config.yml"] = yaml.safe_dump(config).encode()
    beside["llms.txt"] = _llms_txt(staged, plain).encode()
    return staged, beside | _plain_copies(plain, staged)
