"""A published model, exported by PyTorch and optimised by ONNX Runtime's own tools."""

import collections
import json
from pathlib import Path

import numpy as np
import onnx_graphs as graphs
import onnxruntime
import pytest
import tercel
from tercel.bench.onnx_sessions import BERT_INPUTS, export_bert

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def feeds_of(lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 2000, mask.shape)
    return dict(zip(BERT_INPUTS, [ids * mask, mask, ids % 2], strict=True))


def run_and_count(model, device, feeds, folder):
    """The output, and how many nodes of each kind ran on each provider."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    session = tercel.onnxruntime.session(model, device, options)
    (output,) = session.run(None, feeds)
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
