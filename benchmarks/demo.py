"""Asks a real server about a long document: cold, from DRAM, and from disk after a restart."""

import signal
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from harness import Completion, Server, ServerError, has_gpu
from harness.strata import count, strata

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = Path(__file__).parent.parent / "LICENSE"
QUESTION = "In one sentence, what does this licence allow?"

console = Console(markup=False, highlight=False)


def ask(server: Server) -> Completion:
    messages = [{"role": "user", "content": f"{DOCUMENT.read_text()}\n\n{QUESTION}"}]
    return server.chat(messages, max_tokens=40, ignore_eos=False)


def run(folder: str) -> list[tuple[str, Completion, float]]:
    """Each answer, with the tokens that the named tier supplied."""
    config = strata(dram_size="1GiB", disk_path=folder, disk_size="2GiB")
    # A CPU multiplies 32-bit numbers faster than 16-bit ones.
    args = ["--max-model-len", 4096, *([] if has_gpu() else ["--dtype", "float32"])]
    engine = "the GPU" if has_gpu() else "the CPU engine"
    console.print(f"[1/5] Starting vllm serve {MODEL} on {engine}")
    with console.status("working"), Server(MODEL, config, args) as server:
        server.complete("Hello", 1)
        console.print("[2/5] Asking about the Apache licence, with nothing cached")
        rows = [("cold", ask(server), 0.0)]
        console.print("[3/5] Emptying vLLM's own cache, and asking again")
        server.reset_gpu_cache()
        rows.append(("from DRAM", ask(server), count(server, "hit_tokens", tier="dram")))
    console.print("[4/5] Restarting the server")
    with console.status("working"), Server(MODEL, config, args) as server:
        server.complete("Hello", 1)
        console.print("[5/5] Asking again")
        rows.append(("from disk", ask(server), count(server, "hit_tokens", tier="disk")))
    return rows


def main() -> int:
    # As an exception, so that the server and the folder are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="strata-demo-", dir="/var/tmp") as folder:
            rows = run(folder)
    except (ServerError, KeyboardInterrupt) as error:
        console.print(str(error) or "Stopped.")
        return 1
    cold = rows[0][1]
    table = Table("", "First token", "Speed-up", "Cached tokens", "Same answer")
    for name, answer, loaded in rows:
        table.add_row(
            name,
            f"{answer.ttft_s * 1e3:,.0f} ms",
            f"{cold.ttft_s / answer.ttft_s:.1f}x",
            f"{loaded:,.0f} of {answer.prompt_tokens:,}",
            "" if answer is cold else "yes" if answer.tokens == cold.tokens else "no",
        )
    console.print(table, f"Q: {QUESTION}\nA: {cold.text.strip()}")
    return 0 if all(loaded for _, _, loaded in rows[1:]) else 1


if __name__ == "__main__":
    sys.exit(main())
