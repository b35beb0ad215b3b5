"""Finding a chat template, its sandbox and limits, and the shape of the messages that it gets."""

import dataclasses
import json
import multiprocessing

import pydantic
import pytest
import tercel
from chats import CHATML, QUESTION, TIDE, Prompter, assistant, call, result
from servers import write_byte_model, write_byte_tokenizer
from tercel._native import ThoughtStart
from tercel.prompts.chat import Chat
from tercel.prompts.conversation import Conversation
from tercel.prompts.tokenizer import Tokenizer

EXPRESSIONS = {
    "generation": "{% generation %}{{ messages[0].content }}{% endgeneration %}",
    "break": "{% for i in [1, 2] %}{{ i }}{% break %}{% endfor %}",
    "tojson": "{{ x | tojson }} {{ x | tojson(ensure_ascii=true) }} {{ x }}",
    "helpers": "{{ dict(a=1).a }}{{ dict.fromkeys('b', 2).b }}{{ namespace(self=3).self }}"
    "{{ cycler(4).next() }}",
    "refusal": "{{ raise_exception('roles must alternate') }}",
    "mro": "{{ messages.__class__.__mro__ }}",
    "mutation": "{{ messages.pop() }}",
    "private": "{% set ns = namespace() %}{% set ns._a = 1 %}",
    "classes": "{{ dict }}{{ namespace }}{{ cycler }}{{ joiner }}{{ dict.mro }}",
    "loop": "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
    "power": "{{ x | length ** (9 ** 99) }}",
    "padding": "{{ messages[0].role.ljust(10 ** 10) }}",
    "doubling": "{% set n = namespace(a='a') %}{% for i in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
    "laughs": "{% set n = namespace(a=1) %}{% for i in range(60) %}{% set n.a = [n.a, n.a] %}"
    "{% endfor %}{{ n.a }}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "output": "{{ messages[0].role * 5000000 }}",
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    template = "".join(
        f"{{% if case == '{name}' %}}{text}{{% endif %}}" for name, text in EXPRESSIONS.items()
    )
    prompter = Prompter(tmp_path_factory.mktemp("expressions"), template)
    return lambda case: prompter.text(QUESTION, variables={"case": case, "x": {"b": "<é>", "a": 1}})


def test_templates_have_the_extras_that_transformers_gives_them(evaluate):
    assert evaluate("generation") == QUESTION["content"]
    assert evaluate("break") == "1"
    assert evaluate("tojson") == r"""{"b": "<é>", "a": 1} {"b": "<\u00e9>", "a": 1} {'b': '<é>', 'a': 1}"""
    assert evaluate("helpers") == "1234"
    with pytest.raises(tercel.InvalidArgument, match="roles must alternate"):
        evaluate("refusal")


def test_a_template_sees_nothing_of_python(evaluate):
    assert evaluate("classes") == "<function>" * 4
    for case in "mro", "mutation", "private":
        with pytest.raises(tercel.InvalidArgument, match="unsafe"):
            evaluate(case)


@pytest.mark.parametrize("case", ["loop", "power", "padding", "doubling", "laughs", "recursion", "output"])
def test_a_template_that_runs_away_is_stopped(evaluate, case):
    with pytest.raises(tercel.InvalidArgument, match=r"chat template.*(limit|recursion)"):
        evaluate(case)
    assert evaluate("break") == "1"


def test_named_templates(tmp_path):
    def rendered():
        chat = Chat(tmp_path, Tokenizer(tmp_path))
        return [chat.render(Conversation([QUESTION], tools)).text for tools in (None, [TIDE])]

    write_byte_tokenizer(tmp_path)
    named = {"tool_use": "use {{ tools[0].function.name }}", "default": "plain"}
    for stored in named, [{"name": name, "template": text} for name, text in named.items()]:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}), "utf-8-sig")
        assert rendered() == ["plain", "use get_tide"]

    (tmp_path / "chat_template.jinja").write_bytes("one\r\ntwo\r\n".encode("utf-8-sig"))
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("try {{ tools[0].function.name }}")
    assert rendered() == ["one\ntwo", "try get_tide"]


