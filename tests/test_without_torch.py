"""A machine without Triton, as a Mac is, or without torch as well."""

import json
import os
import subprocess
import sys

import pytest

from rooflab.files import bundled

# With None in sys.modules, importing fails and find_spec finds nothing, just as for a package that is absent.
HIDE = "import sys; sys.modules.update(dict.fromkeys({names!r}))\n"
CONFIG = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16",
}  # fmt: skip
TRACE = {"traceEvents": [{"ph": "X", "cat": "kernel", "name": "my_gemm", "ts": 0, "dur": 12.5, "args": {}}]}


@pytest.fixture
def rooflab_without(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8")
    (tmp_path / "trace.json").write_text(json.dumps(TRACE), encoding="utf-8")
    (tmp_path / "kernel.py").write_text("import triton\nKERNEL_TYPE = 'softmax'\nkernel_fn = None\n", encoding="utf-8")

    def run(names, line):
        """The packages are hidden at start-up, so that child processes and notebook kernels lack them too."""
        (tmp_path / "hide").mkdir()
        (tmp_path / "hide" / "sitecustomize.py").write_text(HIDE.format(names=names), encoding="utf-8")
        path = os.pathsep.join([str(tmp_path / "hide"), *map(os.path.abspath, sys.path)])
        command = [sys.executable, "-m", "rooflab", *line.split()]
        env = {**os.environ, "PYTHONPATH": path}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("specs mi300x", "gfx942"),
        ("detect --json", '"devices"'),
        ("roofline --gpu mi300x --dtype bf16 --flops 1e12 --bytes 1e9 --plot roof.png", "compute"),
        ("llm config.json --gpu mi300x --json", '"parameters": 8030261248'),
        ("profile trace.json", "my_gemm"),
    ],
)
def test_these_need_neither(rooflab_without, line, expected):
    done = rooflab_without(["torch", "triton"], line)
    assert (done.returncode, done.stderr) == (0, "")
    assert expected in done.stdout


@pytest.mark.parametrize("names", [["triton"], ["torch", "triton"]], ids="+".join)
@pytest.mark.parametrize(
    "line",
    ["inspect matmul --gpu mi300x", "inspect kernel.py --gpu mi300x", "verify softmax", "bench softmax", "tune softmax",
     "trial kernel.py"],
)  # fmt: skip
def test_the_rest_say_what_to_install(rooflab_without, names, line):
    done = rooflab_without(names, line)
    assert (done.returncode, done.stdout) == (2, "")
    (message,) = done.stderr.splitlines()
    assert "install" in message
    assert any(name in message.lower() for name in names)


@pytest.mark.parametrize(
    "chapter",
    [
        pytest.param(name, marks=() if name in ("ceilings", "dtype_casts", "hip_wmma") else pytest.mark.wide)
        for name in sorted(path.stem for path in bundled("notebooks").glob("*.ipynb"))
    ],
)
def test_a_chapter_runs_without_triton_and_compiles_nothing(rooflab_without, tmp_path, chapter):
    from rooflab.store.runs import read_executed

    done = rooflab_without(["triton"], f"run {chapter} -p quick true --json")
    assert done.returncode == 0, done.stdout + done.stderr
    result = read_executed(tmp_path / json.loads(done.stdout)["jobs"][0]["output"])
    assert result.triton is None
    assert not result.compiled
