"""What the commands print. Names come from files and servers, so all text is printed as text."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

FOUND_FAULTS = 1
COULD_NOT_RUN = 2


class Failure(Exception):
    """A command cannot do its work. The message names the fix."""


def plain(text: object) -> str:
    """The text with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(text: str = "") -> None:
    print(plain(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(result: Any) -> None:
    print(json.dumps(msgspec.to_builtins(result), indent=2))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column holds names, and the others figures."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    figures = [Column(title, justify="right", no_wrap=True) for title in titles[1:]]
    table = Table(Column(titles[0], overflow="fold"), *figures, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    # In a pipe, a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that any thread can call to advance the bar."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task(label, total=total))


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly
    except (Failure, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        print(f"strata: {plain(message)}", file=sys.stderr)
        raise typer.Exit(COULD_NOT_RUN) from None
