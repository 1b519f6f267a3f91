"""Runs the same workloads through Transom and, where it is installed, vLLM, and reports the ratios.

Both get random weights, token ids and temperature 1. Each runs in a process of its own, and only one is timed at a
time. Figures are added to a JSON file, so the table can be filled in a model at a time. Two figures make a ratio
only if they were measured on one machine with no reboot between them.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from contenders import CONTENDERS, VLLM_PATH_HELP, Contender, Job, available, environment
from shapes import config_of
from workloads import SPEED, Arrivals, Decode, Figure, Prompts, Queue, Rollouts, SharedPrompt, Workload


class Race(NamedTuple):
    """A model, and what it is timed on.

    Without `kv_gib`, each engine has its defaults and the card to itself. With it, both get that much KV cache and 256
    sequences. With `jax_share`, which is Transom's share of an 80 GB card, they also start side by side.
    """

    config: dict[str, Any]
    workloads: list[Workload]
    kv_gib: int | None = None
    jax_share: float | None = None
    fp8: bool = False  # Both the weights and the KV cache.
    batch_invariant: bool = False

    @property
    def has_experts(self) -> bool:
        return any("experts" in name for name in self.config)

    def options(self, engine: str) -> dict[str, Any]:
        options = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if self.fp8 else {}
        options |= {"batch_invariant": True} if self.batch_invariant else {}
        if self.kv_gib and engine == "Transom":  # Its default, unless it is given only a share of the card.
            options["max_num_batched_tokens"] = 8192
        return options | ({"kv_cache_memory_bytes": self.kv_gib * 2**30, "max_num_seqs": 256} if self.kv_gib else {})


_MOE_WORKLOADS = [Decode(1, 1024), Decode(64, 1024), Queue(1024, 128, 128), Queue(64, 2048, 128)]
_HYBRID_WORKLOADS = [Decode(1, 1024), Decode(64, 1024), Queue(64, 2048, 128), Rollouts(256, 2048)]
_LONG_ANSWERS = Race(
    config_of("llama-3.1-8b"), [Queue(256, 1000, 1000), Rollouts(256, 2048)], kv_gib=20, jax_share=0.48
)
RACES = {
    "llama-3.1-8b": Race(
        config_of("llama-3.1-8b"),
        [
            *(Decode(*size) for size in [(1, 1024), (8, 1024), (64, 2048), (128, 512)]),
            *(Queue(*size) for size in [(2048, 128, 128), (512, 1000, 1000), (128, 2048, 128)]),
            Rollouts(256, 2048),
            SharedPrompt(128, 8192, 256),
            Arrivals(12, 200, 1000, 200),
        ],
    ),
    "llama-3.1-8b-20-gib": _LONG_ANSWERS,
    "llama-3.1-8b-invariant": _LONG_ANSWERS._replace(batch_invariant=True),
    "llama-3.1-8b-fp8": Race(
        config_of("llama-3.1-8b"),
        [Decode(1, 1024), Decode(64, 2048), Queue(2048, 128, 128), Queue(256, 1000, 1000), Queue(128, 2048, 128)],
        kv_gib=20,
        jax_share=0.44,
        fp8=True,
    ),
    # TensorRT-LLM publishes its speed on this workload.
    "llama-3.1-8b-fp8-long-queue": Race(config_of("llama-3.1-8b"), [Queue(3000, 1000, 1000)], fp8=True),
    "llama-3.2-1b": Race(
        config_of("llama-3.2-1b"),
        [Decode(1, 1024), Decode(64, 1024), Queue(2048, 128, 128), Rollouts(256, 2048)],
        kv_gib=6,
        jax_share=0.15,
    ),
    "qwen3-1.7b": Race(
        config_of("qwen3-1.7b"),
        [Decode(1, 1024), Decode(32, 1024), Queue(2048, 128, 128), Rollouts(96, 2048)],
        kv_gib=8,
        jax_share=0.2,
    ),
    "gemma-3-4b": Race(
        config_of("gemma-3-4b"),
        [Decode(1, 1024), Decode(32, 1024), Queue(1024, 128, 128), Queue(16, 16000, 256)],
        kv_gib=10,
        jax_share=0.31,
    ),
    "qwen3-30b-a3b-12-layers": Race(
        config_of("qwen3-30b-a3b") | {"num_hidden_layers": 12}, _MOE_WORKLOADS, kv_gib=4, jax_share=0.33
    ),
    "qwen3-30b-a3b": Race(config_of("qwen3-30b-a3b"), _MOE_WORKLOADS, kv_gib=12),
    "qwen3.5-9b": Race(config_of("qwen3.5-9b"), _HYBRID_WORKLOADS, kv_gib=20),
    "qwen3.5-35b-a3b-12-layers": Race(
        config_of("qwen3.5-35b-a3b") | {"num_hidden_layers": 12}, _HYBRID_WORKLOADS, kv_gib=8, jax_share=0.46
    ),
    "gpt-oss-20b": Race(config_of("gpt-oss-20b"), _MOE_WORKLOADS, kv_gib=8),
}
# Small enough for a CPU, to try the script itself.
TRIAL = Race(
    config_of("smollm2-135m") | {"num_hidden_layers": 1, "vocab_size": 1024},
    [Decode(2, 256), Queue(8, 32, 16), Rollouts(8, 64), SharedPrompt(4, 256, 16), Arrivals(8, 8, 32, 16)],
)
_READY = "ready to be timed"
_JAX_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def race_of(model: str) -> Race:
    return TRIAL if model == "trial" else RACES[model]


def warm_up(engine: Contender) -> None:
    """Runs steps of many sizes, since vLLM compiles some Triton kernels only when a step first needs them."""
    engine.warm_up()
    prompts = Prompts(engine.vocab_size, seed=0)
    for tokens in (2**power for power in range(4, 15)):
        engine.seconds([Job(prompts(min(tokens, 1024)), 1) for _ in range(max(tokens // 1024, 1))])
    engine.seconds([Job(prompts(16), 1 + number // 4, logprobs=number % 2 == 0) for number in range(256)])


def measure(workload: Workload, engine: Contender) -> list[Figure]:
    """Times a workload. Its prompts and lengths follow from the workload alone, so they are the same in every race."""
    return workload.measure(engine, Prompts(engine.vocab_size, seed=zlib.crc32(repr(workload).encode())))


def run_engine(args: argparse.Namespace) -> None:
    """Runs in an engine's own process: starts it, waits for its turn, and records each workload as it ends."""
    [model] = args.models
    race = race_of(model)
    engine = CONTENDERS[args.contender](race.config, race.options(args.contender))
    warm_up(engine)
    if race.has_experts:  # vLLM compiles its experts' kernel again for some counts of tokens that only these bring.
        for workload in race.workloads:
            workload.measure(engine, Prompts(engine.vocab_size, seed=1))
    print(_READY, flush=True)
    sys.stdin.readline()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    figures = []
    for workload in race.workloads:
        figures += measure(workload, engine)
        results = read_results(args.results)
        results.setdefault(model, {})[args.contender] = engine.facts() | {"boot": boot, "figures": figures}
        args.results.write_text(json.dumps(results, indent=1))


