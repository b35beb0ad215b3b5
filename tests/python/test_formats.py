"""FP8, FP4 and int8 checkpoints, beside the same weights as floats. ml_dtypes rounds and decodes them."""

import shutil

import ml_dtypes
import numpy as np
import pytest
import tercel
from checkpoints import change_config, change_tensors, tensors_in
from conftest import EMULATORS

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
SIZES = {"hidden_size": 160, "num_attention_heads": 5, "intermediate_size": 288, "num_hidden_layers": 1}
IDS = [5, 17, 3, 101, 42, 7, 7, 190, 64, 11]
UP = "model.layers.0.mlp.up_proj"


def maxima(weight, block):
    """The largest magnitude in each block. Those at the edges may be short."""
    starts = [np.arange(0, size, step) for size, step in zip(weight.shape, block, strict=True)]
    return np.maximum.reduceat(np.maximum.reduceat(abs(weight), starts[0], 0), starts[1], 1)


def rounded(weight, scales, block, kind):
    """The codes, and the weights that they stand for."""
    spread = scales.repeat(block[0], 0).repeat(block[1], 1)[: weight.shape[0], : weight.shape[1]]
    codes = (np.rint(weight / spread) if kind is np.int8 else weight / spread).astype(kind)
    return codes, codes.astype(np.float32) * spread


def eight_bits(kind, name, block=(None, None), shape=lambda scales: scales, **others):
    def store(weight):
        sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
        scales = maxima(weight, sides) / np.float32(127 if kind is np.int8 else 448)
        codes, expanded = rounded(weight, scales, sides, kind)
        return {"weight": codes, name: shape(scales), **others}, expanded

    return store


def mxfp8(weight):
    powers = np.ceil(np.log2(maxima(weight, (1, 32)) / 448))
    codes, expanded = rounded(weight, np.exp2(powers), (1, 32), FP8)
    return {"weight": codes, "weight_scale": (powers + 127).astype(np.uint8)}, expanded


def nvfp4(weight):
    whole = np.array(abs(weight).max() / (6 * 448), np.float32)
    scales = (maxima(weight, (1, 16)) / (6 * whole)).astype(FP8)
    codes, expanded = rounded(weight, scales.astype(np.float32) * whole, (1, 16), FP4)
    nibbles = codes.view(np.uint8)
    stored = {
        "weight": nibbles[:, ::2] | nibbles[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": whole,
    }
    return stored | {"input_scale": ONE}, expanded


ONE = np.array(1, np.float32)
W8A8 = {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": {"num_bits": 8}}
FORMATS = {
    "blocks": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        eight_bits(FP8, "weight_scale_inv", (128, 128)),
    ),
    "unstated-blocks": ({"quant_method": "fp8"}, eight_bits(FP8, "weight_scale_inv", (128, 128))),
    "mistral": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        eight_bits(FP8, "weight_scale_inv", shape=np.squeeze, activation_scale=ONE),
    ),
    "modelopt-channels": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        eight_bits(FP8, "weight_scale", (1, None), np.ravel),
    ),
    "modelopt-blocks": (
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo", "kv_cache_quant_algo": "none"},
        eight_bits(FP8, "weight_scale", (128, 128), lambda scales: scales[:, None, :, None]),
    ),
    "mxfp8": ({"quant_method": "modelopt", "quantization": {"quant_algo": "MXFP8"}}, mxfp8),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
    "w8a8": (
        {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"a": W8A8}},
        eight_bits(np.int8, "weight_scale", (1, None)),
    ),
}


def convert(source, folder, settings, store):
    """Writes the quantized model to `folder`, and puts the weights that it stands for in the source."""
    shutil.copytree(source, folder)
    change_config(folder, {"quantization_config": settings})
    stored, floats = {}, {}
    for name, weight in tensors_in(source).items():
        if name.endswith("proj.weight"):
            tensors, floats[name] = store(weight.astype(np.float32))
            stored |= {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}
    change_tensors(folder, stored)
    change_tensors(source, floats)
    return folder


def logits(folder, device="cpu", **options):
    dtype = "float32" if device in ("cpu", "reference") else "float16"
    llm = tercel.LLM(folder, device, dtype, cache_size="1MiB", quantize_activations=False, **options)
    return llm.logits(IDS)


