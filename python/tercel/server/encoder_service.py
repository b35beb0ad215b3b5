"""The routes of a model that embeds or reranks."""

import asyncio
import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tercel import _native
from tercel.api.encoder import Encoder, Floats, finite, shorten
from tercel.errors import Error, InvalidArgument
from tercel.prompts.text_reader import Inputs, Reading, Text
from tercel.server import encoder_forms
from tercel.server.batcher import Batcher
from tercel.server.encoder_forms import MAX_INPUTS, EmbeddingForm, Form, RerankForm, agreed
from tercel.server.exchange import Exchange
from tercel.server.gate import Route
from tercel.server.refusal import Json, Refusal
from tercel.server.service import Service

MAX_QUERY_CHARACTERS = 1 << 23
"""Counting the query once for each document."""
_LARGE_BODY_BYTES = 1 << 16

_FOREIGN_IDS = (
    "Send text: LangChain's OpenAIEmbeddings sends OpenAI's ids unless you pass "
    "check_embedding_ctx_length=False. If the ids are this model's, set add_special_tokens to false"
)


@dataclass
class _Work:
    inputs: Inputs
    encoding: _native.Encoding
    answer: Callable[[Floats, Json], Any]
    """Takes a row for each input, and the fields that every answer starts with."""


class EncoderService(Service):
    def __init__(self, encoder: Encoder, names: Sequence[str], too_long: str | None) -> None:
        """Without `too_long`, each route follows its custom: embedding refuses, and reranking cuts."""
        super().__init__(names, encoder.max_length, _LARGE_BODY_BYTES)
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
        form = encoder_forms.read(body, EmbeddingForm)
        dimensions = agreed(dimensions=form.dimensions, output_dimension=form.output_dimension)
        self._encoder._check_dimensions(dimensions)
        normalizes = agreed(
            normalize=form.normalize, normalized=form.normalized, use_activation=form.use_activation
        )
        if normalizes is False and self._encoder._reader.settings.normalizes:
            raise Refusal(
                "normalize and use_activation cannot be false: this model's last stage normalizes",
                param="normalize",
            )
        inputs = self._read_input(form)
        cut = self._admit(inputs, _native.Encoding.embedding, form, "input")
        stored = np.dtype(form.embed_dtype or "float32").newbyteorder(
            ">" if form.endianness == "big" else "<"
        )

        def written(vector: Floats) -> object:
            if form.encoding_format == "base64":
                return base64.b64encode(vector.astype(stored).tobytes()).decode()
            return vector.tolist()

        def answer(vectors: Floats, head: Json) -> Json:
            vectors = vectors[:, :dimensions]
            if normalizes or (dimensions and normalizes is None):
                vectors = shorten(vectors, vectors.shape[1])
            data = [
                {"object": "embedding", "index": index, "embedding": written(vector)} | cut(index)
                for index, vector in enumerate(vectors)
            ]
            return head | {"object": "list", "data": data}

        return _Work(inputs, _native.Encoding.embedding, answer)

    def _read_input(self, form: EmbeddingForm) -> Inputs:
        given: Any = form.input
        items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(items) > MAX_INPUTS or not all(items):
            raise Refusal(f"input must have 1 to {MAX_INPUTS} items, and none that is empty", param="input")
        reader = self._encoder._reader
        by_type = reader.settings.name_for(form.input_type) if form.input_type else None
        prompt_name = agreed(prompt_name=form.prompt_name, input_type=by_type)
        how = self._reading(form, prompt_name, "prompt_name" if by_type is None else "input_type")
        if all(isinstance(item, str) for item in items):
            return self._read_texts(items, how, form, "input")
        if not all(isinstance(item, list) and all(isinstance(each, int) for each in item) for item in items):
            raise Refusal("input must hold only texts, only tokens, or only lists of tokens", param="input")
        if prompt_name is not None and how.prompt:
            raise Refusal("prompt_name and input_type need an input of text, not of ids", param="input")
        if how.add_special_tokens is not False and not reader.tokenizer.source():
            raise Refusal(
                f"this model has no tokenizer to tell its ids from another's. {_FOREIGN_IDS}", param="input"
            )
        try:
            inputs = reader.read_ids(items, how)
            self._encoder._native.check(inputs.sequences, _native.Encoding.embedding)
        except InvalidArgument as error:
            raise Refusal(f"{error}. {_FOREIGN_IDS}", param="input") from error
        return inputs

    def _prepare_ranking(self, body: Json) -> _Work:
        form = encoder_forms.read(body, RerankForm)
        self._encoder._check_reranks()
        given = form.documents or form.texts
        if given is None or (form.documents and form.texts):
            raise Refusal("expected one of documents and texts", param="documents")
        texts = [each if isinstance(each, str) else each.text for each in given]
        if len(form.query) * len(texts) > MAX_QUERY_CHARACTERS:
            raise Refusal(
                f"the query's characters times the documents are over {MAX_QUERY_CHARACTERS}", param="query"
            )
        count = agreed(top_n=form.top_n, top_k=form.top_k) or None
        activates = agreed(
            use_activation=form.use_activation,
            activation=form.activation,
            softmax=form.softmax,
            raw_scores=None if form.raw_scores is None else not form.raw_scores,
        )
        lengths = (form.max_tokens_per_query or None, form.max_tokens_per_doc or None)
        how = replace(self._reading(form, form.prompt_name, "prompt_name"), pair_lengths=lengths)
        inputs = self._read_texts([(form.query, text) for text in texts], how, form, "documents")
        cut = self._admit(inputs, _native.Encoding.logits, form, "documents")

        def answer(logits: Floats, head: Json) -> Any:
            results = []
            for ranked in self._encoder._labels.rank(logits.tolist())[:count]:
                index, score = ranked.index, ranked.logit if activates is False else ranked.score
                result: Json = {
                    "index": index,
                    "relevance_score" if form.documents else "score": score,
                }
                if form.documents and form.return_documents is not False:
                    result["document"] = {"text": texts[index]}
                if form.return_text:
                    result["text"] = texts[index]
                results.append(result | cut(index))
            return head | {"results": results} if form.documents else results

        return _Work(inputs, _native.Encoding.logits, answer)

    def _reading(self, form: Form, prompt_name: str | None, param: str) -> Reading:
        try:
            prompt = self._encoder._reader.settings.prompt(prompt_name)
        except InvalidArgument as error:
            raise Refusal(str(error).replace("prompt_name", param, 1), param=param) from error
        side = agreed(
            truncation_side=form.truncation_side and form.truncation_side.lower(),
            truncation_direction=form.truncation_direction and form.truncation_direction.lower(),
        )
        return Reading(prompt, self._length(form), side, form.add_special_tokens, is_bounded=True)

    def _length(self, form: Form) -> int:
        limit, wanted = self._encoder.max_length, form.truncate_prompt_tokens
        if wanted == 0:
            raise Refusal("truncate_prompt_tokens must be positive, or -1", param="truncate_prompt_tokens")
        return limit if wanted is None or wanted == -1 else min(wanted, limit)

    def _read_texts(self, texts: Sequence[Text], how: Reading, form: Form, param: str) -> Inputs:
        """If none may be cut, the longest is tried first, so that a refusal need not wait for the rest."""
        reader = self._encoder._reader
        if len(texts) > 1 and not self._may_cut(form):
            sizes = [len(text if isinstance(text, str) else text[1]) for text in texts]
            longest = sizes.index(max(sizes))
            if reader.read([texts[longest]], how).cut:
                raise self._over_limit(form, param, longest)
        return reader.read(texts, how)

    def _admit(
        self, inputs: Inputs, encoding: _native.Encoding, form: Form, param: str
    ) -> Callable[[int], Json]:
        """Refuses what cannot run. Returns the fields that say whether an input was cut."""
        if not self._may_cut(form) and inputs.cut:
            raise self._over_limit(form, param, inputs.cut[0])
        self._encoder._native.check(inputs.sequences, encoding)
        cut = set(inputs.cut)
        return lambda index: {"truncated": True} if index in cut else {}

    def _may_cut(self, form: Form) -> bool:
        if (asked := agreed(truncate=form.truncate, truncation=form.truncation)) is not None:
            return asked
        custom = "cut" if isinstance(form, RerankForm) else "refuse"
        return form.truncate_prompt_tokens is not None or (self._too_long or custom) == "cut"

    def _over_limit(self, form: Form, param: str, index: int) -> Refusal:
        return Refusal(
            f"{param}[{index}] is over the limit of {self._length(form)} tokens: set truncate to cut it",
            param=param,
            code="context_length_exceeded",
        )