def read_results(path: Path) -> dict[str, dict[str, Any]]:
    return json.loads(path.read_text()) if path.exists() else {}


def run_race(model: str, engines: list[str], args: argparse.Namespace) -> list[str]:
    """Starts some engines side by side, times them in turn, and returns the names of those that failed."""
    share = race_of(model).jax_share
    with contextlib.ExitStack() as stack:
        processes = {}
        for engine in engines:
            env = environment(engine, args.vllm_path) | ({_JAX_SHARE: str(share)} if share else {})
            command = [sys.executable, __file__, str(args.results), model, f"--contender={engine}"]
            process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes[engine] = stack.enter_context(process)
            stack.callback(process.kill)
        for process in processes.values():
            for line in process.stdout:
                if line.strip() == _READY:
                    break
                sys.stderr.write(line)
        for process in processes.values():
            sys.stderr.write(process.communicate("\n")[0])
        return [f"{engine} on {model}" for engine, process in processes.items() if process.returncode]


class Row(NamedTuple):
    model: str
    label: str
    unit: str
    ours: float
    peer: float | None

    @property
    def ratio(self) -> float | None:
        """How many times better Transom is: faster, or with a lower latency."""
        if self.peer is None:
            return None
        return self.ours / self.peer if self.unit == SPEED else self.peer / self.ours


