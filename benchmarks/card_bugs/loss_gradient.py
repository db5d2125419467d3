"""Cross entropy's backward pass loads one incoming gradient, though an unreduced loss has one for each token."""

import sys

import torch
import triton
import triton.language as tl

FIXED = tl.constexpr("--fixed" in sys.argv)


@triton.jit
def loss_backward(logits_ptr, labels_ptr, dloss_ptr, dlogits_ptr, CLASSES: tl.constexpr):
    token, classes = tl.program_id(0), tl.arange(0, CLASSES)
    logits = tl.load(logits_ptr + token * CLASSES + classes)
    p = tl.exp(logits - tl.max(logits))
    slope = p / tl.sum(p) - (classes == tl.load(labels_ptr + token)).to(tl.float32)
    dloss = tl.load(dloss_ptr + token if FIXED else dloss_ptr)  # fault: the first token's, for all
    tl.store(dlogits_ptr + token * CLASSES + classes, slope * dloss)


logits = torch.randn(8, 256, device="cuda", requires_grad=True)
labels, dloss = torch.randint(0, 256, (8,), device="cuda"), torch.rand(8, device="cuda")
dlogits = torch.empty_like(logits)
loss_backward[(8,)](logits, labels, dloss, dlogits, 256)
torch.nn.functional.cross_entropy(logits, labels, reduction="none").backward(dloss)
torch.testing.assert_close(dlogits, logits.grad)
