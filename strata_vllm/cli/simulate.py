"""`strata simulate`."""

import re
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from strata_vllm.cli.output import AsJson, Failure, print_json, print_table, progress, say
from strata_vllm.config import GIB, MIB, format_size, parse_settings, parse_size

_MOST_BYTES = 1 << 56
_MOST_SIZES = 64


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def simulate(
    trace: Annotated[
        Path, typer.Argument(metavar="TRACE", help="Mooncake JSON Lines, gzipped or not.")
    ],
    dram_size: Annotated[
        list[str] | None, _option("SIZE", "DRAM cache. Repeat it or use commas to compare sizes.")
    ] = None,
    disk_size: Annotated[
        list[str] | None, _option("SIZE", "Disk cache, likewise. Default: none.")
    ] = None,
    token_bytes: Annotated[
        str | None, _option("SIZE", "The KV of one token, over all layers and ranks.")
    ] = None,
    model: Annotated[
        str | None, _option("NAME", "A hub name or a folder, in place of --token-bytes.")
    ] = None,
    gpu_size: Annotated[str, _option("SIZE", "The GPU's own prefix cache. Default: none.")] = "0",
    placement: Annotated[str, _option("P", "tiered (the default) or flat.")] = "tiered",
    disk_rate: Annotated[str, _option("SIZE", "Read in a second. Default: 12GB.")] = "12GB",
    disk_write_rate: Annotated[str, _option("SIZE", "Written in a second. Default: 8GB.")] = "8GB",
    link_rate: Annotated[str, _option("SIZE", "DRAM to GPU in a second. Default: 50GB.")] = "50GB",
    prefill_rate: Annotated[
        float | None,
        _option("TOKENS", "Computed in a second. Default: 50000, less above 128KiB a token."),
    ] = None,
    block_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, max=1 << 16, help="Tokens for each of hash_ids.")
    ] = 512,
    as_json: AsJson = False,
) -> None:
    """Replay a request trace through the scheduler, to see what a cache of some size would do."""
    from strata_vllm.cache.policies.lru import LruPolicy
    from strata_vllm.scheduler.loads import SPLIT_SLOWNESS
    from strata_vllm.scheduler.planner import POLICIES
    from strata_vllm.simulator.machine import Machine
    from strata_vllm.simulator.sweep import sweep
    from strata_vllm.simulator.trace import TraceError, read_trace

    try:
        placement = parse_settings({"placement": placement}).placement
    except ValueError:
        raise Failure(f"--placement {placement!r} is not one of {', '.join(POLICIES)}") from None
    if not dram_size:
        raise Failure("give the size of the DRAM cache, such as --dram-size 64GiB (0 for none)")
    if prefill_rate is not None and not 1 <= prefill_rate <= 1e12:
        raise Failure(f"--prefill-rate {prefill_rate:g} is not from 1 to 1e12 tokens a second")
    each = _token_bytes(token_bytes, model)
    block = each * block_tokens
    sizes = _capacities("--dram-size", dram_size, block)
    pairs = list(product(sizes, _capacities("--disk-size", disk_size or ["0"], block)))
    if len(pairs) > _MOST_SIZES:
        raise Failure(f"that is {len(pairs)} pairs of sizes: give at most {_MOST_SIZES}")
    common = (
        _capacity("--gpu-size", gpu_size, block),
        _rate("--link-rate", link_rate),
        _rate("--disk-rate", disk_rate),
        _rate("--disk-write-rate", disk_write_rate),
        prefill_rate or 0,
    )
    machines = [Machine(each, dram, disk, *common) for dram, disk in pairs]
    try:
        requests = read_trace(trace.expanduser(), block_tokens)
    except TraceError as error:
        raise Failure(f"{trace}: {error}") from None

    cases = [(machine, kind) for machine in machines for kind in (POLICIES[placement], LruPolicy)]
    with progress("Replaying", len(cases) * len(requests.requests)) as advance:
        results = sweep(requests, cases, advance)
    runs = [
        {"dram_size": dram, "disk_size": disk, **asdict(ours), "lru": asdict(lru)}
        for (dram, disk), ours, lru in zip(pairs, results[::2], results[1::2], strict=True)
    ]
    summary = {
        "placement": placement,
        "requests": len(requests.requests),
        "prompt_tokens": requests.tokens,
        "token_bytes": each,
        "ceiling": requests.ceiling,
    }
    if as_json:
        print_json(summary | (runs[0] if len(runs) == 1 else {"runs": runs}))
        return
    _print(summary, runs)
    if len(runs) > 1:
        _plot(summary, runs)
    is_slow = SPLIT_SLOWNESS * machines[0].disk_rate < each * machines[0].tokens_per_s
    if is_slow and any(disk for _, disk in pairs):
        say("This disk is far slower than prefill, so most of its hits are recomputed instead.")
    if any(run["busy"] > 0.9 for run in runs):
        say("The modelled server is overloaded, so TTFT is mostly time in its queue.")


