"""Notebooks are committed as sources: papermill fills them, and the book shows what it made."""

import ast

import nbformat
import pytest

from rooflab.files import bundled

NOTEBOOKS = sorted(bundled("notebooks").glob("*.ipynb"))


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def test_the_public_chapters_are_there():
    assert {path.stem for path in NOTEBOOKS} >= {
        "dtype_casts", "wmma_v2", "wave_sizing", "lane_masks", "portable_math",
        "tuning_steps", "ceilings", "kernels", "llm_ceilings", "wrong_on_amd", "lds_banks", "predicting_time",
        "hip_waves", "hip_wmma", "compiled_model",
    }  # fmt: skip


def test_it_is_valid_and_has_no_outputs(notebook):
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.source for cell in code if cell.outputs or cell.execution_count is not None] == []
    assert "papermill" not in notebook.metadata
    assert notebook.metadata.kernelspec.name == "python3"


def test_it_has_one_parameters_cell_with_the_common_defaults(notebook):
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    defaults = {node.targets[0].id: ast.literal_eval(node.value) for node in ast.parse(cell.source).body}
    assert (defaults["gpu"], defaults["mode"], defaults["quick"]) == ("auto", "auto", False)
