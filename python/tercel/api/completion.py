"""The results of generation, and the loops that collect them from the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tercel import _native
from tercel.errors import Error


@dataclass(frozen=True)
class TokenLogprobs:
    logprob: float
    top: list[tuple[int, float]]
    """Tokens and their logprobs, the likeliest first."""


@dataclass
class Completion:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """The generated tokens, including the end-of-sequence token if there was one."""
    finish_reason: str | None = None
    """`stop`, for an end token or a stop string, or `length`. None until the completion is finished."""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    """One for each token, if the request set `logprobs`."""


def _append(completion: Completion, output: _native.Output) -> None:
    completion.text += output.text
    completion.token_ids += output.token_ids
    completion.logprobs += [TokenLogprobs(entry.logprob, entry.top) for entry in output.logprobs]
    if output.finish_reason != _native.FinishReason.none:
        completion.finish_reason = output.finish_reason.name


def outputs(
    engine: _native.Engine, requests: Sequence[_native.Request], *, streams: bool
) -> Iterator[tuple[int, _native.Output]]:
    """Runs requests together, and yields each output with its request's index. Closing it cancels them."""
    outbox = _native.Outbox()
    unfinished: dict[int, int] = {}
    try:
        for index, request in enumerate(requests):
            unfinished[engine.submit(request, outbox, streams)] = index
        while unfinished:
            outbox.wait()
            for output in outbox.take():
                if output.finish_reason == _native.FinishReason.error:
                    raise Error(output.error)
                yield unfinished[output.id], output
                if output.finish_reason != _native.FinishReason.none:
                    del unfinished[output.id]
    finally:
        for request_id in unfinished:
            engine.cancel(request_id)


def complete(engine: _native.Engine, requests: Sequence[_native.Request]) -> list[Completion]:
    completions = [Completion() for _ in requests]
    for index, output in outputs(engine, requests, streams=False):
        _append(completions[index], output)
    return completions


class Stream:
    """Yields an answer's text as it comes, in whole characters. Dropping it stops the generation."""

    def __init__(self, engine: _native.Engine, request: _native.Request) -> None:
        self.completion = Completion()
        """The answer so far."""
        self._outputs = outputs(engine, [request], streams=True)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        for _, output in self._outputs:
            _append(self.completion, output)
            if output.text:
                return output.text
        raise StopIteration

    def close(self) -> None:
        self._outputs = iter(())
