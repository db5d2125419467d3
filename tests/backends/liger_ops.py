"""Liger-Kernel's ops, forward and backward, as an ordinary GPU script: `rooflab inspect liger_ops.py`.

It needs `pip install liger-kernel`. Arguments after `--` choose among the ops.
"""

import sys
import traceback
from importlib import import_module

import torch

ROWS, HIDDEN, VOCAB = 2048, 1024, 4096


def data(*shape, dtype=torch.bfloat16, grad=True):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=grad)


def ids(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, device="cuda", dtype=dtype)


x, w, logits, labels = data(ROWS, HIDDEN), data(HIDDEN), data(ROWS, VOCAB), ids(VOCAB, ROWS)
head, heads, angles = data(VOCAB, HIDDEN), data(2, 8, 512, 64), data(1, 512, 64, grad=False)
frozen, per_token = logits.detach(), data(4, 128, dtype=torch.float32, grad=False)
OPS = {
    "attn_res.LigerAttnResFunction": (data(4, 2, 512, HIDDEN), w, w, 1e-6),
    "cross_entropy.LigerCrossEntropyFunction": (logits, labels, None),
    "dyt.LigerDyTFunction": (x, data(1), w, w),
    "experimental.embedding.LigerEmbeddingFunction": (data(VOCAB, HIDDEN, dtype=torch.float32), labels),
    "fused_add_rms_norm.LigerFusedAddRMSNormFunction": (x, x, w, 1e-6),
    "fused_ce_tvd.LigerFusedCETVDFunction": (logits, frozen, labels),
    "fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction": (x, head, labels),
    "fused_linear_jsd.LigerFusedLinearJSDFunction": (x, head, x.detach(), head.detach()),
    "fused_linear_kl_div.LigerFusedLinearKLDivFunction": (x, head, frozen),
    "fused_moe.LigerFusedMoEFunction": (
        x, data(8, 1024, HIDDEN), data(8, HIDDEN, 512), ids(8, ROWS, 2, dtype=torch.int32), data(ROWS, 2),
    ),
    "fused_neighborhood_attention.LigerFusedNeighborhoodAttentionFunction": (heads, heads, heads),
    "geglu.LigerGELUMulFunction": (x, x),
    "group_norm.LigerGroupNormFunction": (data(16, 32, HIDDEN), data(32), data(32), 32, 8, 1e-6),
    "grpo_loss.GrpoLossFunction": (
        data(4, 129, VOCAB), per_token, per_token, ids(VOCAB, 4, 128), data(4, grad=False), ids(2, 4, 128),
        1.0, 0.04, 0.2, 0.4, False,
    ),
    "jsd.LigerJSDFunction": (logits, frozen),
    "kl_div.LigerKLDivLossFunction": (logits, frozen),
    "layer_norm.LigerLayerNormFunction": (x, w, w, 1e-6),
    "llama4_rope.LigerLlama4RopeFunction": (
        heads.transpose(1, 2), heads.transpose(1, 2), data(512, 32, dtype=torch.complex64, grad=False),
    ),
    "mhc.LigerMHCPreFunction": (data(ROWS, 4, HIDDEN), data(ROWS, 4, dtype=torch.float32)),
    "mlp.LigerMLPFunction": (x[None], head, head, data(HIDDEN, VOCAB)),
    "modulated_rms_norm.LigerModulatedRMSNormFunction": (x, w, x, x, 1e-6),
    "multi_token_attention.LigerMultiTokenAttentionFunction": (data(2, 4, 128, 128), data(4, 4, 3, 3), None, 1, 1),
    "poly_norm.LigerPolyNormFunction": (x, data(3), data()),
    "qwen2vl_mrope.LigerQwen2VLMRopeFunction": (heads, heads, *[data(3, 2, 512, 64, grad=False)] * 2, [8, 12, 12]),
    "relu_squared.LigerReLUSquaredFunction": (x,),
    "rms_norm.LigerRMSNormFunction": (x, w, 1e-6),
    "rope.LigerRopeFunction": (heads, heads, angles, angles),
    "softmax.LigerSoftmaxFunction": (x,),
    "sparsemax.LigerSparsemaxFunction": (x, -1),
    "swiglu.LigerSiLUMulFunction": (x, x),
    "tvd.LigerTVDLossFunction": (logits, frozen),
}  # fmt: skip

failed = []
for path, arguments in OPS.items():
    module, _, function = path.rpartition(".")
    if sys.argv[1:] and module not in sys.argv[1:]:
        continue
    try:
        result = getattr(import_module(f"liger_kernel.ops.{module}"), function).apply(*arguments)
        (result[0] if isinstance(result, tuple) else result).sum().backward()
    except Exception:
        traceback.print_exc(-4)
        failed.append(module)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
