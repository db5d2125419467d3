"""Every page of a built site, in Chromium. ROOFLAB_SITE names the site."""

import functools
import json
import os
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

import pytest

from rooflab.publish.links import move_links, move_notebook_links

SITE = Path(os.environ.get("ROOFLAB_SITE", "")).resolve()
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SCREENS = {"desktop": {"width": 1280, "height": 768}, "phone": {"width": 360, "height": 740}}

pytestmark = [
    pytest.mark.skipif("ROOFLAB_SITE" not in os.environ, reason="ROOFLAB_SITE does not name a built site"),
    pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs chromium on PATH"),
]

UNFOLD = """() => document.querySelectorAll("article details").forEach((fold) => { fold.open = true; })"""
SURVEY = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const width = document.documentElement.clientWidth;
  const scrolls = (box) => box.matches("article *") &&
    (getComputedStyle(box).overflowX != "visible" || scrolls(box.parentElement));
  return {
    links: all("a[href]").map((a) => a.href),
    ids: all("[id]").map((element) => element.id),
    outputs: all(".cell_output").map((output) => output.textContent),
    wide: all("article table").filter((table) => table.checkVisibility() &&
      table.parentElement.scrollWidth > table.parentElement.clientWidth + 1)
      .map((table) => table.rows[0].innerText.replace(/\\s+/g, " ").slice(0, 80)),
    faults: [
      ...(document.documentElement.scrollWidth > width ? ["the page scrolls sideways"] : []),
      ...all("article *").filter((box) => box.getBoundingClientRect().right > width + 1 && box.checkVisibility() &&
        !scrolls(box.parentElement)).slice(0, 1).map((box) => `cut off: ${box.outerHTML.slice(0, 100)}`),
      ...all("img").filter((image) => !image.naturalWidth).map((image) => `broken image ${image.src}`),
      ...all("article img").filter((image) => !image.alt || /\\.(png|svg)$/.test(image.alt))
        .map((image) => `no alt text for ${image.src}`),
      ...all(".stderr, .traceback, merror, .problematic").map((box) => `stray: ${box.textContent.slice(0, 200)}`),
    ],
  };
}"""
# WCAG's ratio between an element's text and the nearest ground behind it.
CONTRAST = """(element) => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .reduce((sum, value, i) => sum + [0.2126, 0.7152, 0.0722][i] * (value / 255) ** 2.2, 0.05);
  const ground = (box) => getComputedStyle(box).backgroundColor.startsWith("rgba")
    ? ground(box.parentElement) : getComputedStyle(box).backgroundColor;
  const ratio = light(getComputedStyle(element).color) / light(ground(element));
  return Math.max(ratio, 1 / ratio);
}"""
STRAY = re.compile(r"Traceback \(most recent|\b[A-Z]\w*Warning: |<[\w.]+ (?:object )?at 0x|<Figure size")


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def root():
    """The site under a path of its own, as GitHub Pages serves it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=SITE.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SITE.name}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    # No name resolves, so neither a page nor the browser itself can leave this machine.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(params=SCREENS)
def page(request, browser):
    with browser.new_context(viewport=SCREENS[request.param]) as context:
        yield context.new_page()


def test_every_page_at_both_widths(browser, root):
    page, faults, surveys = browser.new_page(viewport=SCREENS["desktop"], reduced_motion="reduce"), [], {}
    page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
    page.on("response", lambda reply: reply.status >= 400 and faults.append(f"{page.url}: no {reply.url}"))
    asked = set()
    page.on("request", lambda request: asked.add(request.url))
    for path in sorted([*SITE.glob("*.html"), *SITE.glob("[!_]*/*.html")]):
        name = path.relative_to(SITE).as_posix()
        page.goto(root + name)
        page.evaluate(UNFOLD)
        for screen in sorted(SCREENS, key=lambda screen: SCREENS[screen] != page.viewport_size):
            page.set_viewport_size(SCREENS[screen])
            surveys[name] = page.evaluate(SURVEY)
            faults += [f"{name} ({screen}): {fault}" for fault in surveys[name]["faults"]]
            if screen == "desktop":
                faults += [f"{name}: a table scrolls sideways: {heading}" for heading in surveys[name]["wide"]]
        faults += [f"{name}: stray: {text[:200]}" for text in surveys[name]["outputs"] if STRAY.search(text)]
    page.close()
    faults += [f"asks for {url}" for url in asked if not url.startswith((root, "data:"))]
    for name, survey in surveys.items():
        for address in {link for link in survey["links"] if urlsplit(link).hostname == "127.0.0.1"}:
            target, _, anchor = unquote(address.removeprefix(root)).partition("#")
            if not (SITE / target).is_file() or (anchor and anchor not in surveys.get(target, {}).get("ids", ())):
                faults.append(f"{name}: broken link to {address}")
    assert {"index.html", "gpus/mi300x.html", "notebooks/dtype_casts.html", "knowledge/rdna4.html"} <= surveys.keys()
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_from_its_ground(browser, root, scheme):
    page = browser.new_page(viewport=SCREENS["desktop"], color_scheme=scheme)
    page.goto(root + "notebooks/dtype_casts.html")
    for selector in (".rooflab-table td", ".rooflab-note", "article p a", ".highlight .c1", ".search-button-field"):
        assert page.locator(f"{selector}:visible").first.evaluate(CONTRAST) >= 4.5, selector
    page.close()


