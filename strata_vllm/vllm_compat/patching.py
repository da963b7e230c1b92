"""For what vLLM has no hook for: wrap one of its methods, or find its object on the stack."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


def call_before(owner: Any, method: str, first: Callable[..., None]) -> None:
    """Calls `first` with the arguments of each call of the method."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, wrapper)


def call_after(owner: Any, method: str, then: Callable[[Any], Any]) -> None:
    """Passes each result of the method through `then`."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return then(original(*args, **kwargs))

    setattr(owner, method, wrapper)


def callers(function: str | None = None) -> Iterator[Any]:
    """`self` of each method on the call stack, or of those of one name. The innermost is first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if function in (None, frame.f_code.co_name) and "self" in frame.f_locals:
            yield frame.f_locals["self"]


def find_caller(member: str) -> Any:
    """The innermost object on the call stack whose class has this member, or None."""
    return next((caller for caller in callers() if hasattr(type(caller), member)), None)