def _size(option: str, text: str, least: int, most: int = _MOST_BYTES) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise Failure(f"{option}: {error}") from None
    if not least <= size <= most:
        raise Failure(
            f"{option} {text.strip()} is not from {format_size(least)} to {format_size(most)}. "
            "A number with no unit counts bytes"
        )
    return size


def _rate(option: str, text: str) -> int:
    return _size(option, re.sub(r"(?i)\s*(/s(ec)?|ps)\s*$", "", text), MIB)


def _capacity(option: str, text: str, block: int) -> int:
    """Nothing, or at least a block."""
    return _size(option, text, 0) and _size(option, text, block)


def _capacities(option: str, texts: list[str], block: int) -> list[int]:
    for text in texts:
        if re.search(r"(^|,)\s*[1-9]\d*,\d+[\d.]*\s*[a-zA-Z]", text):
            raise Failure(
                f"{option} {text} could be one size or two: give every size its unit, "
                "with a point for decimals and no thousands separator"
            )
    return sorted({_capacity(option, part, block) for text in texts for part in text.split(",")})


def _token_bytes(text: str | None, model: str | None) -> int:
    if text is not None and model is None:
        return _size("--token-bytes", text, 1, GIB)
    if text is not None or model is None:
        raise Failure("give either --token-bytes (128KiB for Llama 3.1 8B) or --model")
    from strata_vllm.simulator.model import token_bytes

    try:
        return token_bytes(model)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Failure(f"--model {model}: {cause}. Check it, or give --token-bytes") from None


def _print(summary: dict[str, Any], runs: list[dict[str, Any]]) -> None:
    say(
        f"{summary['requests']:,} requests, {summary['prompt_tokens']:,} prompt tokens, "
        f"{format_size(summary['token_bytes'])} a token. "
        f"An unlimited cache would hit {summary['ceiling']:.1%}."
    )
    rows = [
        (
            name,
            format_size(run["dram_size"]),
            format_size(run["disk_size"]),
            f"{result['hit_rate']:.1%}",
            format_size(result["disk_read_bytes"]),
            format_size(result["disk_written_bytes"]),
            f"{result['ttft_p50_s']:.2f} s",
            f"{result['ttft_p99_s']:.2f} s",
        )
        for run in runs
        for name, result in ((summary["placement"], run), ("LRU", run["lru"]))
    ]
    print_table(("Policy", "DRAM", "Disk", "Hits", "Read", "Written", "TTFT p50", "p99"), rows)


def _plot(summary: dict[str, Any], runs: list[dict[str, Any]]) -> None:
    import plotext

    runs = sorted(runs, key=lambda run: run["dram_size"] + run["disk_size"])
    totals = [run["dram_size"] + run["disk_size"] for run in runs]
    # Evenly spaced, since sizes are usually doubled.
    places = list(range(len(runs)))
    lines = {
        "-": ("ceiling", [summary["ceiling"]] * len(runs)),
        ".": ("LRU", [run["lru"]["hit_rate"] for run in runs]),
        "*": (summary["placement"], [run["hit_rate"] for run in runs]),
    }
    figure = plotext.figure
    figure.clear()
    for marker, (_, rates) in lines.items():
        figure.draw(figure.signal(places, [100 * rate for rate in rates], marker=marker).lines())
    figure.ruler("x").ticks(places, [format_size(total) for total in totals])
    figure.ruler("y").lim(0, max(1, min(100, 110 * summary["ceiling"])))
    # In the title, since a legend would cover the lines.
    key = ", ".join(f"{marker} {label}" for marker, (label, _) in lines.items())
    figure.title(f"Hit rate in %, against DRAM plus disk ({key})")
    figure.plot_size(min(plotext.terminal.size()[0] or 80, 100), 20)
    print("\n" + figure.build().string(colorless=True))
