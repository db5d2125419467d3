import pytest

from rooflab.report.table import Report, Table
from rooflab.verdict import Entry, decide


def test_numbers_align_right_and_unknown_is_a_dash():
    table = Table(
        [{"gpu": "mi300x", "peak": 1307.4}, {"gpu": "mi308x", "peak": None}], {"gpu": "GPU", "peak": "TFLOP/s"}
    )
    assert repr(table).splitlines() == ["GPU     TFLOP/s", "mi300x     1307", "mi308x        -"]


def test_users_text_stays_text():
    table = Table([{"<b>": "<script>\x1b[2J"}], title="<i>", notes=["<u>"])
    assert not any(tag in table._repr_html_() for tag in ("<b>", "<script>", "<i>", "<u>"))
    assert "\x1b" not in repr(table)


def test_code_in_a_note_is_set_as_code():
    assert "<code>y[&lt;b&gt;]</code> is 1" in Table([], notes=["`y[<b>]` is 1"])._repr_html_()


def test_a_reports_fields_read_as_attributes_and_items():
    report = Report({"passed": True}, [])
    assert report.passed is report["passed"] is True
    assert not hasattr(report, "failed")
    assert "passed" in report and "failed" not in report
    with pytest.raises(TypeError, match="to_frame"):
        list(report)


@pytest.mark.parametrize(
    ("failed", "missing", "outcome"), [(0, 0, "passed"), (1, 0, "failed"), (1, 1, "failed"), (0, 1, "incomplete")]
)
def test_only_a_whole_clean_check_is_ok(failed, missing, outcome):
    report = Report({}, [], decide([Entry.of("stage", failed), Entry.of("stage", unchecked=missing)]))
    assert (report.data, report.ok) == ({"outcome": outcome}, outcome == "passed")


def test_a_report_becomes_a_frame():
    tables = [Table([], title="A headline"), Table([{"gpu": "mi300x", "peak": {"fp16": 1307.4}}], ["gpu"])]
    assert Report({}, tables).to_frame().to_dict("records") == [{"gpu": "mi300x", "peak.fp16": 1307.4}]
    assert Report({}, tables, records=[{"a": 1}]).to_frame().to_dict("records") == [{"a": 1}]
