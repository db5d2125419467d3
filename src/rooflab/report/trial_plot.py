"""The progress of a candidate's trials."""

from collections.abc import Sequence

from rooflab.report.plots import COLOURS, INK, Plot, figure, finish, legend
from rooflab.store.trials import Entry


def plot_trials(name: str, entries: Sequence[Entry]) -> Plot:
    """Each trial's time and the best so far. At least one must have been kept."""
    kept = [entry for entry in entries if entry.verdict == "keep"]
    best, is_modelled = kept[-1], kept[-1].evidence == "modelled"
    fig, ax = figure(f"{name}: {best.problem} on {best.gpu}", "trial", f"{'predicted ' * is_modelled}time (µs)")
    numbers, times = [entry.trial for entry in kept], [entry.time_us for entry in kept]
    ax.step([*numbers, entries[-1].trial], [*times, best.time_us], where="post", color=COLOURS[0], label="best so far")
    ax.plot(numbers, times, "o", color=COLOURS[0], markersize=8, label="kept")
    if reverted := [(entry.trial, entry.time_us) for entry in entries if entry.verdict == "revert" and entry.time_us]:
        ax.plot(*zip(*reverted, strict=True), "s", color=COLOURS[1], markerfacecolor="white", label="reverted")
    if failed := [entry.trial for entry in entries if not entry.time_us]:
        along_top = ax.get_xaxis_transform()
        ax.plot(failed, [0.97] * len(failed), "X", color=COLOURS[1], transform=along_top, label="failed, not timed")
    if best.time_us and best.pct_roof:
        ax.axhline(best.time_us * best.pct_roof / 100, color=INK, linewidth=1, linestyle="--", label="the roof")
    ax.set_xlim(entries[0].trial - 0.5, entries[-1].trial + 0.5)
    ax.set_ylim(0, 1.15 * max(entry.time_us or 0 for entry in entries))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    legend(fig, ax)
    return finish(fig, evidence=["measured", "modelled"] if best.pct_roof and not is_modelled else best.evidence)
