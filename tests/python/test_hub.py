"""Finding a model, with a stand-in for the Hub that serves a tiny one."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import TINY_CONFIG
from tercel import CheckpointError, InvalidArgument
from tercel.hub import folders


def empty(*names):
    return {name: {} for name in names}


COMMIT = "c0ffee" + "0" * 34
MODULES = [{"path": "", "type": "Transformer"}, {"path": "pool", "type": "Pooling"}]
ENCODER = {"config.json": TINY_CONFIG | {"model_type": "bert"}, "modules.json": MODULES}
ENCODER |= empty("pool/config.json", "model.safetensors", "sentence_bert_config.json")
ENCODER |= empty("tokenizer.json", "tokenizer_config.json")
NEEDED = sorted(ENCODER)
DECODER = {
    "config.json": {"model_type": "llama"},
    "model.safetensors.index.json": {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}},
    "tokenizer_config.json": {"added_tokens_decoder": {}},
}
DECODER |= empty("1.safetensors", "2.safetensors", "tokenizer.json", "generation_config.json")
DECODER |= empty("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
UNWANTED = empty("onnx/model.safetensors", "pytorch_model.bin", "consolidated.safetensors")


class Hub(BaseHTTPRequestHandler):
    """It has `our/model`, on the branches `main` and `v1`. Like some mirrors, it lists no trees."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        status, body, headers = 200, b"", {"X-Repo-Commit": COMMIT}
        revision = re.search("/(?:revision|resolve)/([^/]+)", path)
        if path.startswith("/our/empty/resolve/main/"):
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        elif "/our/model" not in path:
            status = 403
        elif revision and revision[1] not in ("main", "v1", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            status = 404
        elif path.startswith("/api/") and not self.server.lists:
            status = 503
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.server.files]
            body = json.dumps({"id": "our/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif (name := path.split("/", 5)[5]) in self.server.files:
            body, headers["ETag"] = json.dumps(self.server.files[name]).encode(), tag_of(name)
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


def tag_of(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def site(tmp_path):
    """Its `run` is a new process, because the Hub's client reads its settings only once."""

    def run(code, **settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **settings}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.run, server.files, server.lists = [], run, ENCODER | UNWANTED, True
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def files_of(site, name, **settings):
    """Or the error."""
    result = site.run(
        f"from tercel.hub import folders; folder = folders.resolve({name!r}, str)\n"
        "print(*sorted(str(path.relative_to(folder)) for path in folder.rglob('*.*')))",
        **settings,
    )
    return result.stdout.split() or result.stderr.splitlines()[-1].partition(": ")[2]


@pytest.mark.parametrize("name", ["our/model", "our/model@v1", f"our/model@{COMMIT}"])
def test_a_model_is_fetched_once(site, name):
    assert files_of(site, name) == NEEDED
    assert any(name.partition("@")[2] in path for path in site.asked)
    site.asked.clear()
    assert (files_of(site, name), site.asked) == (NEEDED, [])


def cache(site, names):
    """As another tool would. The client leaves a mark for each file that does not exist."""
    site.run(
        "import contextlib, huggingface_hub as hf, huggingface_hub.errors\n"
        f"for name in {list(names)}:\n"
        "    with contextlib.suppress(hf.errors.EntryNotFoundError): hf.hf_hub_download('our/model', name)"
    )


@pytest.mark.parametrize(
    ("model", "missing"),
    [
        (ENCODER, "tokenizer.json"),
        (ENCODER, "sentence_bert_config.json"),
        (ENCODER, "modules.json"),
        (DECODER, "generation_config.json"),
        (DECODER, "2.safetensors"),
    ],
)
def test_a_cache_that_another_tool_filled_is_completed_or_refused(site, model, missing):
    site.files = model | UNWANTED
    absent = ["special_tokens_map.json", "added_tokens.json", "config_sentence_transformers.json"]
    cache(site, [name for name in [*model, *absent] if name != missing])
    refusal = files_of(site, "our/model", HF_HUB_OFFLINE="1")
    assert f"the model has {missing}, and the Hub cannot be reached: load it once with Tercel" in refusal
    site.lists = False
    assert files_of(site, "our/model") == sorted(model)


def test_a_decoder_that_another_tool_cached_whole_works_offline(site):
    site.files = DECODER
    cache(site, DECODER)
    assert files_of(site, "our/model", HF_HUB_OFFLINE="1") == sorted(DECODER)


def test_a_copy_of_the_hubs_cache_alone_works_offline(site, tmp_path):
    assert files_of(site, "our/model") == NEEDED
    shutil.rmtree(tmp_path / "assets")
    assert files_of(site, "our/model", HF_HUB_OFFLINE="1") == NEEDED


def test_a_vocabulary_that_tokenizer_json_replaces_is_not_needed(site):
    site.files = ENCODER | empty("vocab.txt")
    assert files_of(site, "our/model") == NEEDED
    assert files_of(site, "our/model", HF_HUB_OFFLINE="1") == NEEDED


def test_every_file_that_can_change_the_result_is_fetched(site):
    model = {name: data for name, data in DECODER.items() if "safetensors" not in name}
    model["config.json"] = {"model_type": "llama", "transformers_weights": "other.safetensors"}
    model |= empty("other.safetensors", "adapter_model.safetensors", "chat_template.json")
    model["adapter_config.json"] = {"peft_type": "LORA"}
    site.files = model | UNWANTED | {"model.safetensors": {}}
    assert files_of(site, "our/model") == sorted(model)


@pytest.mark.parametrize("others", [{}, {"config.json": {}}])
def test_an_adapter_is_fetched_with_its_tokenizer(site, tiny, others):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tiny)}
    adapter = {"adapter_config.json": config} | empty(
        "adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json"
    )
    site.files = adapter | others | empty("training_args.bin")
    assert files_of(site, "our/model") == sorted(adapter | others)
    assert files_of(site, "our/model", HF_HUB_OFFLINE="1") == sorted(adapter | others)


def test_an_encoder_that_takes_messages_needs_its_chat_template(site):
    settings = {"sentence_bert_config.json": {"modality_config": {"message": {}}}}
    site.files = ENCODER | settings | empty("chat_template.jinja")
    assert files_of(site, "our/model") == sorted({*NEEDED, *settings, "chat_template.jinja"})


def test_no_other_model_takes_the_place_of_the_default(site):
    start = "import runpy, sys; sys.argv[1:] = ['generate', '--prompt=a']\n"
    result = site.run(start + "runpy.run_module('tercel', run_name='__main__')")
    assert result.returncode == 1
    assert site.asked
    assert all("SmolLM2" in path for path in site.asked if "/resolve/" in path)


def test_a_model_that_cannot_be_had_says_why(site):
    opening = "other/model is not a folder or in the cache, and the Hub "
    assert files_of(site, "other/model") == opening + "answers with status 403"
    assert files_of(site, "other/model", HF_HUB_OFFLINE="1") == opening + "cannot be reached"
    assert files_of(site, "our/model@v2") == "our/model has no revision v2"
    assert files_of(site, "our/empty") == "our/empty has no config.json"


SPLIT = [f"Q8_0/x-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUF = empty(
    ".gitattributes",
    "x-Q4_K_M.gguf",
    "x-UD-Q4_K_M.gguf",
    "x.IQ4_XS.gguf",
    "mmproj-Q8_0.gguf",
    "eagle3-x-Q4_K_M.gguf",
    *SPLIT,
)


def gguf_files_of(site, name, **settings):
    """The file that is chosen, and then all that were fetched. Or the error."""
    result = site.run(
        f"from tercel.hub import folders; file = folders.resolve({name!r}, str)\n"
        "print(file.name, *sorted(path.name for path in file.parent.rglob('*.gguf')))",
        **settings,
    )
    return result.stdout.split() or result.stderr.splitlines()[-1].partition(": ")[2]


@pytest.mark.parametrize(
    ("name", "others", "files"),
    [
        ("our/model", {}, ["x-Q4_K_M.gguf"]),
        ("our/model", {"config.json": {}}, ["x-Q4_K_M.gguf"]),
        ("our/model:iq4_xs", DECODER, ["x.IQ4_XS.gguf"]),
        ("hf.co/our/model:Q4_K_M", {}, ["x-Q4_K_M.gguf"]),
        ("our/model:UD-Q4_K_M", {}, ["x-UD-Q4_K_M.gguf"]),
        ("our/model@v1:Q8_0", {}, SPLIT),
    ],
)
def test_only_the_gguf_files_of_a_tag_are_fetched(site, name, others, files):
    site.files = GGUF | others
    names = [file.rpartition("/")[2] for file in files]
    assert gguf_files_of(site, name) == [names[0], *names]
    assert gguf_files_of(site, name, HF_HUB_OFFLINE="1") == [names[0], *names]


def test_a_tag_that_names_no_file_lists_those_that_there_are(site):
    site.files = GGUF
    assert re.search(r"no GGUF file tagged Q6_K.*x\.IQ4_XS\.gguf", gguf_files_of(site, "our/model:Q6_K"))


def test_all_files_come_from_the_commit_of_the_first(site):
    files_of(site, "our/model")
    by_branch = {path for path in site.asked if "/main" in path}
    assert by_branch == {"/our/model/resolve/main/config.json"}


def test_a_model_is_refused_before_its_weights_are_fetched(site):
    result = site.run("import tercel; tercel.LLM('our/model')")
    assert "CheckpointError" in result.stderr
    assert not any(path.endswith(".safetensors") for path in site.asked)


@pytest.mark.parametrize("name", ["", "./nowhere", "a/b/c", "~nobody-here/x", "a/b@", "a/b@../c", "x.gguf"])
def test_what_is_not_a_model_is_refused_without_asking_the_hub(name):
    with pytest.raises(CheckpointError, match="neither a folder nor a Hub id"):
        folders.resolve(name, print)


def test_other_mistakes_are_named(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(CheckpointError, match="takes no tag"):
        folders.resolve(f"{tmp_path}/model.gguf:Q8_0", print)
    with pytest.raises(InvalidArgument, match="not NoneType"):
        folders.resolve(None, print)
