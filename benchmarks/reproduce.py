"""Repeats the figures of docs/performance.md, one process at a time, and writes `report.md` with plots to a folder.

Those that need a GPU are left out on a machine without one. The plots need matplotlib.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class Run(NamedTuple):
    command: str  # A script and its arguments, with {out} and {text} to be filled in.
    devices: tuple[str, ...]
    bars: str = ""  # A pattern for the titles of the columns to draw.
    labels: int = 1  # How many columns name a row.


GPU, CPU, BOTH = ("gpu",), ("cpu",), ("gpu", "cpu")
RUNS = {
    "attention": Run("attention.py --plot {out}/attention.svg", GPU),
    "compare": Run("compare.py {out}/compare.json all --plot {out}/compare.svg", GPU),
    "attention-features": Run("attention_features.py", GPU),
    "decode": Run("decode.py", BOTH, "floor|bare|Transom|peer", 2),
    "prefill": Run("prefill.py", BOTH, ".*TFLOP/s"),
    "throughput": Run("throughput.py", GPU, "output tokens/s"),
    "throughput-small": Run("throughput.py 128/128", CPU),
    "scheduling": Run("scheduling.py", CPU),
    "serving": Run("serving.py", GPU),
    "families": Run("families.py --windows 16384", GPU),
    "startup": Run("startup.py", GPU, ".*, s", 2),
    "startup-small": Run("startup.py --shape smollm2-135m --engines Transom", CPU, ".*, s", 2),
    "loading": Run("loading.py", GPU),
    "trainer": Run("trainer.py", GPU),
    "training": Run("training.py", GPU),
    "grpo": Run("grpo_steps.py", GPU),
    "lora": Run("lora.py", GPU, "ms a step", 3),
    "structured": Run("structured.py", GPU, "ms a step"),
    "speculative": Run("speculative.py", GPU, "ms a token"),
    "speculative-64": Run("speculative.py --batch 64", GPU, "ms a token"),
    "acceptance": Run("acceptance.py", CPU),
    "speculative-mtp": Run("speculative.py --shape qwen3.5-9b", GPU, "ms a token"),
    "epochs": Run("epochs.py", GPU),
    "replicas": Run("replicas.py", CPU),
    "attention-portable": Run("attention.py --backend portable", GPU),
    "backends": Run("backends.py", GPU, "output tokens/s", 2),
    "sampling": Run("sampling.py", GPU),
    "precision": Run("precision.py", CPU),
    "invariance": Run("invariance.py", GPU),
    "invariance-small": Run("invariance.py --runs 12 --length 24 --tokens 1000", CPU),
    "perplexity": Run("perplexity.py {text}", CPU, "Perplexity"),
    "scaling": Run("scaling.py", CPU),
    "pool-size": Run("pool_size.py", CPU),
}


def has_gpu() -> bool:
    """Asked of another process, since JAX would keep the card's memory."""
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(probe, capture_output=True, text=True, check=True).stdout.strip() == "gpu"


def plot(output: str, run: Run, path: Path) -> None:
    """Bars for the first table in `output`. A cell that holds no number gets none."""
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), output.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    columns = [index for index, title in enumerate(titles) if re.fullmatch(run.bars, title) and rows[0][index]]
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(rows) * len(columns)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(columns)
    for place, column in enumerate(columns):
        cells = {index: row[column] for index, row in enumerate(rows) if re.fullmatch(r"[\d,.]+", row[column])}
        if cells:
            values = [float(cell.replace(",", "")) for cell in cells.values()]
            bars = axes.barh([index + place * height for index in cells], values, height, label=titles[column])
            axes.bar_label(bars, list(cells.values()), padding=2)
    axes.set_yticks(
        [index + 0.4 - height / 2 for index in range(len(rows))], [", ".join(row[: run.labels]) for row in rows]
    )
    axes.set_title(output.split("\n|")[0] if not output.startswith("|") else path.stem, fontsize="medium")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    figure.legend(loc="outside lower center", ncols=len(columns))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder for the report")
    parser.add_argument("--text", type=Path, help="prose for the perplexity, which is left out without it")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="NAME", help=", ".join(RUNS))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    available, report, failed = BOTH if has_gpu() else CPU, ["# Measurements\n"], []
    for name, device in [(each, device) for each in args.only for device in RUNS[each].devices]:
        run, title = RUNS[name], f"{name} on the {device.upper()}"
        if device not in available or ("{text}" in run.command and args.text is None):
            report.append(f"## {title}\n\nLeft out: it needs {'--text' if device in available else 'a GPU'}.\n")
        else:
            print(title, file=sys.stderr, flush=True)
            script, *options = (word.format(out=args.out, text=args.text) for word in run.command.split())
            env = os.environ | ({"JAX_PLATFORMS": "cpu"} if device == "cpu" else {})
            command = [sys.executable, Path(__file__).with_name(script), *options]
            done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=False)
            image = args.out / (f"{name}-{device}.svg" if run.bars else f"{name}.svg")
            report.append(f"## {title}\n\n`{run.command}`\n\n{done.stdout}")
            if done.returncode:
                failed.append(title)
                report.append(f"It failed with status {done.returncode}.\n")
            elif run.bars or "--plot" in options:
                if run.bars:
                    plot(done.stdout, run, image)
                report.append(f"![{title}]({image.name})\n")
        (args.out / "report.md").write_text("\n".join(report))
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
