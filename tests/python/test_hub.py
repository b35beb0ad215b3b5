"""Finding a model, with a stand-in for the Hub that serves a tiny one."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tercel import CheckpointError, InvalidArgument, hub

COMMIT = "c0ffee" + "0" * 34
NEEDED = ["1_Pooling/config.json", "config.json", "model.safetensors", "modules.json"]
NEEDED += ["sentence_bert_config.json", "tokenizer.json", "tokenizer_config.json"]
FILES = [*NEEDED, "onnx/model.safetensors", "pytorch_model.bin"]
CONTENTS = b"{}"


class Hub(BaseHTTPRequestHandler):
    """It has `our/model`, on the branches `main` and `v1`. Like some mirrors, it lists no trees."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        status, body, headers = 200, CONTENTS, {"X-Repo-Commit": COMMIT}
        revision = re.search("/(?:revision|resolve)/([^/]+)", path)
        if path == "/our/gguf/resolve/main/config.json":
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        elif "/our/model" not in path:
            status = 403
        elif revision and revision[1] not in ("main", "v1", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            status = 404
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "our/model", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            headers["ETag"] = tag_of(path.split("/", 5)[5])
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
        server.asked, server.run = [], run
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def files_of(site, name, **settings):
    """Or the error."""
    result = site.run(
        f"from tercel import hub; folder = hub.resolve({name!r}, str)\n"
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


@pytest.mark.parametrize("missing", ["tokenizer_config.json", "sentence_bert_config.json", "modules.json"])
def test_a_cache_that_another_tool_filled_is_completed(site, missing):
    held = [name for name in NEEDED if name != missing]
    site.run(f"import huggingface_hub as hf; [hf.hf_hub_download('our/model', name) for name in {held}]")
    assert files_of(site, "our/model", HF_HUB_OFFLINE="1") == held
    assert files_of(site, "our/model") == NEEDED


def test_a_model_that_cannot_be_had_says_why(site):
    opening = "other/model is not a folder or in the cache, and the Hub "
    assert files_of(site, "other/model") == opening + "answers with status 403"
    assert files_of(site, "other/model", HF_HUB_OFFLINE="1") == opening + "cannot be reached"
    assert files_of(site, "our/model@v2") == "our/model has no revision v2"
    assert files_of(site, "our/gguf") == "our/gguf has no config.json"


def test_all_files_come_from_the_commit_of_the_first(site):
    files_of(site, "our/model")
    by_branch = {path for path in site.asked if "/main" in path}
    assert by_branch == {"/our/model/resolve/main/config.json"}


def test_a_model_is_refused_before_its_weights_are_fetched(site):
    result = site.run("import tercel; tercel.LLM('our/model')")
    assert "CheckpointError" in result.stderr
    assert not any(path.endswith(".safetensors") for path in site.asked)


@pytest.mark.parametrize("name", ["", "./nowhere", "a/b/c", "~nobody-here/x", "a/b@", "a/b@../c", __file__])
def test_what_is_not_a_model_is_refused_without_asking_the_hub(name):
    with pytest.raises(CheckpointError, match="neither a folder nor a Hub id"):
        hub.resolve(name, print)


def test_other_mistakes_are_named(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(CheckpointError, match="does not read GGUF"):
        hub.resolve(tmp_path / "model.gguf", print)
    with pytest.raises(InvalidArgument, match="not NoneType"):
        hub.resolve(None, print)
