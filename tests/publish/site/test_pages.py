import html
import json

import nbformat
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it.renderer import RendererHTML
from myst_parser.config.main import MdParserConfig
from myst_parser.parsers.mdit import create_md_parser

from rooflab.hardware import find_gpu
from rooflab.publish.site import overviews
from rooflab.publish.site.chapters import as_markdown, chapter_page
from rooflab.publish.site.extension import ChapterLexer
from rooflab.publish.site.markup import escape
from rooflab.publish.site.sources import gather
from rooflab.store import Result

MYST = create_md_parser(MdParserConfig(enable_extensions={"attrs_block", "colon_fence", "dollarmath"}), RendererHTML)
HOSTILE = "<script>x</script> | [a](javascript:b) $c$ {raw}`d`\n\n:::\n# e"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("\\`*_[]()<>|$&{}~#!%+-=:;.1a \n", min_size=1).filter(str.strip))
@example(HOSTILE)
@example("1. waves_per_eu")
def test_escaped_text_reads_as_itself(text):
    assert MYST.render(escape(text)) == f"<p>{html.escape(' '.join(text.split()), quote=False)}</p>\n"


def measured(label, system, **row):
    rows = [{"table": "times", "gpu": label, "evidence": "measured", "time_us": 12.5, **row}]
    return Result(
        "kernels", label, {}, {"os": system, "arch": "gfx942", "device": HOSTILE}, rows, {"times": ["kernel"]}
    )


@pytest.fixture(scope="module")
def made():
    results = [
        measured("mi300x", "Linux", kernel=HOSTILE, size="large", dtype="bf16", tflops=8, gb_s=4000),
        measured("mi300x-cpx", "Linux", kernel="in a partition"),
        measured("radeon-rx-7800-xt", "Windows", kernel="unlisted"),
        Result("kernels", "mi308x", {}, {"os": "Linux"}, [{"table": "", "evidence": "compiled"}]),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overviews, "all_gpus", lambda: [find_gpu(name) for name in ("mi100", "mi300x", "mi308x")])
        return overviews.generate(results, {"kernels": "The kernels"})


@pytest.fixture(scope="module")
def pages(made):
    return {name: content.decode() for name, content in made.items() if not name.endswith(".png")}


@pytest.mark.parametrize(("host", "has_button"), [("github.com", True), ("git.example.org", False)])
def test_a_repository_on_any_host_can_be_cloned(made, host, has_button):
    """The theme fails the build if it is asked for the button of a host that it does not know."""
    staged, _ = gather(made, {}, {}, f"https://{host}/owner/rooflab")
    assert f"git clone https://{host}/owner/rooflab" in staged["manual/tutorial.md"].decode()
    assert (b"repository_url" in staged["_config.yml"]) == has_button


def test_a_gpus_page_has_its_specs_and_its_partitions_measurements(pages):
    text = pages["gpus/mi300x.md"]
    assert "| Compute units | 304 |" in text
    assert "| bandwidth (GB/s) | 5300 |" in text
    assert "| in a partition | 12.5 |" in text
    assert "| unlisted | 12.5 |" in pages["gpus/radeon-rx-7800-xt.md"]


def test_contributed_text_stays_text(pages):
    text = pages["gpus/mi300x.md"]
    assert text.count(escape(HOSTILE)) == 3  # Two stamps and one cell.
    assert "<script" not in text.replace("\\<", "")


def test_unknown_peaks_give_no_roofline_and_no_zero(pages):
    assert "None can be drawn" in pages["gpus/mi308x.md"]
    assert "| [MI308X](mi308x.md) | gfx942 | 80 | \\- | \\- |" in pages["generated/comparison"]


def test_the_support_table_claims_only_what_was_done(pages):
    assert [line.split(" | ")[2:] for line in pages["generated/support"].splitlines()[2:]] == [
        ["untested", "untested |"],
        ["**measured**: kernels, kernels (mi300x-cpx)", "untested |"],
        ["emulated only", "untested |"],
        ["untested", "**measured**: kernels |"],
    ]
    assert "No AMD card" not in pages["generated/measured-on"]
    assert "| compiled only |" in overviews._support([find_gpu("h200")], {})


def test_a_chapter_keeps_its_kernel_in_view_and_its_tables_in_the_plain_text(tmp_path):
    v4 = nbformat.v4
    shown = v4.new_output("display_data", {"text/plain": "vgprs 96", "text/html": "see: knowledge/cdna3.md#fp8"})
    cells = [
        v4.new_markdown_cell("# Title\n\nSee [it](x.md)."),
        v4.new_code_cell("gpu = 'mi300x'", metadata={"tags": ["injected-parameters"]}),
        v4.new_code_cell("@triton.jit\ndef kernel(): ...\nchapter.record('a')"),
        v4.new_code_cell("def helper(): ...", metadata={"tags": ["hide-input"]}),
        v4.new_code_cell("chapter.record('b')", outputs=[shown], metadata={"papermill": {"duration": 1}}),
    ]
    path = tmp_path / "one.ipynb"
    path.write_text(json.dumps(v4.new_notebook(cells=cells)), encoding="utf-8")
    notebook = chapter_page(path, path, "")
    assert [cell["metadata"] for cell in notebook["cells"]] == [{}, {}, {"tags": ["hide-input"]}]
    assert 'href="../knowledge/cdna3.html#fp8"' in notebook["cells"][2]["outputs"][0]["data"]["text/html"]
    text = as_markdown(notebook)
    assert all(part in text for part in ('href="one.ipynb"', "[it](x.md)", "def helper", "vgprs 96"))
    assert "no outputs: it failed." in as_markdown(chapter_page(path, None, "it failed"))


def test_a_kernel_in_a_string_is_highlighted_as_code():
    cell = 'KERNEL = """\n__global__ void k() {}  // A comment.\n"""\nimport torch\n'
    kinds = {word.strip(): str(kind) for kind, word in ChapterLexer().get_tokens(cell)}
    assert (kinds["// A comment."], kinds["import"]) == ("Token.Comment.Single", "Token.Keyword.Namespace")
    assert "".join(word for _, word in ChapterLexer().get_tokens(cell)) == cell
