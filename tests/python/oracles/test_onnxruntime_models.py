"""Published models, exported by PyTorch and optimised by ONNX Runtime's own tools."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_graphs as graphs
import onnxruntime
import pytest
import tercel
import torch
import transformers
from tercel.bench.onnx_sessions import BERT_INPUTS, export_bert


def feeds_of(lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 2000, mask.shape)
    return dict(zip(BERT_INPUTS, [ids * mask, mask, ids % 2], strict=True))


def run_and_count(model, device, feeds, folder):
    """The first output, and how many nodes of each kind ran on each provider."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    session = tercel.onnxruntime.session(model, device, options)
    output = session.run(None, feeds)[0]
    profile = json.loads(Path(session.end_profiling()).read_text())
    events = [each["args"] for each in profile if each["name"].endswith("_kernel_time")]
    return output, collections.Counter((each["provider"], each["op_name"]) for each in events)


@pytest.mark.skipif("cpu" not in graphs.DEVICES, reason="this build has no CPU back end")
def test_bert_base_gives_the_cpu_providers_output(real_model, tmp_path):
    folder = real_model("google-bert/bert-base-cased")
    bert = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    model = export_bert(bert).model.SerializeToString()
    feeds = feeds_of([40, 7, 23])
    output, counts = run_and_count(model, "cpu", feeds, tmp_path)
    assert counts["Tercel-cpu", "Attention"] == 12
    np.testing.assert_allclose(output, graphs.theirs(model).run(None, feeds)[0], atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("target", [name for name in graphs.DEVICES if name != "cpu"])
def test_berts_layers_stay_on_the_device(target, tmp_path):
    torch.manual_seed(0)
    small = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes = small if target.startswith("emulated") else {}  # or else bert-base's
    config = transformers.BertConfig(vocab_size=2000, attn_implementation="eager", **sizes)
    graph = export_bert(transformers.BertModel(config))
    feeds = feeds_of([40, 7, 23])
    (expected,) = graphs.theirs(graph.model.SerializeToString()).run(None, feeds)
    graph.convert_float_to_float16(keep_io_types=False)
    output, counts = run_and_count(graph.model.SerializeToString(), target, feeds, tmp_path)
    assert counts[f"Tercel-{target}", "Attention"] == config.num_hidden_layers
    # Only the ids and the mask are the host's, which it narrows to 32 bits.
    assert {kind for provider, kind in counts if provider == "CPUExecutionProvider"} <= {"Cast", "ReduceSum"}
    assert not any(kind == "MemcpyToHost" for _, kind in counts)
    assert np.linalg.norm(output - expected) < 5e-3 * np.linalg.norm(expected)


def export_gpt2(source, out, *dtypes):
    if not (old := os.environ.get("TERCEL_OLD_TRANSFORMERS")):
        pytest.skip(
            "ONNX Runtime exports GPT-2 with transformers 4.36: set TERCEL_OLD_TRANSFORMERS to its folder"
        )
    script = Path(__file__).with_name("export_gpt2.py")
    subprocess.run(
        [sys.executable, script, source, out, *dtypes], env=os.environ | {"PYTHONPATH": old}, check=True
    )
    return [(out / f"{dtype}.onnx").read_bytes() for dtype in dtypes]


def gpt2_steps(model, config):
    """Feeds for a prompt that is padded on the left, and for the token after it."""
    mask = (np.arange(20) >= np.array([[0], [13]])).astype(np.int32)
    ids = np.random.default_rng(0).integers(1000, 2000, mask.shape, np.int32)
    pasts = [np.zeros((2, 2, config.n_head, 0, config.n_embd // config.n_head), np.float32)] * config.n_layer
    for new in slice(0, 19), slice(19, 20):
        feeds = {"input_ids": ids[:, new], "attention_mask": mask[:, : new.stop]}
        feeds["position_ids"] = (mask.cumsum(1, np.int32) - 1).clip(0)[:, new]
        feeds |= {f"past_{layer}": past for layer, past in enumerate(pasts)}
        logits, *pasts = graphs.theirs(model).run(None, feeds)
        yield feeds, mask[:, new] == 1, logits


@pytest.mark.skipif("cpu" not in graphs.DEVICES, reason="this build has no CPU back end")
def test_distilgpt2_gives_the_cpu_providers_output(real_model, tmp_path):
    folder = real_model("distilbert/distilgpt2")
    (model,) = export_gpt2(folder, tmp_path, "float32")
    for feeds, real, expected in gpt2_steps(model, transformers.GPT2Config.from_pretrained(folder)):
        output, counts = run_and_count(model, "cpu", feeds, tmp_path)
        assert counts["Tercel-cpu", "Attention"] == 6
        np.testing.assert_allclose(output[real], expected[real], atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("target", [name for name in graphs.DEVICES if name != "cpu"])
def test_gpt2s_layers_stay_on_the_device(target, tmp_path):
    small = {"n_embd": 64, "n_head": 2, "n_layer": 2, "vocab_size": 2000}
    config = transformers.GPT2Config(**small if target.startswith("emulated") else {"n_layer": 6})
    config.save_pretrained(tmp_path)
    model, halved = export_gpt2(tmp_path, tmp_path, "float32", "float16")
    for feeds, real, expected in gpt2_steps(model, config):
        feeds |= {name: past.astype(np.float16) for name, past in feeds.items() if name.startswith("past")}
        output, counts = run_and_count(halved, target, feeds, tmp_path)
        assert counts[f"Tercel-{target}", "Attention"] == config.n_layer
        assert {provider for provider, _ in counts} == {f"Tercel-{target}"}
        assert not any(kind == "MemcpyToHost" for _, kind in counts)
        assert np.linalg.norm((output - expected)[real]) < 5e-3 * np.linalg.norm(expected[real])
