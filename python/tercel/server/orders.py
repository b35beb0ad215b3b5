"""Turns the body of a request for text into work for the engine. It runs beside the event loop."""

from dataclasses import dataclass, field

from tercel import _native
from tercel.llm import LLM
from tercel.options import assign, make_request
from tercel.server import bodies, conversations
from tercel.server.forms import (
    MAX_CHOICES,
    UNSUPPORTED,
    ChatForm,
    CompletionForm,
    Conversation,
    GenerationForm,
)
from tercel.server.grammars import Calling, Grammars, Guide
from tercel.server.refusal import Json, Refusal

MAX_LOGPROBS = 1_000_000
_COMPLETION_TOKENS = 16
_SEED_STEP = 0x9E3779B97F4A7C15  # so that no choice repeats one of the next seed's
_PLAIN = _native.ReplyFormat(_native.Thinking.none, _native.Calls.none, [])


@dataclass
class Prompt:
    ids: list[int]
    text: str | None = None


@dataclass
class Order:
    form: GenerationForm
    model_name: str | None
    prompts: list[Prompt]
    reply: _native.ReplyFormat = _PLAIN
    calling: Calling = field(default_factory=Calling)
    echoes: bool = False
    requests: list[_native.Request] = field(default_factory=list)
    """One for each choice: all of the first prompt's, and so on."""
    guides: list[Guide] = field(default_factory=list)
    """One for each choice, or none."""
    first_mask: bytes = b""

    def prompt_of(self, choice: int) -> Prompt:
        return self.prompts[choice // (self.form.n or 1)]


class Orders:
    def __init__(self, llm: LLM) -> None:
        self._engine = llm._engine
        self._model = llm._model
        self._tokenizer = llm._tokenizer
        self._grammars = Grammars(self._tokenizer.source(), self._model)
        self._hides_tags = self._tokenizer.has_special("<tool_call>", "<think>")

    def chat(self, body: Json) -> Order:
        form = bodies.convert(_modernized(body), ChatForm)
        conversation = bodies.convert(body, Conversation)
        form.max_tokens = form.max_completion_tokens or form.max_tokens
        if form.max_tokens == 0:
            raise Refusal("max_tokens is 0, expected 1 or more", param="max_tokens")
        if form.top_logprobs and not form.logprobs:
            raise Refusal("top_logprobs needs logprobs", param="top_logprobs")
        calling = conversations.calling_of(form, conversation)
        if not calling.functions:
            conversation.tools = None
        template = self._tokenizer.chat_template
        text = conversations.render(template, conversation)
        reply = conversations.reply_format(template.source if template else "", text, calling)
        if self._hides_tags and (calling.functions or reply.thinking != _native.Thinking.none):
            form.skip_special_tokens = False
        prompt = self._prompt(text, form, "messages", bool(form.add_special_tokens))
        order = Order(form, body.get("model"), [prompt], reply, calling)
        return self._fill(order, (form.top_logprobs or 0) if form.logprobs else None)

    def completion(self, body: Json) -> Order:
        form = bodies.convert(_modernized(body), CompletionForm)
        if isinstance(form.prompt, str) or all(isinstance(item, int) for item in form.prompt):
            given = [body["prompt"]]
        elif any(isinstance(item, int) for item in form.prompt):
            raise Refusal("prompt mixes token ids with texts or lists", param="prompt")
        else:
            given = body["prompt"]
        if len(given) * (form.n or 1) > MAX_CHOICES:
            raise Refusal(f"the prompts times n exceed the limit of {MAX_CHOICES} choices", param="prompt")
        prompts = [self._prompt(item, form, "prompt", form.add_special_tokens is not False) for item in given]
        order = self._fill(
            Order(form, body.get("model"), prompts, echoes=bool(form.echo)), form.logprobs, _COMPLETION_TOKENS
        )
        for prompt in prompts:
            if form.echo and prompt.text is None:
                prompt.text = self._tokenizer.decode(prompt.ids)
        return order

    def _prompt(
        self, given: str | list[int], form: GenerationForm, name: str, adds_special_tokens: bool
    ) -> Prompt:
        context = self._model.max_context
        room = context - (1 if form.max_tokens is None else form.max_tokens)
        kept = max(room, 1) if form.truncate_prompt_tokens == -1 else form.truncate_prompt_tokens
        if not isinstance(given, str):
            ids = bodies.convert(given, list[int], name)
        elif not kept and self._tokenizer.far_exceeds(given, context):
            raise Refusal(
                f"the prompt has more tokens than the context of {context}",
                param=name,
                code="context_length_exceeded",
            )
        else:
            ids = self._tokenizer.encode(given, add_special_tokens=adds_special_tokens)
        prompt = (
            Prompt(ids[-kept:])
            if kept and kept < len(ids)
            else Prompt(ids, given if isinstance(given, str) else None)
        )
        if len(prompt.ids) > room:
            raise Refusal(
                f"the maximum context length is {context} tokens: "
                f"the prompt has {len(prompt.ids)}, and the answer needs {context - room}",
                param=name,
                code="context_length_exceeded",
            )
        return prompt

    def _fill(self, order: Order, logprobs: int | None, usual_tokens: int | None = None) -> Order:
        form = order.form
        common = self._request(form)
        assign(common, logprobs=logprobs, scores_prompt=order.echoes and logprobs is not None)
        if form.max_tokens is None:
            common.max_tokens = usual_tokens and max(usual_tokens, common.min_tokens)
        if logprobs is not None:
            self._limit_logprobs(order, common, logprobs + 1)
        guide = self._grammars.guide(form, order.reply, order.calling, common)
        for prompt in order.prompts:
            assign(common, prompt=prompt.ids)
            self._engine.check(common)
            for sample in range(form.n or 1):
                order.requests.append(_native.Request(common))
                if form.seed is not None:
                    order.requests[-1].seed = (form.seed + sample * _SEED_STEP) % 2**64
        if guide:
            order.first_mask = guide.mask_after([])
            order.guides = [guide, *(guide.fork() for _ in order.requests[1:])]
        return order

    def _request(self, form: GenerationForm) -> _native.Request:
        temperature = form.temperature
        if temperature is None:
            temperature = (
                self._model.sampling.temperature or 1
            )  # a checkpoint that says nothing is not greedy here
        request = make_request(
            self._model,
            [],
            {
                "temperature": temperature,
                "top_k": 0 if form.top_k == -1 else form.top_k,
                "top_p": form.top_p,
                "min_p": form.min_p,
                "repetition_penalty": form.repetition_penalty,
                "frequency_penalty": form.frequency_penalty,
                "presence_penalty": form.presence_penalty,
                "logit_bias": form.logit_bias,
                "max_tokens": form.max_tokens,
                "min_tokens": form.min_tokens,
                "stop": form.stop or None,
                "ignore_eos": form.ignore_eos,
            },
        )
        assign(request, stop_tokens=form.stop_token_ids, cache_salt=form.cache_salt)
        assign(
            request,
            shows_stop=form.include_stop_str_in_output,
            shows_special_tokens=form.skip_special_tokens is False,
        )
        return request

    def _limit_logprobs(self, order: Order, common: _native.Request, each: int) -> None:
        scored = sum(len(prompt.ids) for prompt in order.prompts) if common.scores_prompt else 0
        most = (MAX_LOGPROBS // each // (order.form.n or 1) - scored) // len(order.prompts)
        if most < (1 if common.max_tokens is None else common.max_tokens):
            raise Refusal(
                f"the answer could hold more than the limit of {MAX_LOGPROBS} logprobs", param="logprobs"
            )
        if common.max_tokens is None:
            common.max_tokens = most


def _modernized(body: Json) -> Json:
    """Refuses what cannot be honoured, and gives vLLM's older `guided_` fields their present form."""
    refused = [name for name in UNSUPPORTED if body.get(name)]
    refused += ["prompt_logprobs"] if body.get("prompt_logprobs") is not None else []
    refused += ["best_of"] if body.get("best_of") not in (None, 1, body.get("n")) else []
    if refused:
        raise Refusal(f"{refused[0]} is not supported", param=refused[0])
    guided = {
        kind: body[f"guided_{kind}"]
        for kind in ("json", "regex", "choice", "grammar")
        if body.get(f"guided_{kind}") is not None
    }
    return body | {"structured_outputs": guided} if guided else body
