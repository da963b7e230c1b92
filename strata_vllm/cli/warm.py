"""`strata warm`."""

import enum
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from strata_vllm.cli.output import (
    FOUND_FAULTS,
    AsJson,
    Failure,
    counted,
    print_json,
    print_table,
    progress,
    say,
)


class Form(enum.StrEnum):
    user = "user"
    system = "system"
    completion = "completion"


_FORM_WORDS = {
    Form.user: "the start of a user message",
    Form.system: "the system message",
    Form.completion: "the start of a raw prompt",
}


@dataclass
class Outcome:
    path: str
    tokens: int | None = None
    # None unless the server has --enable-prompt-tokens-details.
    cached_tokens: int | None = None
    error: str | None = None


def warm(
    documents: Annotated[list[Path], typer.Argument(help="UTF-8 files, or folders of them.")],
    url: Annotated[str, typer.Option(help="The vLLM server.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    form: Annotated[
        Form, typer.Option("--as", help="Where users' requests will have the document.")
    ] = Form.user,
    system: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The system message that comes before the user's."),
    ] = None,
    extra: Annotated[
        str, typer.Option(metavar="JSON", help="More request fields, such as cache_salt or tools.")
    ] = "{}",
    api_key: Annotated[str | None, typer.Option(envvar="VLLM_API_KEY", metavar="KEY")] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests in flight.")] = 4,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for each request.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Send documents to a server, so that they are cached before users come.

    Only a request that starts with the same tokens hits, so send them in the form that users will.
    Exits with 1 if a document failed.
    """
    import asyncio

    from strata_vllm.cli.client import Client

    if system and form is not Form.user:
        raise Failure("--system goes only with --as user")
    fields = _fields(extra)
    opening = [{"role": "system", "content": _read(system)}] if system else []
    outcomes = [Outcome(str(path)) for path in dict.fromkeys(_files(documents))]
    if not outcomes:
        raise Failure("there are no documents in " + ", ".join(map(str, documents)))

    async def send(client: Client, name: str, outcome: Outcome) -> None:
        try:
            request = _request(_read(Path(outcome.path)), form, opening)
            outcome.tokens, outcome.cached_tokens = await client.prefill(
                {"model": name} | fields | request
            )
        except Failure as error:
            outcome.error = str(error).removeprefix(f"{outcome.path}: ")

    async def send_all() -> str:
        async with Client(url, api_key, timeout) as client:
            name, waiting = await client.find_model(model), iter(outcomes)
            with progress("Warming", len(outcomes)) as advance:

                async def work() -> None:
                    for outcome in waiting:
                        await send(client, name, outcome)
                        advance(1)

                await asyncio.gather(*(work() for _ in outcomes[:concurrency]))
            return name

    _report(asyncio.run(send_all()), form, outcomes, as_json)


def _fields(extra: str) -> dict[str, Any]:
    try:
        fields = json.loads(extra)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise Failure(f'--extra must be a JSON object such as {{"cache_salt": "a"}}, not {extra}')
    return fields


def _files(documents: list[Path]) -> Iterator[Path]:
    def stop(error: OSError) -> None:
        raise error

    for document in documents:
        if not document.is_dir():
            document.stat()
            yield document
            continue
        for folder, folders, names in os.walk(document, onerror=stop):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            yield from filter(Path.is_file, paths)


def _read(path: Path) -> str:
    try:
        # Line ends stay as they are, since they are tokens too.
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Failure(f"{path}: byte {error.start} is not UTF-8: save it as UTF-8 text") from None
    except OSError as error:
        raise Failure(f"{path}: {error.strerror}") from None
    if not text:
        raise Failure(f"{path}: it is empty")
    return text


def _request(text: str, form: Form, opening: list[dict[str, str]]) -> dict[str, Any]:
    if form is Form.completion:
        return {"prompt": text}
    # Many chat templates refuse a conversation with no user message.
    closing = [{"role": "user", "content": "?"}] if form is Form.system else []
    return {"messages": [*opening, {"role": form.value, "content": text}, *closing]}


def _report(model: str, form: Form, outcomes: list[Outcome], as_json: bool) -> None:
    sent = [outcome for outcome in outcomes if not outcome.error]
    failed, tokens = len(outcomes) - len(sent), sum(outcome.tokens or 0 for outcome in sent)
    if as_json:
        totals = {"tokens": tokens, "failed": failed}
        print_json({"model": model, "as": form, "documents": outcomes} | totals)
    else:
        if sent:
            rows = ((o.path, _figure(o.tokens), _figure(o.cached_tokens)) for o in sent)
            print_table(("Document", "Tokens", "Already cached"), rows)
        for outcome in outcomes:
            if outcome.error:
                say(f"failed: {outcome.path}: {outcome.error}")
        say(
            f"Warmed {model} with {counted(len(sent), 'document')} ({counted(tokens, 'token')}) "
            f"as {_FORM_WORDS[form]}; {failed:,} failed."
        )
    raise typer.Exit(FOUND_FAULTS if failed else 0)


def _figure(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