def test_messages_may_be_objects_of_plain_data(byte_model):
    class Modelled(pydantic.BaseModel):
        role: str = "user"
        content: str = QUESTION["content"]
        tool_calls: None = None

    @dataclasses.dataclass
    class Stored:
        role: str
        content: str

    llm = tercel.LLM(byte_model, cache_size="1MiB")
    assert llm.tokenize([Modelled()]) == llm.tokenize([Stored(**QUESTION)]) == llm.tokenize([QUESTION])
    expected = llm.chat([QUESTION], max_tokens=3).text
    assert "".join(llm.stream([Modelled()], max_tokens=3)) == expected
    with pytest.raises(tercel.InvalidArgument, match=r"template_variables.*Exception is not plain data"):
        llm.tokenize([QUESTION], template_variables={"place": Exception()})


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_child_of_a_fork_can_tokenize(byte_model):
    llm = tercel.LLM(byte_model, cache_size="1MiB")
    expected = llm.tokenize([QUESTION])
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(llm.tokenize([QUESTION])))
    child.start()
    assert ours.poll(60)
    assert ours.recv() == llm.tokenize([QUESTION]) == expected
    child.join()


def test_a_module_in_the_working_folder_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "jinja2.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    llm = tercel.LLM(write_byte_model(tmp_path), cache_size="1MiB")
    assert QUESTION["content"] in llm.detokenize(llm.tokenize([QUESTION]))


@pytest.mark.parametrize("trims", [False, True])
def test_a_continued_message_ends_the_prompt(tmp_path, trims):
    prompter = Prompter(tmp_path, CHATML.replace("m.content", "m.content | trim" if trims else "m.content"))
    start = prompter.text(QUESTION)
    for text in "", "|", "<", "end", "im_end|>", "assistant", "1, 2, ":
        continued = prompter.text(QUESTION, assistant(text), continue_final_message=True)
        assert continued == (start + text).rstrip() if trims else continued == start + text


def test_a_message_that_the_template_drops_cannot_be_continued(tmp_path):
    with pytest.raises(tercel.InvalidArgument, match="continue_final_message"):
        Prompter(tmp_path, "{{ messages[0].content }}").text(
            QUESTION, assistant("high"), continue_final_message=True
        )


def test_where_a_reply_starts_in_its_thought(tmp_path):
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    prompter = Prompter(tmp_path, CHATML.replace("{{ m.content }}", thought))
    for final, ending, start in [
        (assistant("<think>So"), "<think>So", ThoughtStart.resumed),
        (assistant(reasoning="So"), "<think>So", ThoughtStart.resumed),
        (assistant("<think>"), "<think>", ThoughtStart.begun),
        (assistant("It is", reasoning="So"), "<think>So</think>It is", ThoughtStart.never),
        (assistant("It is"), "It is", ThoughtStart.never),
        (assistant(""), "", ThoughtStart.optional),
    ]:
        asking = [QUESTION, assistant("<think>cut short"), {"role": "user", "content": "<think>"}]
        rendering = prompter.render(*asking, final, continue_final_message=True)
        assert (rendering.text, rendering.reply.thinking) == (prompter.text(*asking) + ending, start)


def test_each_template_gets_a_past_call_as_it_needs_it(tmp_path):
    def written(expression, condition="true"):
        body = f"{{% for c in m.tool_calls if {condition} %}}{{{{ {expression} }}}}{{% endfor %}}"
        prompter = Prompter(tmp_path, f"{{% for m in messages %}}{body}{{% endfor %}}")
        spaced = call("Brest") | {"function": {"name": "get_tide", "arguments": '{"port" : "Brest"}'}}
        return prompter.text(QUESTION, assistant(tool_calls=[spaced]), result("06:10"))

    assert written("c.function.arguments.port") == "Brest"
    assert written("'call ' + c.function.arguments") == 'call {"port" : "Brest"}'
    assert written("c.function.arguments.port", "m.content is none") == "Brest"
    assert written("m.content + c.function.arguments.port") == "Brest"
