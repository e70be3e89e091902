"""The tokens of a reply as they are generated."""

from typing import Any, Self

from . import _native
from .results import Reply, Token, read_reply, read_token


class Stream:
    """Read it with `for` or `async for`. Closing it, dropping it, Ctrl-C or a cancelled task stops the reply."""

    def __init__(self, native: _native.Stream, schema: Any) -> None:
        self._native = native
        self._schema = schema
        self._reply: Reply | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        token = self._native.next()
        if token is None:
            self.finish()
            raise StopIteration
        return read_token(token)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        # A caller has imported it already, and others need not wait for it.
        import asyncio

        loop = asyncio.get_running_loop()
        has_more = asyncio.Event()
        while True:
            is_ready, token = self._native.poll(lambda: loop.call_soon_threadsafe(has_more.set))
            if is_ready:
                break
            try:
                await has_more.wait()
            except asyncio.CancelledError:
                self.close()
                raise
            has_more.clear()
        if token is None:
            self.finish()
            raise StopAsyncIteration
        return read_token(token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def finish(self) -> Reply:
        """Waits for the rest, and returns the whole reply, with the tokens that were already read."""
        if self._reply is None:
            self._reply = read_reply(self._native.finish(), self._schema)
        return self._reply

    def close(self) -> None:
        """Stops the reply. Any thread may call it."""
        self._native.cancel()
