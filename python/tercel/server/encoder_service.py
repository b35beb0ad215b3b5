"""The routes of a model that embeds or reranks."""

import asyncio
import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tercel import _native, scores
from tercel.encoder import Encoder, Floats, finite, shorten
from tercel.errors import Error
from tercel.prompts.text_reader import Inputs, Reading
from tercel.server import bodies
from tercel.server.batcher import Batcher
from tercel.server.exchange import Exchange
from tercel.server.forms import Count, Token
from tercel.server.gate import Route
from tercel.server.refusal import Json, Refusal
from tercel.server.service import Service

MAX_INPUTS = 2048
MAX_QUERY_CHARACTERS = 1 << 23
"""Counting the query once for each document, as the tokenizer must."""


class _Document(Struct):
    text: str


_Documents = Annotated[list[str | _Document], Meta(min_length=1, max_length=MAX_INPUTS)]


class _Form(Struct, kw_only=True):
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_direction: Literal["right", "Right", "left", "Left"] | None = None
    add_special_tokens: bool | None = None


class _EmbeddingForm(_Form, kw_only=True):
    input: str | Annotated[list[str | Token | list[Token]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None


class _RerankForm(_Form, kw_only=True):
    query: str
    documents: _Documents | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Count | None = None
    # Text Embeddings Inference's dialect
    texts: _Documents | None = None
    raw_scores: bool | None = None
    return_text: bool | None = None


@dataclass
class _Work:
    inputs: Inputs
    encoding: _native.Encoding
    answer: Callable[[Floats, Json], Any]
    """Takes a row for each input, and the fields that every answer starts with."""


class EncoderService(Service):
    def __init__(self, encoder: Encoder, names: Sequence[str], too_long: str | None) -> None:
        """Without `too_long`, each route follows its custom: embedding refuses, and reranking cuts."""
        super().__init__(names, encoder.max_length)
        self._encoder = encoder
        self._too_long = too_long

    def routes(self) -> dict[str, Route]:
        rerank = Route("POST", partial(self._serve, self._prepare_ranking))
        return (
            super().routes()
            | {"/v1/embeddings": Route("POST", partial(self._serve, self._prepare_embedding))}
            | dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], rerank)
        )

    def start(self, on_error: Callable[[], None]) -> None:
        self._batcher = Batcher(self._encoder._native, self.registry, on_error)

    def failure(self) -> str | None:
        return self._batcher.failure

    def abandon(self, why: Refusal) -> None:
        self._batcher.abandon(why)

    async def _serve(self, prepare: Callable[[Json], _Work], exchange: Exchange) -> None:
        work = await self.digest(exchange, prepare)
        sequences = work.inputs.sequences
        tokens = sum(map(len, sequences))
        exchange.facts |= {"inputs": len(sequences), "cut": len(work.inputs.cut), "prompt_tokens": tokens}
        rows = await self._batcher.run(sequences, work.encoding)
        head = {
            "id": exchange.id,
            "model": self.names[0],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        try:
            answer = await asyncio.to_thread(
                lambda: msgspec.json.encode(work.answer(finite(np.stack(rows)), head))
            )
        except Error as error:
            raise Refusal(str(error), status=500) from error
        await exchange.reply(answer)

    def _prepare_embedding(self, body: Json) -> _Work:
        form = bodies.convert(body, _EmbeddingForm)
        self._encoder._check_dimensions(form.dimensions)
        inputs = self._read_input(form.input)
        cut = self._admit(inputs, _native.Encoding.embedding, form, "input", custom="refuse")

        def written(vector: Floats) -> object:
            return (
                base64.b64encode(vector.astype("<f4").tobytes()).decode()
                if form.encoding_format == "base64"
                else vector.tolist()
            )

        def answer(vectors: Floats, head: Json) -> Json:
            data = [
                {"object": "embedding", "index": index, "embedding": written(vector)} | cut(index)
                for index, vector in enumerate(shorten(vectors, form.dimensions))
            ]
            return head | {"object": "list", "data": data}

        return _Work(inputs, _native.Encoding.embedding, answer)

    def _read_input(self, given: Any) -> Inputs:
        items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(items) > MAX_INPUTS or not all(items):
            raise Refusal(f"input must have 1 to {MAX_INPUTS} items, and none that is empty", param="input")
        if all(isinstance(item, str) for item in items):
            return self._encoder._reader.read(items, self._reading())
        if not all(
            isinstance(item, list) and all(isinstance(token, int) for token in item) for item in items
        ):
            raise Refusal("input must hold only texts, only tokens, or only lists of tokens", param="input")
        limit = self._encoder.max_length
        return Inputs(
            [_native.EncoderInput(ids[:limit], (), ()) for ids in items],
            [index for index, ids in enumerate(items) if len(ids) > limit],
        )

    def _prepare_ranking(self, body: Json) -> _Work:
        form = bodies.convert(body, _RerankForm)
        self._encoder._check_reranks()
        given = form.documents or form.texts
        if given is None:
            raise Refusal("documents is missing", param="documents")
        texts = [each if isinstance(each, str) else each.text for each in given]
        if len(form.query) * len(texts) > MAX_QUERY_CHARACTERS:
            raise Refusal(
                f"the query's characters times the documents are over {MAX_QUERY_CHARACTERS}", param="query"
            )
        reader = self._encoder._reader
        inputs = reader.read([(form.query, text) for text in texts], self._reading(form.max_tokens_per_doc))
        cut = self._admit(inputs, _native.Encoding.logits, form, "documents", custom="cut")

        def answer(logits: Floats, head: Json) -> Any:
            results = []
            for ranked in scores.rank(logits.tolist())[: form.top_n or None]:
                index, score = ranked.index, ranked.logit if form.raw_scores else ranked.score
                result: Json = {"index": index, "relevance_score" if form.documents else "score": score}
                if form.documents and form.return_documents is not False:
                    result["document"] = {"text": texts[index]}
                if form.return_text:
                    result["text"] = texts[index]
                results.append(result | cut(index))
            return head | {"results": results} if form.documents else results

        return _Work(inputs, _native.Encoding.logits, answer)

    def _reading(self, document_tokens: int | None = None) -> Reading:
        prompt = self._encoder._reader.settings.prompt(None)
        return Reading(prompt, pair_lengths=(None, document_tokens), is_bounded=True)

    def _admit(
        self, inputs: Inputs, encoding: _native.Encoding, form: _Form, param: str, custom: str
    ) -> Callable[[int], Json]:
        """Refuses what cannot run. Returns the fields that say whether an input was cut."""
        limit = self._encoder.max_length
        wanted = form.truncate_prompt_tokens
        self._refuse_cutting(
            wanted is not None and 0 <= wanted < max(map(len, inputs.sequences)), "truncate_prompt_tokens"
        )
        self._refuse_cutting(
            bool(inputs.cut) and form.truncation_direction in ("left", "Left"), "truncation_direction"
        )
        if form.add_special_tokens is False:
            raise Refusal("add_special_tokens cannot be false: send ids instead", param="add_special_tokens")
        may_cut = (
            (wanted is not None or (self._too_long or custom) == "cut")
            if form.truncate is None
            else form.truncate
        )
        if inputs.cut and not may_cut:
            raise Refusal(
                f"{param}[{inputs.cut[0]}] is over the limit of {limit} tokens: set truncate to cut it",
                param=param,
                code="context_length_exceeded",
            )
        self._encoder._native.check(inputs.sequences, encoding)
        cut = set(inputs.cut)
        return lambda index: {"truncated": True} if index in cut else {}

    def _refuse_cutting(self, is_needed: bool, param: str) -> None:
        if is_needed:
            limit = self._encoder.max_length
            raise Refusal(
                f"{param} cannot be honoured: a text is cut only at its end, to {limit} tokens", param=param
            )
