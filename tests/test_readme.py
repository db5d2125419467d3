"""The README's headline figures are those of the stored results."""

import json
from statistics import geometric_mean

from rooflab.files import bundled

ROW_WISE = ("softmax", "layernorm", "rmsnorm", "cross_entropy", "rotary_embedding", "reduce")


def test_headline_figures():
    stored = json.loads((bundled("data") / "results" / "h100-sxm" / "kernels.json").read_text(encoding="utf-8"))
    rows = [row for row in stored["rows"] if row["table"] == "bench"]

    def speed(kernels, baseline=None, size=lambda label: "=" not in label):
        chosen = [row for row in rows if row["kernel"] in kernels and size(row["size"])]
        ratios = [row["baselines_us"][baseline or row["baseline"]] / row["time_us"] for row in chosen]
        return f"{geometric_mean(ratios):.2f}×"

    attention = (speed(["flash_attention"], name, lambda label: "=" in label) for name in ("SDPA flash", "SDPA cuDNN"))
    q8 = (speed(["q8_matmul"], "16-bit weights", label.__eq__) for label in ("decode", "large"))
    mlp = (speed(["fused_mlp"], size=label.__eq__) for label in ("large", "xlarge"))
    readme = (bundled("data").parent / "README.md").read_text(encoding="utf-8")
    for figure in (speed(["matmul"]), "; ".join(attention), speed(ROW_WISE), "; ".join(mlp), "; ".join(q8)):
        assert f"| {figure} |" in readme
