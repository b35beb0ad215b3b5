"""The routes of a model that generates text."""

import base64
import hashlib
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import resources

from tercel.api.llm import LLM
from tercel.prompts.conversation import Rendering
from tercel.server import bodies, conversations
from tercel.server.answers import Answer, ChatAnswer, CompletionAnswer
from tercel.server.exchange import Exchange
from tercel.server.forms import DetokenizeForm, TokenizeForm
from tercel.server.gate import Route
from tercel.server.generation import Dispatcher
from tercel.server.guides import Guides
from tercel.server.metrics import Metrics
from tercel.server.orders import Order, Orders
from tercel.server.prompts import Prompts
from tercel.server.refusal import Json, Refusal
from tercel.server.responses import Response
from tercel.server.service import Service
from tercel.server.unsupported import refuse_unsupported

MAX_TOKENIZED = 1 << 18
"""Tokens for /tokenize and /detokenize, unless the context is longer."""

_Prepared = tuple[Order, Sequence[Answer]]


class TextService(Service):
    def __init__(self, llm: LLM, names: Sequence[str], capacity: int) -> None:
        super().__init__(names, llm.max_context, large_body_bytes=1 << 18, adapters=llm._model.adapters)
        self._llm = llm
        self._capacity = capacity
        self._guides = Guides(llm._tokenizer, llm._engine, capacity)
        llm._chat.start()
        self._prompts = Prompts(llm)
        self._orders = Orders(llm)
        self._most_tokens = max(MAX_TOKENIZED, llm.max_context)

    def routes(self) -> dict[str, Route]:
        return super().routes() | {
            "/": Route("GET", _show_page, is_open=True),
            "/v1/chat/completions": Route("POST", partial(self._generate, self._prepare_chat)),
            "/v1/completions": Route("POST", partial(self._generate, self._prepare_completion)),
            "/tokenize": self.route(self._tokenize),
            "/detokenize": self.route(self._detokenize),
        }

    def start(self, on_error: Callable[[], None]) -> None:
        metrics = Metrics(self.registry, self._llm._engine, self.names[0])
        self._dispatcher = Dispatcher(self._llm._engine, metrics, self._capacity, on_error)

    def failure(self) -> str | None:
        return self._llm._engine.stats().failure

    def abandon(self, why: Refusal) -> None:
        self._dispatcher.abandon(why)

    async def _generate(self, prepare: Callable[[str, Json], _Prepared], exchange: Exchange) -> None:
        order, answers = await self.digest(exchange, partial(prepare, exchange.tenant))
        if order.constraint:
            order.guidance = await self._guides.prepare(order.constraint)
            for request in order.requests:
                request.stop_tokens += order.guidance.end_tokens
        head = {
            "id": f"{answers[0].id_prefix}-{exchange.id}",
            "created": int(time.time()),
            "model": order.model_name or self.names[0],
        }
        with self._dispatcher.run(order, exchange.started) as generation:
            await Response(generation, answers, head, self._llm._model).send(exchange)

    def _prepare_chat(self, tenant: str, body: Json) -> _Prepared:
        order = self._orders.chat(body, tenant)
        return order, [ChatAnswer(order, index, self._llm._engine) for index in range(len(order.requests))]

    def _prepare_completion(self, tenant: str, body: Json) -> _Prepared:
        order = self._orders.completion(body, tenant)
        return order, [
            CompletionAnswer(order, index, self._llm._engine) for index in range(len(order.requests))
        ]

    def _tokenize(self, body: Json) -> Json:
        refuse_unsupported(body)
        form = bodies.convert(body, TokenizeForm)
        source: str | Rendering
        if form.prompt is None:
            given = conversations.form_of(body)
            source = self._prompts.render(
                conversations.conversation_of(given, conversations.calling_of(given))
            )
        else:
            source = form.prompt
        adds = form.prompt is not None if form.add_special_tokens is None else form.add_special_tokens
        prompt = self._prompts.encode(source, self._most_tokens, "right", adds)
        if prompt.text is None:
            raise Refusal(f"the text has more than the limit of {self._most_tokens} tokens", param="prompt")
        answer = {"count": len(prompt.ids), "max_model_len": self._llm.max_context, "tokens": prompt.ids}
        if form.return_token_strs:
            answer["token_strs"] = list(map(self._llm._tokenizer.codec.name_of, prompt.ids))
        return answer

    def _detokenize(self, body: Json) -> Json:
        ids, known = bodies.convert(body, DetokenizeForm).tokens, self._llm._model.vocabulary
        if len(ids) > self._most_tokens or max(ids, default=0) >= known:
            raise Refusal(
                f"expected up to {self._most_tokens} tokens, each from 0 to {known - 1}", param="tokens"
            )
        return {"prompt": self._llm._tokenizer.decode(ids)}


async def _show_page(exchange: Exchange) -> None:
    """Only the page's own script and style may run, and it may reach nothing but this server."""
    page = resources.files(__package__).joinpath("chat.html").read_bytes()
    inline = [
        f"{kind.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(code).digest()).decode()}'"
        for kind, code in re.findall(rb"<(script|style)>(.*?)</\1>", page.replace(b"\r\n", b"\n"), re.DOTALL)
    ]
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'", *inline]
    exchange.headers["Content-Security-Policy"] = "; ".join(rules)
    await exchange.reply(page, content_type="text/html; charset=utf-8")
