"""Rewrite the tables and the plots in the docs from benchmarks/results.

    python benchmarks/report.py

A table follows a comment such as `<!-- table: gpu_layers -->`, which names a function of tables.py,
or such as `<!-- table: cuda-experts -->`, which names a result that is a table already.
"""

import re
import statistics
from collections import defaultdict
from pathlib import Path

import tables
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"


def markdown(table: tables.Table) -> str:
    heading, *rows = ([*map(str, row)] for row in table)
    for row, above in reversed([*zip(rows[1:], rows, strict=False)]):
        row[0] = "" if row[0] == above[0] else row[0]
    lines = [
        "|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (heading, *rows)
    ]
    return "\n".join([lines[0], "|" + "---|" * len(heading), *lines[1:]])


def rewritten(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        name = found[1]
        own = (
            tables.from_rows(tables.load(*name.split("-")))
            if "-" in name
            else getattr(tables, name)()
        )
        return f"<!-- table: {name} -->\n{markdown(own)}\n"

    return re.sub(r"<!-- table: ([\w-]+) -->\n(\|.*\n)*", table, page)


def plot_quality(file: Path, model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    """A line joins each maker's points that no smaller one of its own beats."""
    by_maker, figure = defaultdict(list), Figure(figsize=(8, 5), layout="constrained")
    for each in sorted(tables.quality_results(), key=lambda each: (each["bits"], each["prose"])):
        if each["model"] == model:
            by_maker[each["maker"]].append(each)
    axes = figure.subplots()
    for maker in sorted(by_maker, key=lambda maker: (maker not in tables.METHODS, maker)):
        points, is_own = by_maker[maker], maker in tables.METHODS
        seconds = statistics.median(each["core_seconds"] for each in points)
        cost = f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
        pairs = [(each["bits"], each["prose"]) for each in points]
        label = f"{'kbit ' * is_own}{maker} ({cost})"
        (marks,) = axes.plot(*zip(*pairs, strict=True), "o" if is_own else "x", label=label)
        best = [
            pair for i, pair in enumerate(pairs) if pair[1] <= min(kl for _, kl in pairs[: i + 1])
        ]
        axes.plot(*zip(*best, strict=True), "-" if is_own else ":", color=marks.get_color())
    axes.set(xlabel="bits per weight", ylabel="KL from the float model, nats", yscale="log")
    axes.set_title(f"{model.rpartition('/')[2]}, on prose")
    axes.legend(title="Maker (median time on one core)")
    axes.grid(alpha=0.3)
    figure.savefig(file, dpi=100)


def plot_speed(file: Path) -> None:
    found, figure = tables.load("cuda", "layers"), Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, format, name, style in (
        ("kbit NF4", "nf4", "kbit", "o-"),
        ("kbit int8", "int8", "kbit", "o-"),
        ("bitsandbytes NF4", "nf4", "bitsandbytes", ".--"),
        ("PyTorch int4", "nf4", "torch int4", ".--"),
    ):
        by_rows = {t["rows"]: t["device_us"] for t in found[format] if t["shape"] == tables.LARGE}
        speeds = {rows: us["dense"] / us[name] for rows, us in by_rows.items() if name in us}
        axes.plot([*speeds], [*speeds.values()], style, label=label)
    axes.axhline(1, color="gray", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([*by_rows], [*map(str, by_rows)])
    axes.minorticks_off()
    axes.set(xlabel="rows", ylabel="speed relative to bf16", ylim=(0, None))
    axes.set_title("A 14336 x 4096 weight on an H100")
    axes.legend()
    figure.savefig(file, dpi=100)


def plot_models(file: Path) -> None:
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    rates = {row["Model"]: row["Batch size 1"] for row in tables.load("cuda", "generate")}
    peers = {row["Model"]: row["Batch size 1"] for row in tables.load("cuda", "generate_peers")}
    rates = {name: rate for name, rate in peers.items() if not name.startswith("kbit")} | rates
    steps = tables.load("cuda", "fine_tuning")
    times = {row["QLoRA step"]: float(row["2 x 2048 tokens"].split()[0]) for row in steps}
    labels = "Generation at batch size 1, tokens/s", "QLoRA step on 2 x 2048 tokens, ms"
    for axes, bars, label in zip(figure.subplots(1, 2), (rates, times), labels, strict=True):
        colors = ["C0" if name.endswith("optimized") else "darkgray" for name in bars]
        axes.bar_label(axes.barh([*bars], [*bars.values()], color=colors), fmt="%.0f", padding=3)
        axes.set(xlabel=label, xmargin=0.15)
        axes.invert_yaxis()
    figure.suptitle("Llama-3-8B's shape on an H100")
    figure.savefig(file, dpi=100)


def main() -> None:
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8")), "utf-8")
    plot_models(ROOT / "docs" / "models.png")
    plot_speed(ROOT / "docs" / "speed.png")
    plot_quality(ROOT / "docs" / "quality.png")


if __name__ == "__main__":
    main()
