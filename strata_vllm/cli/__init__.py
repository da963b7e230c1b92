"""The `strata` command. Whatever is slow to import waits until a command needs it."""

from typing import Annotated

import typer

from strata_vllm.cli import clear, doctor, inspect, simulate, verify, warm
from strata_vllm.cli.output import reporting_errors, say

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    doctor.doctor,
    inspect.inspect,
    verify.verify,
    clear.clear,
    warm.warm,
    simulate.simulate,
):
    app.command()(reporting_errors()(command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"strata {version('strata-vllm')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Set up, look into and look after Strata's KV cache for vLLM."""
