"""The little of vLLM's HTTP API that `warm` needs."""

from typing import Annotated, Any, Self

import httpx
import msgspec

from strata_vllm.cli.output import Failure

_CONNECT_TIMEOUT_S = 10
_MOST_ERROR_CHARACTERS = 400


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    prompt_tokens_details: _Details | None = None


class _Completion(msgspec.Struct):
    usage: _Usage


class Client:
    """Every fault is a `Failure`."""

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        base = url.strip() if "://" in url else f"http://{url.strip()}"
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise Failure("the API key has characters that an HTTP header cannot hold")
        try:
            self._http = httpx.AsyncClient(
                base_url=base.rstrip("/").removesuffix("/v1") + "/v1",
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
                limits=httpx.Limits(max_connections=None),
            )
            if not 0 <= (self._http.base_url.port or 0) < 1 << 16:
                raise httpx.InvalidURL("the port is out of range")
        except httpx.InvalidURL as error:
            raise Failure(f"--url is not an address such as http://host:8000: {error}") from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._http.aclose()

    async def find_model(self, asked: str | None) -> str:
        """vLLM lists the model itself before its adapters."""
        served = [model.id for model in (await self._call("GET", "models", _Models)).data]
        if asked and asked not in served:
            raise Failure(f"the server has no model {asked!r}. It serves {', '.join(served)}")
        return asked or served[0]

    async def prefill(self, request: dict[str, Any]) -> tuple[int, int | None]:
        """The prompt's tokens, and how many of them were cached already."""
        path = "chat/completions" if "messages" in request else "completions"
        body = request | {"max_tokens": 1, "stream": False}
        usage = (await self._call("POST", path, _Completion, body)).usage
        return usage.prompt_tokens, (usage.prompt_tokens_details or _Details()).cached_tokens

    async def _call[R](self, method: str, path: str, kind: type[R], body: Any = None) -> R:
        url = self._http.base_url.join(path).copy_with(userinfo=b"")
        try:
            reply = await self._http.request(method, path, json=body)
        except httpx.TimeoutException:
            raise Failure(f"{url} did not answer in time: see --timeout") from None
        except httpx.HTTPError as error:
            reason = str(error).rstrip(".") or type(error).__name__
            raise Failure(f"cannot reach {url}: {reason}. Is the server up at --url?") from None
        if reply.status_code in (401, 403):
            raise Failure(f"{url} refused access: give its key with --api-key or VLLM_API_KEY")
        if not reply.is_success:
            raise Failure(f"{url} answered {reply.status_code}: {_complaint(reply)}")
        try:
            return msgspec.json.decode(reply.content, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Failure(f"{url} does not answer as vLLM does: {error}") from None


def _complaint(reply: httpx.Response) -> str:
    try:
        message = str(reply.json()["error"]["message"])
    except ValueError, LookupError, TypeError:
        message = reply.text
    hint = " For a model with none, use --as completion." if "chat template" in message else ""
    return " ".join(message.split())[:_MOST_ERROR_CHARACTERS] + hint