def rows_of(results: dict[str, dict[str, Any]]) -> list[Row]:
    rows = []
    for model, engines in results.items():
        ours, peer = engines.get("Transom", {}), engines.get("vLLM", {})
        comparable = peer.get("figures", []) if peer.get("boot") == ours.get("boot") else []
        peers = {label: value for label, _, value in comparable}
        rows += [Row(model, label, unit, value, peers.get(label)) for label, unit, value in ours.get("figures", [])]
    return rows


def print_table(results: dict[str, dict[str, Any]]) -> None:
    rows = rows_of(results)
    print("| model | workload | unit | Transom | vLLM | ratio |\n" + "|---" * 6 + "|")
    for row in rows:
        digits = 0 if row.unit == SPEED else 1
        peer = f"{row.peer:,.{digits}f} | {row.ratio:.2f}x" if row.peer else " | "
        print(f"| {row.model} | {row.label} | {row.unit} | {row.ours:,.{digits}f} | {peer} |")
    print()
    for model, engines in results.items():
        if ratios := [row.ratio for row in rows if row.model == model and row.unit == SPEED and row.peer]:
            print(f"- {model}: the geometric mean of the speed ratios is {statistics.geometric_mean(ratios):.2f}x.")
        for engine, result in engines.items():
            facts = ", ".join(f"{name} {value}" for name, value in result.items() if name not in ("boot", "figures"))
            print(f"- {model}, {engine}: {facts}")


def plot(rows: list[Row], path: Path) -> None:
    """Draws each ratio as a bar that starts at 1, on a log scale, in two columns with a heading for each model."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    columns: list[list[Row | str]] = [[], []]
    for model, group in itertools.groupby(rows, lambda row: row.model):
        columns[2 * len(columns[0]) >= len(rows)].extend([model, *group])
    height = max(map(len, columns))
    figure = Figure(figsize=(11, 0.8 + 0.17 * height), layout="constrained")
    for axes, lines in zip(figure.subplots(1, 2, sharex=True), columns, strict=True):
        ratios = {place: line.ratio for place, line in enumerate(lines) if isinstance(line, Row)}
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(lines)), [getattr(line, "label", line) for line in lines], fontsize=8)
        for label, line in zip(axes.get_yticklabels(), lines, strict=True):
            label.set_fontweight("normal" if isinstance(line, Row) else "bold")
        axes.set(xscale="log", ylim=(height - 0.5, -0.5))
        axes.set_xticks([0.4, 1, 2, 6], ["0.4x", "1x", "2x", "6x"], fontsize=8)
        axes.minorticks_off()
        axes.tick_params(left=False)
    figure.suptitle("Transom against vLLM: further right is better", fontsize=10)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file that holds the figures")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(RACES)}, all, or trial on a CPU")
    parser.add_argument("--engines", nargs="+", choices=CONTENDERS, help="default: those that are installed")
    parser.add_argument("--vllm-path", type=Path, help=VLLM_PATH_HELP)
    parser.add_argument("--plot", type=Path, help="an image to draw the ratios in")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        run_engine(args)
        return
    models = list(RACES) if args.models == ["all"] else args.models
    if unknown := [model for model in models if model not in (*RACES, "trial")]:
        parser.error(f"unknown model {unknown[0]}")
    engines = args.engines or available(args.vllm_path)
    failed = []
    for model in models:
        for group in [engines] if race_of(model).jax_share else [[engine] for engine in engines]:
            failed += run_race(model, group, args)
    results = read_results(args.results)
    print_table(results)
    if args.plot and (compared := [row for row in rows_of(results) if row.peer]):
        plot(compared, args.plot)
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
