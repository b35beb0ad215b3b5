"""The shape of one choice of an answer, whole or in chunks."""

import abc
import secrets
import string

from tercel import _native
from tercel.prompts.history import SHORT_ID_LENGTH
from tercel.server.forms import ChatForm
from tercel.server.logprobs import ChatLogprobs, CompletionLogprobs
from tercel.server.orders import Order
from tercel.server.refusal import Json

_Kind = _native.PartKind
_UNFINISHED = _native.FinishReason.none


class Answer(abc.ABC):
    id_prefix: str
    object_name: str
    chunk_name: str

    def __init__(self, order: Order, index: int) -> None:
        self._order = order
        self._index = index
        self._request = order.requests[index]
        self._shows_ids = bool(order.form.return_token_ids)

    def opening(self) -> list[Json]:
        """The chunks before any output."""
        return []

    @abc.abstractmethod
    def chunks(self, output: _native.Output) -> list[Json]: ...

    @abc.abstractmethod
    def whole(self, output: _native.Output) -> Json: ...

    def _tokens(self, output: _native.Output) -> Json:
        return {"token_ids": output.token_ids} if self._shows_ids else {}

    def _ending(self, output: _native.Output) -> Json:
        if output.finish_reason is _UNFINISHED:
            return {"finish_reason": None}
        stop_token = set(output.token_ids[-1:]) & set(self._order.form.stop_token_ids or [])
        return {
            "finish_reason": output.finish_reason.name,
            "stop_reason": output.stop or min(stop_token, default=None),
        }


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    def __init__(self, order: Order, index: int, engine: _native.Engine) -> None:
        super().__init__(order, index)
        self._prompt = order.prompt_of(index)
        self._has_begun = False
        by_id = bool(order.form.return_tokens_as_token_ids)
        self._logprobs = None if self._request.logprobs is None else CompletionLogprobs(engine, by_id)

    def chunks(self, output: _native.Output) -> list[Json]:
        chunk = self.whole(output)
        has_news = chunk["text"] or chunk["logprobs"] or chunk["finish_reason"] or self._shows_ids
        return [chunk] if has_news else []

    def whole(self, output: _native.Output) -> Json:
        is_first, self._has_begun = not self._has_begun, True
        echo = self._prompt.echo if is_first else None
        if self._logprobs and echo is not None:
            self._logprobs.add_prompt(self._prompt.ids, output, echo)
        logprobs = self._logprobs and self._logprobs.take(output)
        prompt_ids = {"prompt_token_ids": self._prompt.ids} if is_first and self._shows_ids else {}
        return {
            "index": self._index,
            "text": (echo or "") + output.text,
            "logprobs": logprobs,
            **self._ending(output),
            **self._tokens(output),
            **prompt_ids,
        }


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(self, order: Order, index: int, engine: _native.Engine) -> None:
        super().__init__(order, index)
        form, calling = order.form, order.calling
        self._parser = order.reply.parser(
            [callee.name for callee in calling.callees], order.argument_types, is_enforced=calling.is_enforced
        )
        by_id = bool(form.return_tokens_as_token_ids)
        self._logprobs = None if self._request.logprobs is None else ChatLogprobs(engine, by_id)
        self._shows_thoughts = not (isinstance(form, ChatForm) and form.include_reasoning is False)
        if not self._shows_thoughts and order.reply.thinking is not _native.ThoughtStart.never:
            self._logprobs, self._shows_ids = None, False  # they would spell the thought out
        self._echo = order.prompts[0].echo
        self._calls = 0

    def opening(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": self._echo or ""})]

    def chunks(self, output: _native.Output) -> list[Json]:
        chunks = [self._chunk(delta) for delta in self._deltas(output)]
        if self._logprobs or self._shows_ids:
            chunks = chunks or [self._chunk({"content": ""})]
            chunks[0] |= {"logprobs": self._logprobs and self._logprobs.take(output), **self._tokens(output)}
        if output.finish_reason is not _UNFINISHED:
            chunks.append(self._chunk({}) | self._ending(output))
        return chunks

    def whole(self, output: _native.Output) -> Json:
        message: Json = {"role": "assistant", "content": self._echo, "refusal": None}
        for delta in self._deltas(output):
            [(key, value)] = delta.items()
            if key != "tool_calls":
                message[key] = (message.get(key) or "") + value
            elif "id" in value[0]:
                del value[0]["index"]
                message.setdefault(key, []).extend(value)
            else:
                message[key][-1]["function"]["arguments"] += value[0]["function"]["arguments"]
        if not self._calls:
            message["content"] = message["content"] or ""
        logprobs = self._logprobs and self._logprobs.take(output)
        return {
            "index": self._index,
            "message": message,
            "logprobs": logprobs,
            **self._ending(output),
            **self._tokens(output),
        }

    def _chunk(self, delta: Json) -> Json:
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _deltas(self, output: _native.Output) -> list[Json]:
        parts = self._parser.push(output.text)
        if output.finish_reason is not _UNFINISHED:
            parts += self._parser.finish()
        return [delta for part in parts if (delta := self._delta(part.kind, part.text))]

    def _delta(self, kind: _native.PartKind, text: str) -> Json | None:
        if kind is _Kind.content:
            return {"content": text}
        if kind is _Kind.reasoning:
            return {"reasoning_content": text} if self._shows_thoughts else None
        call: Json = {"function": {"arguments": text}}
        if kind is _Kind.call:
            self._calls += 1
            call = {
                "id": self._new_call_id(),
                "type": "function",
                "function": {"name": text, "arguments": ""},
            }
        if self._calls > 1 and self._order.calling.is_single:
            return None
        return {"tool_calls": [{"index": self._calls - 1, **call}]}

    def _new_call_id(self) -> str:
        if self._order.has_short_call_ids:
            return "".join(
                secrets.choice(string.ascii_letters + string.digits) for _ in range(SHORT_ID_LENGTH)
            )
        return f"call_{secrets.token_hex(12)}"

    def _ending(self, output: _native.Output) -> Json:
        ending = super()._ending(output)
        if self._calls and ending["finish_reason"] == "stop":
            ending["finish_reason"] = "tool_calls"
        return ending
