"""What a kernel finds in the tensors that it allocates."""

from dataclasses import replace

import pytest
import torch

from rooflab.frontends.torch.poison import count_poisoned
from rooflab.kernels import find_workload
from rooflab.measure.calls import call

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("guarded", [False, True])
def test_new_tensors_are_poisoned(device, guarded):
    def launcher(x):
        return [x.new_empty(2, 3, dtype=dtype) for dtype in (*FLOATS, torch.int32, torch.bool)]

    workload = replace(find_workload("softmax"), launcher=launcher)
    (*floats, integers, flags), _ = call(workload, {"x": torch.ones(1, device=device)}, guarded)
    assert all(each.cpu().float().isnan().all() for each in floats)
    assert (integers == 2**31 - 1).all() and flags.all()
    assert [count_poisoned(each.T) for each in floats] == [6, 6, 6, 6, 0, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_computed_nan_is_not_taken_for_poison(device):
    zeros = torch.zeros(4, device=device)
    assert count_poisoned(zeros / zeros) == count_poisoned(zeros.half() / zeros.half()) == 0
