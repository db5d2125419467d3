"""`rooflab llm`."""

import math
from collections.abc import Mapping
from typing import Any

from rooflab.files import GIB, PathLike
from rooflab.hardware import Device
from rooflab.models.amounts import count
from rooflab.models.checkpoint import read_config
from rooflab.models.llm import Deployment, Serving
from rooflab.models.roofline import answer_each, as_device, is_several
from rooflab.report.table import Report, Table, format_value
from rooflab.verdict import Entry, decide

_ROOFS = ("peak", "achievable")
_CEILING_COLUMNS = {
    "roof": "roof", "decode_tokens_s": "decode (tokens/s)", "decode_step_ms": "per step (ms)", "decode_bound": "bound",
    "prefill_tokens_s": "prefill (tokens/s)", "first_token_ms": "first token (ms)", "prefill_bound": "bound",
}  # fmt: skip
_OPERATION_COLUMNS = {
    "op": "operation", "gflop": "GFLOP", "mb": "MB", "intensity": "FLOP/byte", "bound": "bound",
    "floor_us": "floor (µs)", "pct": "% of time",
}  # fmt: skip
_RANKED_COLUMNS = {
    "gpu": "GPU", "gib": "GiB", "fits": "fits", "min_gpus": "cards needed", "peak_decode": "decode (tokens/s)",
    "achievable_decode": "achievable", "peak_prefill": "prefill (tokens/s)", "achievable_prefill": "achievable",
}  # fmt: skip


def _gib(size: float) -> str:
    return f"{format_value(round(size / GIB, 3))} GiB"


def _answer(placed: Deployment, memory_gib: float | None, reserve_gib: float | None) -> dict[str, Any]:
    serving, model = placed.serving, placed.serving.model
    ceilings = {roof: placed.ceilings(roof) for roof in _ROOFS}
    shown = "peak" if ceilings["peak"]["decode_tokens_s"] else "achievable"
    operations = {phase: placed.breakdown(phase, shown)[0] for phase in ("decode", "prefill")}
    return {
        "model_type": model.model_type, "gpu": placed.device.label, "gpus": placed.gpus, "batch": serving.batch,
        "input_len": serving.input_len, "output_len": serving.output_len, "weights": serving.main_format.name,
        "kv": serving.kv, "dtype": placed.roofs_of(serving.main_format.arithmetic).dtype,
        "parameters": model.parameters, "active_parameters": model.active_parameters,
        "weight_bytes_by_format": serving.weight_bytes, "kv_bytes_per_token": serving.kv_bytes_per_token,
        "state_bytes": model.state_bytes, **placed.memory(memory_gib, reserve_gib), **ceilings,
        "operations": {"roof": shown, **operations}, "evidence": "modelled", "notes": placed.notes(),
    }  # fmt: skip


def _fits(data: Mapping[str, Any]) -> str:
    if data["fits"] is None:
        return "unknown, so this answer is incomplete; give the GPU's memory with --memory"
    most = data["max_batch"]
    room = f"at most {most:,} sequence{'s' * (most != 1)} of this length" if most else "no room for a sequence"
    needs = f"needs {data['min_gpus']:,} such GPUs" if data["min_gpus"] else "fits no number of such GPUs"
    return f"yes: {room}" if data["fits"] else f"NO: {room}; this batch {needs}"


def _request(data: Mapping[str, Any]) -> str:
    return f"batch {data['batch']:,}, {data['input_len']:,} tokens in and {data['output_len']:,} out"


def _facts(data: Mapping[str, Any]) -> list[str]:
    formats = " and ".join(f"{_gib(size)} in {name}" for name, size in data["weight_bytes_by_format"].items())
    return [
        f"parameters: {data['parameters']:,}, of which {data['active_parameters']:,} are active",
        f"weights: {formats}",
    ]


