"""`Int4Linear`, and checkpoints in each format, against arithmetic done here in NumPy."""

import json
import shutil

import numpy as np
import pytest
import tercel
from conftest import Foreign
from safetensors.numpy import load_file, save_file

IDS = list(range(3, 40))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def pack(codes, axis, order=range(8)):
    codes = np.moveaxis(codes, axis, -1).astype(np.uint32)
    eights = codes.reshape(*codes.shape[:-1], -1, 8)
    words = sum(eights[..., column] << np.uint32(4 * nibble) for nibble, column in enumerate(order))
    return np.ascontiguousarray(np.moveaxis(words, -1, axis)).view(np.int32)


class Layer:
    def __init__(self, inputs, outputs, size=32, scattered=False, seed=0):
        random = np.random.default_rng(seed)
        self.groups = np.arange(inputs, dtype=np.int32) // size
        shape = self.groups[-1] + 1, outputs
        if scattered:
            np.random.default_rng(scattered).shuffle(self.groups)
        self.codes = random.integers(16, size=(inputs, outputs))
        self.zeros = random.integers(5, 11, size=shape)
        self.scales = random.uniform(0.01, 0.03, shape).astype(np.float16)
        self.weights = ((self.codes - self.zeros[self.groups]) * self.scales[self.groups]).astype(np.float32)

    def gptq(self, version=1):
        zeros = pack(self.zeros - (version == 1), 1)
        return {"qweight": pack(self.codes, 0), "qzeros": zeros, "scales": self.scales, "g_idx": self.groups}

    def awq(self):
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {
            "qweight": pack(self.codes, 1, order),
            "qzeros": pack(self.zeros, 1, order),
            "scales": self.scales,
        }

    def compressed(self):
        return {
            "weight_packed": pack(self.codes.T, 1),
            "weight_scale": np.ascontiguousarray(self.scales.T),
            "weight_zero_point": pack(self.zeros.T, 0),
            "weight_g_idx": self.groups,
        }

    def dense(self):
        return {"weight": np.ascontiguousarray(self.weights.T)}


@pytest.mark.parametrize("size", [32, 64, 128, 200])
def test_a_layer_expands_exactly(size):
    plain, scattered = Layer(200, 24, size), Layer(200, 24, size, scattered=True)
    assert np.array_equal(tercel.Int4Linear.from_awq(**plain.awq()).dequantize(), plain.weights)
    assert np.array_equal(tercel.Int4Linear.from_gptq(**plain.gptq(2), version=2).dequantize(), plain.weights)
    assert np.array_equal(tercel.Int4Linear.from_gptq(**scattered.gptq()).dequantize(), scattered.weights)


def test_a_layer_multiplies_a_transposed_numpy_array():
    layer = Layer(64, 8)
    x = np.random.default_rng(0).standard_normal((64, 5), np.float32).T
    np.testing.assert_allclose(tercel.Int4Linear.from_awq(**layer.awq())(x), x @ layer.weights, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version is 3"),
        ({"qzeros": np.zeros((2, 5), np.int32)}, "qzeros has shape"),
        ({"qweight": np.zeros((8, 8), np.float32)}, "qweight is float32"),
        ({"g_idx": np.zeros(64, np.int64)}, "g_idx does not put"),
        ({"scales": [1]}, "scales is a list"),
    ],
)
def test_a_bad_layer_is_refused(changes, message):
    with pytest.raises(tercel.Error, match=message):
        tercel.Int4Linear.from_gptq(**Layer(64, 8).gptq() | changes)


def test_a_bad_input_is_refused():
    with pytest.raises(tercel.InvalidArgument, match=r"expected float16, bfloat16 or float32 \[..., 64\]"):
        tercel.Int4Linear.from_gptq(**Layer(64, 8).gptq())(np.zeros((2, 63), np.float32))


def rewrite(source, folder, settings, store):
    """Replaces each projection with `store(name, make)`, where `make(...)` gives a `Layer` of its shape."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    for seed, name in enumerate(sorted(name for name in tensors if name.endswith("proj.weight"))):
        outputs, inputs = tensors.pop(name).shape
        parts = store(name, lambda shape=(inputs, outputs), seed=seed, **kw: Layer(*shape, seed=seed, **kw))
        tensors |= {name.replace("weight", part): array for part, array in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"weights": {"num_bits": 4, "symmetric": False, "group_size": 32}}},
}
CHECKPOINTS = {
    "gptq": (GPTQ | {"sym": False}, lambda name: {}, lambda name, layer: layer.gptq()),
    "gptq_v2": (
        GPTQ | {"checkpoint_format": "gptq_v2"},
        lambda name: {"size": 64},
        lambda name, layer: layer.gptq(2),
    ),
    "whole columns": (
        GPTQ | {"group_size": -1},
        lambda name: {"size": 999},
        lambda name, layer: layer.gptq(),
    ),
    "activation order": (GPTQ, lambda name: {"scattered": 1}, lambda name, layer: layer.gptq()),
    "orders that differ": (
        GPTQ,
        lambda name: {"scattered": sum(name.encode())},
        lambda name, layer: layer.gptq(),
    ),
    "groups that differ": (
        GPTQ,
        lambda name: {"size": 64 if "up_" in name else 32},
        lambda name, layer: layer.gptq(),
    ),
    "some in float": (
        GPTQ,
        lambda name: {},
        lambda name, layer: layer.dense() if "k_" in name or "down" in name else layer.gptq(),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32},
        lambda name: {},
        lambda name, layer: layer.awq(),
    ),
    "compressed-tensors": (COMPRESSED, lambda name: {"scattered": 1}, lambda name, layer: layer.compressed()),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_gives_the_logits_of_its_expanded_weights(tiny, tmp_path, device, kind):
    settings, form, store = CHECKPOINTS[kind]
    packed = rewrite(tiny, tmp_path / "packed", settings, lambda name, make: store(name, make(**form(name))))
    dense = rewrite(tiny, tmp_path / "dense", None, lambda name, make: make(**form(name)).dense())
    logits, expected = (
        tercel.LLM(folder, device, quantize_activations=False, cache_size="8MiB").logits(IDS)
        for folder in (packed, dense)
    )
    np.testing.assert_allclose(logits, expected, atol=1e-4 if device == "cpu" else 2e-2, equal_nan=False)


def test_spurious_biases_and_sidecar_settings_change_nothing(make_tiny):
    folder = make_tiny(quantization_config=GPTQ)
    expected = tercel.LLM(folder, cache_size="8MiB").logits(IDS)

    def logits_with(extras):
        save_file(tensors | extras, folder / "gptq_model-4bit-32g.safetensors")
        return tercel.LLM(folder, cache_size="8MiB").logits(IDS)

    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    zeros = {
        name.replace("scales", "bias"): np.zeros_like(array[0])
        for name, array in tensors.items()
        if "scales" in name
    }
    spurious = {name: array for name, array in zeros.items() if name not in tensors}
    spurious["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    assert np.array_equal(logits_with(spurious), expected)
    assert np.abs(logits_with(zeros) - expected).max() > 0.1


@pytest.mark.parametrize("shape", [(64,), (3, 64), (2, 1, 3, 64)])
def test_a_layer_takes_any_librarys_array(shape):
    layer = Layer(64, 8)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    result = np.from_dlpack(tercel.Int4Linear.from_gptq(**layer.gptq())(Foreign(x)))
    np.testing.assert_allclose(result, x @ layer.weights, atol=1e-5, equal_nan=False)
