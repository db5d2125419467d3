"""A HIP program's NaNs, who wrote its elements, and its trials."""

import shutil
from pathlib import Path

import pytest

import rooflab

PROGRAM = """
#include <hip/hip_runtime.h>
#include <cmath>
__global__ void weights(float *w, float scale) {
  w[threadIdx.x] = expf(threadIdx.x * scale);
}
__global__ void normalise(const float *w, float *out, int n) {
  __shared__ float staged[128];
  staged[threadIdx.x] = w[threadIdx.x];
  __syncthreads();
  if (threadIdx.x < n) out[threadIdx.x] = staged[threadIdx.x] / staged[127];
}
int main(int, char **argv) {
  float *w, *out, result[128], sum = 0;
  hipMalloc(&w, sizeof result);
  hipMalloc(&out, sizeof result);
  weights<<<1, 128>>>(w, atof(argv[1]));
  normalise<<<1, 128>>>(w, out, atoi(argv[2]));
  hipMemcpy(result, out, sizeof result, hipMemcpyDeviceToHost);
  for (float each : result) sum += each;
  return !std::isfinite(sum);
}
"""


def test_nans_and_writers(hipcc, tmp_path):
    (source := tmp_path / "weights.hip").write_text(PROGRAM, "utf-8")
    hipcc("--offload-arch=gfx942", source, "-o", program := tmp_path / "weights")

    report = rooflab.emulate(program, 1, 128, gpu="mi300x", who_wrote="out[70]")
    [finding] = [each for launch in report.launches for each in launch["findings"]]
    assert (finding["rule"], finding["line"], finding["cost"]) == ("nan-source", 5, "it reaches `out[89]`")
    assert "`v_div_f32` of inf and inf gives NaN at" in finding["message"]
    assert "`out[70]` is 0. It was last stored at" in report.explanations[0]
    assert ":11, by block 0, wave 1, lane 6 of launch 2" in report.explanations[0]

    report = rooflab.emulate(program, 0.01, 100, gpu="mi300x")
    assert report.explanations == ["`out[100]`, which reached the host, was stored by no kernel."]


@pytest.mark.wide
def test_the_manuals_trials_of_a_reduction(tmp_path):
    examples, reasons = Path(__file__).parents[2] / "examples" / "reduce", []
    shutil.copy(examples / "check.h", tmp_path)
    for version in sorted(examples.glob("*.hip")):
        shutil.copy(version, tmp_path / "sum.hip")
        reasons.append(rooflab.trial(tmp_path / "sum.hip", "67108864", gpu="mi300x", arguments=[100003]).reason)
    assert "first version" in reasons[0] and "faster" in reasons[1] and "skips work" in reasons[2]