def _ceiling_rows(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A row for each roof, with no figures if the model does not fit."""
    return [
        {"roof": roof, "fits": data["fits"], **(dict.fromkeys(data[roof]) if data["fits"] is False else data[roof])}
        for roof in _ROOFS
    ]


def _one(data: Mapping[str, Any], device: Device, windowed: bool) -> list[Table]:
    state = " until a window is full" * windowed
    state += f", and {data['state_bytes']:,} a sequence" if data["state_bytes"] else ""
    memory = data["memory_bytes"]
    held = f" of {_gib(memory)}, less {_gib(data['reserve_bytes'])} reserved for the runtime" if memory else ""
    facts = [
        *_facts(data),
        f"KV cache: {_gib(data['kv_bytes'])} in {data['kv']}, {data['kv_bytes_per_token']:,} bytes a token{state}",
        f"together: {_gib(data['weight_bytes'] + data['kv_bytes'])}{held}",
        f"fits: {_fits(data)}",
    ]
    tables = [
        Table([], title=f"{data['model_type']} on {data['gpus']} x {device.title}: {_request(data)}", notes=facts)
    ]
    if data["fits"] is False:
        advice = "It has no speed, since it does not fit. Try more --gpus, narrower --weights or a smaller cache."
        return [*tables, Table([], notes=[advice, *data["notes"]])]
    tables.append(Table(_ceiling_rows(data), _CEILING_COLUMNS, f"Ceilings, multiplying in {data['dtype']} (modelled)"))
    for phase, heading in (("decode", "One decode step"), ("prefill", "One prompt")):
        rows = [
            row
            | {"gflop": row["flops"] / 1e9, "mb": (row["bytes"] + row["repeated_bytes"]) / 1e6}
            | {"pct": round(100 * row["share"], 1)}
            for row in data["operations"][phase]
        ]
        tables.append(Table(rows, _OPERATION_COLUMNS, f"{heading}, all layers, {data['operations']['roof']} roof"))
    return [*tables, Table([], notes=data["notes"])]


def _ranked_row(data: Mapping[str, Any]) -> dict[str, Any]:
    ceilings = data["when_fitting"] or (data if data["fits"] is None else None)
    rates = {
        f"{roof}_{phase}": ceilings and ceilings[roof][f"{phase}_tokens_s"]
        for roof in _ROOFS
        for phase in ("decode", "prefill")
    }
    gib = data["memory_bytes"] and round(data["memory_bytes"] / data["gpus"] / GIB, 1)
    return {"gpu": data["gpu"], "gib": gib, "fits": data["fits"], "min_gpus": data["min_gpus"], **rates}


def _ranked(answers: list[dict[str, Any]], notes: list[str], missing: bool) -> Report:
    answers.sort(
        key=lambda one: ((one["when_fitting"] or {}).get("gpus", math.inf), -(_ranked_row(one)["peak_decode"] or 0))
    )
    rows, first = [_ranked_row(answer) for answer in answers], answers[0]
    title = f"{first['model_type']}, {_request(first)}: fewest cards first, then fastest decode (modelled)"
    legend = [
        f"'fits' is for {first['gpus']:,} of each card, with a reserve for the runtime. Where more are needed, the "
        "ceilings are for that many.",
        "Cards are counted by memory alone. Tensor parallelism also needs a count that divides the attention heads.",
        "A dash is an unknown figure. Name one GPU for its details and sources.",
    ]
    verdicts = {answer["fits"] for answer in answers}
    table = Table(rows, _RANKED_COLUMNS, title, [*_facts(first), *legend, *notes])
    outcome = decide([Entry.of("result", verdicts == {False} and not missing, missing or True not in verdicts)])
    return Report({"ranking": answers, "notes": notes}, [table], outcome)


def llm(
    config: PathLike | Mapping[str, Any],
    gpu: object,
    batch: int | str = 1,
    input_len: int | str = 1024,
    output_len: int | str = 256,
    gpus: int | str = 1,
    weights: str | None = None,
    kv: str | None = None,
    memory_gib: float | None = None,
    reserve_gib: float | None = None,
) -> Report:
    """Whether a model fits, and its ceilings. `config` is a `config.json`, its folder or content, or a built-in name.

    A list for `gpu`, or "all", gives a `ranking`. `weights` and `kv` are by default the checkpoint's own formats.
    `memory_gib` and `reserve_gib` are per GPU: by default the card's own memory, and a tenth of it.
    """
    settings, cards = read_config(config), count("number of GPUs", gpus)
    serving = Serving.of(settings, weights, kv, batch, input_len, output_len)
    multimodal = "text_config" in settings or "vision_config" in settings
    notes = ["Only the text part of this multimodal model is counted."] * multimodal

    def with_enough_cards(device: Device) -> dict[str, Any]:
        data = _answer(Deployment(serving, device, cards), memory_gib, reserve_gib)
        enough = data["min_gpus"] and Deployment(serving, device, max(cards, data["min_gpus"]))
        return data | {"when_fitting": enough and {"gpus": enough.gpus, **{r: enough.ceilings(r) for r in _ROOFS}}}

    if is_several(gpu):
        answers, left_out, missing = answer_each(gpu, with_enough_cards)
        return _ranked(answers, notes + left_out, missing)
    device = as_device(gpu)
    data = _answer(Deployment(serving, device, cards), memory_gib, reserve_gib)
    data["notes"][:0] = notes
    outcome = decide([Entry.of("result", data["fits"] is False, data["fits"] is None)])
    tables = _one(data, device, windowed=any(one.window for one in serving.model.attention))
    return Report(data, tables, outcome, records=_ceiling_rows(data))
