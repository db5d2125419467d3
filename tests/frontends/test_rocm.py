"""The stand-in for ROCm, read by the parsers that were written for the real tools."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import rooflab
from rooflab.frontends.rocm import home
from rooflab.hardware import AMD_TARGETS, example_gpu
from rooflab.hardware.detect.identify import identify
from rooflab.hardware.detect.live import detect_machine
from rooflab.hardware.detect.pasted import read_capture
from rooflab.hardware.detect.prefixes import tidy
from rooflab.hardware.detect.programs import locate

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the tools are POSIX shell scripts")
COMMANDS = ["rocminfo", "amd-smi static", "amd-smi static --json", "rocm-smi", "rocm-smi --showproductname --json"]


def output(root, command):
    name, *arguments = command.split()
    return subprocess.run([root / "bin" / name, *arguments], capture_output=True, text=True, check=True, env={}).stdout


@pytest.mark.parametrize("name", [*AMD_TARGETS, "mi308x", "mi300a"])
def test_each_tool_describes_the_card(name):

    gpu = example_gpu(name)
    root = home.rocm_folder(gpu, "7.1.2", None)
    for command in COMMANDS:
        [reading] = read_capture("\n".join(tidy(output(root, command)))).values()
        [seen] = reading.sightings
        assert (identify(seen).gpu.id, seen.arch) == (gpu.id, gpu.arch), command
        assert seen.compute_units == (None if "rocm-smi" in command else gpu.compute_units // gpu.dies)
    assert output(root, "hipconfig --version").startswith("7.1.2") and output(root, "offload-arch") == f"{gpu.arch}\n"
    assert json.loads(output(root, "amd-smi version --json"))[0]["rocm_version"] == "7.1.2"
    assert (root / ".info" / "version").read_text("utf-8") == "7.1.2\n"


def test_a_question_with_no_answer_is_refused():
    with pytest.raises(subprocess.CalledProcessError) as refused:
        output(home.rocm_folder(example_gpu("mi300x"), "7.0.0", None), "amd-smi reset")
    assert "no answer for: reset" in refused.value.stderr


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_library_finds_it_without_clang_and_detect_does_not(monkeypatch, has_cache):
    pytest.importorskip("triton")
    if not has_cache:
        monkeypatch.setenv("ROOFLAB_CACHE", __file__)
    monkeypatch.setenv("HIPCXX", "no-such-clang")
    monkeypatch.setattr(home, "_is_installed", lambda: False)
    real, before = detect_machine(ask_torch=False), (os.environ["PATH"], os.environ.get("ROCM_HOME"))

    def library():
        from torch.utils import cpp_extension

        with home.with_rocm(example_gpu("rx9070xt")):
            assert "gfx1201" in subprocess.check_output(["rocminfo"], text=True)
            import amdsmi

            [card] = amdsmi.amdsmi_get_processor_handles()
            assert amdsmi.amdsmi_get_gpu_asic_info(card)["device_id"] == "0x7550"
            assert Path(cpp_extension.ROCM_HOME, ".info", "version").is_file()
            assert cpp_extension.ROCM_HOME not in (locate("rocminfo") or "")
            return detect_machine(ask_torch=False)

    found = rooflab.emulate(library, gpu="rx9070xt").result
    assert (found.devices, found.versions["rocm"]) == (real.devices, real.versions["rocm"])
    assert (os.environ["PATH"], os.environ.get("ROCM_HOME")) == before