def test_search_finds_a_triton_knob(page, root):
    page.goto(root + "knowledge/cdna3.html")
    page.locator("button.search-button__button:visible").first.click()
    box = page.locator("input[name=q]:visible")
    box.fill("waves_per_eu")  # Strict: two search boxes would fail here.
    box.press("Enter")
    page.locator("#search-results a[href*='wave_sizing.html']").first.wait_for()
    page.locator("#search-results a[href*='rdna4.html']").first.wait_for()
    assert page.url.endswith("search.html?q=waves_per_eu")


@pytest.mark.parametrize(
    ("query", "target", "words"),
    [
        (
            "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: "
            "65536. Reducing block sizes or `num_stages` may help.",
            "knowledge/porting.html",
            "shared memory",
        ),
        ("RuntimeError: HIP error: invalid device function", "knowledge/porting.html", "invalid device function"),
        ("Unable to open /dev/kfd read-write: Permission denied", "knowledge/porting.html", "/dev/kfd"),
        ("Llama-3-8B decode ceiling H100", "notebooks/llm_ceilings.html", "llama-3-8b"),
        ("dry run", "manual/inspect.html", None),
        ("RX 9070 XT", "gpus/rx9070xt.html", None),
    ],
)
def test_the_first_hit_opens_at_the_answer(browser, root, query, target, words):
    page = browser.new_page(viewport=SCREENS["phone"], reduced_motion="reduce")
    page.goto(f"{root}search.html?q={quote(query)}")
    page.locator("#search-results a").first.click()
    page.wait_for_url(f"{root}{target}*")
    assert not words or words in page.locator(":target").inner_text()
    page.close()


def test_on_a_phone_the_drawer_closes_and_a_plot_opens(browser, root):
    page = browser.new_page(viewport=SCREENS["phone"], reduced_motion="reduce")
    page.goto(root + "gpus/mi300x.html")
    page.locator(".secondary-toggle:visible").first.click()
    page.locator("dialog[open] a[href='#specs']").click()
    assert page.locator("dialog[open]").count() == 0
    page.locator("article img").click()
    page.wait_for_url(root + "_images/mi300x.png")
    page.close()


def test_the_menu_leads_to_a_chapter_and_its_notebook(page, root):
    page.goto(root + "index.html")
    if page.viewport_size == SCREENS["phone"]:
        page.locator(".primary-toggle:visible").first.click()
    page.locator(".bd-docs-nav a[href='notebooks/dtype_casts.html']").click()
    with page.expect_download() as download:
        page.locator("article a[download]").click()
    assert download.value.suggested_filename == "dtype_casts.ipynb"
    assert '"parameters"' in Path(download.value.path()).read_text(encoding="utf-8")


def test_the_front_page_says_what_a_reader_gets_within_one_screen(browser, root):
    page = browser.new_page(viewport=SCREENS["desktop"])
    page.goto(root + "index.html")
    cards = [card.bounding_box() for card in page.locator(".rooflab-questions .sd-card").all()]
    assert len(cards) == 4
    assert max(card["y"] + card["height"] for card in cards) < SCREENS["desktop"]["height"]
    page.close()


def test_llms_txt_points_to_plain_text_of_every_page():
    targets = re.findall(r"^- \[.*?\]\((.*?)\)", (SITE / "llms.txt").read_text(encoding="utf-8"), re.MULTILINE)
    pages = {path.relative_to(SITE).with_suffix(".md").as_posix() for path in SITE.glob("[!_]*/*.html")}
    assert {urljoin("/", target)[1:] for target in targets} == pages
    assert [target for target in targets if not (SITE / target).read_text(encoding="utf-8").startswith("# ")] == []


def test_the_links_of_the_plain_text_lead_somewhere():
    targets = set()
    for path in [*SITE.glob("*.md"), *SITE.glob("[!_]*/*.md"), *SITE.glob("notebooks/*.ipynb")]:
        text, name = path.read_text(encoding="utf-8"), path.relative_to(SITE).as_posix()
        move = move_links if path.suffix == ".md" else move_notebook_links
        move(text if path.suffix == ".md" else json.loads(text), name, lambda target, _: targets.add(target))
    assert "_images/mi300x.png" in targets
    assert [target for target in targets if not (SITE / target).is_file()] == []
