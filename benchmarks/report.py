"""Rewrite the speed tables and the plot in the docs from benchmarks/results.

    python benchmarks/report.py

A table follows a comment such as `<!-- table: gpu_layers -->`, which names a function of tables.py.
"""

import re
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
        return f"<!-- table: {found[1]} -->\n{markdown(getattr(tables, found[1])())}\n"

    return re.sub(r"<!-- table: (\w+) -->\n(\|.*\n)*", table, page)


def plot(file: Path) -> None:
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


def main() -> None:
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8")), "utf-8")
    plot(ROOT / "docs" / "speed.png")


if __name__ == "__main__":
    main()