def check(source, folder, device, **options):
    assert abs(logits(folder, device, **options) - logits(source, "reference")).max() < (
        1e-4 if device == "cpu" else 2e-2
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_logits_of_its_weights(make_tiny, tmp_path, name, device):
    source = make_tiny(**SIZES)
    folder = convert(source, tmp_path / name, *FORMATS[name])
    check(source, folder, device)
    assert f"({'fp4' if name == 'nvfp4' else 'int8' if name == 'w8a8' else 'fp8'}, " in repr(
        tercel.LLM(folder, device, cache_size="1MiB")
    )


@pytest.mark.parametrize("emulator", EMULATORS)
@pytest.mark.parametrize("name", ["blocks", "nvfp4", "w8a8"])
def test_so_it_does_in_the_emulators(make_tiny, tmp_path, name, emulator):
    source = make_tiny(**SIZES)
    check(source, convert(source, tmp_path / name, *FORMATS[name]), emulator)


def test_rounding_to_fp8_while_loading(make_tiny, tmp_path, device):
    source = make_tiny(**SIZES)
    tiny_and_huge = np.geomspace(1e-7, 0.3, 160, dtype=np.float32)  # so that some codes are subnormal
    change_tensors(source, {f"{UP}.weight": tensors_in(source)[f"{UP}.weight"] * tiny_and_huge * 10})
    original = shutil.copytree(source, tmp_path / "original")
    convert(source, tmp_path / "fp8", *FORMATS["modelopt-channels"])
    check(source, original, device, quantize="fp8")


def test_modelopts_settings_may_be_in_a_file_of_their_own(make_tiny, tmp_path):
    source = make_tiny(**SIZES)
    folder = convert(source, tmp_path / "nvfp4", None, nvfp4)
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    change_config(folder, {"quantization": settings | {"kv_cache_quant_algo": None}}, "hf_quant_config.json")
    check(source, folder, "cpu")
    change_config(
        folder, {"quantization": settings | {"kv_cache_quant_algo": "NVFP4"}}, "hf_quant_config.json"
    )
    with pytest.raises(tercel.CheckpointError, match="kv_cache_quant_algo"):
        logits(folder)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("blocks", {"weight": np.full((288, 160), np.nan, FP8)}, "weights that are NaN"),
        ("blocks", {"weight": np.zeros((288, 160), ml_dtypes.float8_e5m2)}, "F8_E5M2"),
        ("blocks", {"weight_scale_inv": None}, "weight_scale is missing"),
        ("blocks", {"weight_scale_inv": np.ones((2, 2), np.float32)}, r"_inv has shape \[2, 2\]"),
        ("blocks", {"weight_scale_inv": np.full((3, 2), np.inf, np.float32)}, "NaN or infinite"),
        ("blocks", {"pre_quant_scale": np.ones(160, np.float32)}, "pre_quant_scale"),
        ("nvfp4", {"weight_scale_2": None}, "neither a weight_scale_2"),
        ("nvfp4", {"weight_scale": np.ones((288, 10), np.uint8)}, "type U8, expected F8_E4M3"),
    ],
)
def test_a_damaged_layer_is_named(make_tiny, tmp_path, name, changes, cause):
    settings, store = FORMATS[name]

    def damage(weight):
        tensors, expanded = store(weight)
        if weight.shape == (288, 160):
            tensors = {key: tensor for key, tensor in (tensors | changes).items() if tensor is not None}
        return tensors, expanded

    with pytest.raises(tercel.CheckpointError, match=cause):
        logits(convert(make_tiny(**SIZES), tmp_path / "fp8", settings, damage))


def test_asymmetric_int8_needs_its_zero_points(make_tiny, tmp_path):
    settings, store = FORMATS["w8a8"]
    scheme = {"weights": W8A8["weights"] | {"symmetric": False}}
    folder = convert(
        make_tiny(**SIZES), tmp_path / "int8", settings | {"config_groups": {"a": scheme}}, store
    )
    with pytest.raises(tercel.CheckpointError, match="weight_zero_point is missing"):
        logits(folder)


def test_random_fp8_weights_load(make_tiny):
    for blocks in {}, {"weight_block_size": [128, 128]}:
        folder = make_tiny(**SIZES, quantization_config={"quant_method": "fp8", **blocks})
        assert 0.5 < logits(folder).std() < 2
