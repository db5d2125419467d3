from rooflab.report.plots import Plot
from rooflab.report.variants import NOTHING_COMPILED, NOTHING_MEASURED, grid, provenance, sweep_plot, timing_plot


def timed(gpu, arch, variant, **others):
    times = {"time_us": 10, "low_us": 9, "high_us": 11, "tflops": 5, "gb_s": 7, "size": "M=1,N=2", "dtype": "fp16"}
    return {"evidence": "measured", "gpu": gpu, "arch": arch, "variant": variant, **times, **others}


def test_a_grid_has_a_line_a_target_and_a_column_a_variant():
    rows = [
        {"evidence": "compiled", "triton": "3.9.0", "arch": arch, "variant": variant, "vgprs": vgprs, "error": error}
        for arch, variant, vgprs, error in [
            ("gfx942", "a", 8, None),
            ("gfx942", "b", None, "no"),
            ("sm_90", "a", 9, None),
        ]
    ]
    assert [line.split() for line in repr(grid(rows, "vgprs", "T")).splitlines()[1:]] == [
        ["target", "a", "b"], ["gfx942", "8", "does", "not", "compile"], ["sm_90", "9", "-"],
        ["Compiled", "by", "Triton", "3.9.0."], ["b", "on", "gfx942:", "no"],
    ]  # fmt: skip


def test_a_failed_variant_fails_in_every_cell_that_it_would_have_filled():
    rows = [
        {"evidence": "emulated", "variant": variant, "x": x, "y": x, "error": None if x else "no", "arch": "gfx942"}
        for variant, x in [("broken", None), ("right", 1), ("right", 2)]
    ]
    across = repr(grid(rows, "y", "", down={"variant": "variant"}, across="x")).split()
    assert across[:9] == ["variant", "1", "2", "broken", "fails", "fails", "right", "1", "2"]
    down = repr(grid(rows, "y", "", down={"x": "x"})).split()
    assert down[:9] == ["x", "broken", "right", "1", "fails", "1", "2", "fails", "2"]


def test_with_no_rows_each_view_says_why():
    assert NOTHING_COMPILED in repr(grid([], "vgprs", "T"))
    assert NOTHING_MEASURED in repr(timing_plot([], "T")) and NOTHING_MEASURED in repr(sweep_plot([], "T", "x", "x"))


def test_nvidia_is_called_a_control_until_an_amd_card_is_measured():
    rows = [timed("h100-sxm", "sm_90", "a", triton="3.6.0", date="2026-01-02"), timed("h100-sxm", "sm_90", "library")]
    assert provenance(rows).startswith("Measured on h100-sxm (Triton 3.6.0, 2026-01-02). No AMD card")
    assert "No AMD card" not in provenance([*rows, timed("mi300x", "gfx942", "a")])


def test_the_caption_names_twins_and_failures():
    rows = [timed("g", "gfx942", "a"), timed("g", "gfx942", "b", same_code_as="a")]
    plot = timing_plot([*rows, timed("g", "gfx942", "c", time_us=None, error="wrong")], "T")
    assert isinstance(plot, Plot)
    assert "'b' is the same code as 'a'" in plot.alt and "'c' was not timed: wrong" in plot.alt
