"""Each setting and tensor of a checkpoint is used, is known to be harmless, or is refused by name."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tercel
from checkpoints import change_config, change_tensors, logits, tensors_in
from conftest import ROOT
from safetensors.numpy import save_file
from tercel import _native

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
GPT2 = {"model_type": "gpt2"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}


def compressed(weights=(), scheme=(), **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **dict(weights)}, **dict(scheme)}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"a": group},
        **settings,
    }


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def add_modules(folder, *names):
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" if i else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(["Transformer", *names])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    if "Pooling" in names:
        change_config(
            folder, {"word_embedding_dimension": 16, "pooling_mode": "cls"}, "1_Pooling/config.json"
        )


def quantized(folder, *flags):
    out = folder / "int4"
    done = subprocess.run(
        [sys.executable, "-m", "tercel", "quantize", folder, out, *flags], capture_output=True, text=True
    )
    return out, done.stderr


@pytest.fixture
def bert(tiny_bert, tmp_path):
    return shutil.copytree(tiny_bert, tmp_path / "bert")


# Real files


def test_every_real_config_of_a_family_that_we_run_passes(golden):
    families = set(re.findall(r'FAMILY\("(.*?)"', (ROOT / "src/models/families/table.inc").read_text()))
    passed = []
    for folder in sorted((golden / "configs").iterdir()):
        is_known = json.loads((folder / "config.json").read_text()).get("model_type", "gpt2") in families
        if is_known:
            assert _native.explain(folder, None)["parameters"] > 10**7
            passed.append(folder.name)
        else:
            with pytest.raises(tercel.CheckpointError, match="is not supported"):
                _native.explain(folder, None)
    assert len(passed) >= 25


def test_a_real_checkpoints_settings_and_tensor_names_load(golden, tmp_path):
    """Qwen1.5's GPTQ files at a tiny width. They give every layer a bias, most of them zeros."""
    real = golden / "configs/qwen1.5-14b-chat-gptq-int4"
    for name in ("config.json", "generation_config.json"):
        shutil.copyfile(real / name, tmp_path / name)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    change_config(tmp_path, sizes | {"vocab_size": 64})
    _native.write_random_weights(tmp_path, 0)
    expected = logits(tmp_path)
    names = json.loads((real / "model.safetensors.index.json").read_text())["weight_map"].keys()
    spurious = names - tensors_in(tmp_path).keys()
    change_tensors(tmp_path, dict.fromkeys(spurious, np.zeros(32, np.float16)))
    assert spurious
    assert tensors_in(tmp_path).keys() == names
    assert np.array_equal(logits(tmp_path), expected)


# config.json


def test_keys_that_transformers_never_reads_change_nothing(tiny):
    expected = logits(tiny)
    code = {"AutoConfig": "configuration.Qwen2Config", "AutoModelForCausalLM": "modeling.Qwen2ForCausalLM"}
    change_config(
        tiny, {"use_mrope": False, "unsloth_version": "2025.1", "note": {"by": ["me"]}, "mlp_bias": True}
    )
    change_config(
        tiny, {"architectures": ["Qwen2ForCausalLM"], "auto_map": code, "pruned_heads": {}, "is_causal": True}
    )
    assert np.array_equal(logits(tiny), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"per_layer_config": {"1": {"hidden_act": "relu"}}}, "per_layer_config"),
        ({"layer_types": ["full_attention", "linear_attention"]}, r"layer_types\[1\]"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, r"layer_types\[0\]"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "alpha": 1000}}, "rope_scaling.'alpha'"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 5}},
            "rope_theta",
        ),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2 | {"sliding_window": 4}, "sliding_window"),
        ({"model_type": "llama", "sliding_window": 127}, "sliding_window"),
        ({"architectures": ["Qwen2ForTokenClassification"]}, "a classifier"),
        ({"architectures": ["Qwen2ForProcessRewardModel"]}, "a reward model"),
        ({"architectures": ["Qwen2Model"]}, "an embedding model"),
        ({"architectures": ["Qwen2BidirectionalForCausalLM"], "auto_map": {"AutoModel": "a.B"}}, "own code"),
        ({"auto_map": {"AutoModelForCausalLM": "other/repo--modeling.NewForCausalLM"}}, "own code"),
    ],
)
def test_a_model_that_would_run_as_another_is_refused_without_its_weights(tiny, changes, cause):
    (tiny / "model.safetensors").unlink()
    change_config(tiny, changes)
    for check in (_native.check_decoder_config, tercel.LLM):
        with pytest.raises(tercel.CheckpointError, match=cause):
            check(tiny)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": None},
        {"sliding_window": 128},
        {"sliding_window": 2, "layer_types": ["full_attention"] * 2},
    ],
)
def test_a_window_that_never_binds_a_llama_changes_nothing(make_tiny, changes):
    folder = make_tiny(model_type="llama")
    expected = logits(folder)
    change_config(folder, changes)
    assert np.array_equal(logits(folder), expected)


def test_layer_types_choose_the_layers_that_slide(make_tiny):
    """After two layers, a window of 2 lets token 3 see back to token 1, and a full layer to token 0."""

    def sees_first_token(types):
        llm = tercel.LLM(
            make_tiny(model_type="mistral", sliding_window=2, layer_types=types), cache_size="1MiB"
        )
        return not np.array_equal(llm.logits([1, 2, 3, 4])[3], llm.logits([9, 2, 3, 4])[3])

    assert not sees_first_token(["sliding_attention"] * 2)
    assert sees_first_token(["sliding_attention", "full_attention"])


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2.5}}, 320),
        ({"rope_scaling": {}, "rope_parameters": {"rope_type": "linear", "factor": 2}}, 256),
        ({"rope_scaling": {"type": "yarn", "factor": 4}, "original_max_position_embeddings": 100}, 400),
        ({"max_position_embeddings": None}, 32768),
        ({"max_position_embeddings": None, "model_type": "mistral"}, 131072),
    ],
)
def test_the_longest_context(tiny, changes, context):
    change_config(tiny, changes)
    assert _native.check_decoder_config(tiny) == context


def test_transformers_weights_may_name_an_index(tiny):
    expected = logits(tiny)
    shutil.copy(tiny / "model.safetensors", tiny / "tuned.safetensors")
    change_tensors(tiny, {HEAD: noise(200, 112)})
    change_config(tiny, {"transformers_weights": "tuned.safetensors.index.json"})
    with pytest.raises(tercel.CheckpointError, match="transformers_weights"):
        logits(tiny)
    change_config(tiny, {"weight_map": {HEAD: "tuned.safetensors"}}, "tuned.safetensors.index.json")
    assert np.array_equal(logits(tiny), expected)
    out, _ = quantized(tiny)
    assert "transformers_weights" not in (out / "config.json").read_text()
    rounded = logits(out)
    change_config(out, {"transformers_weights": "tuned.safetensors"})  # as a quantizer that copies the config
    assert np.array_equal(logits(out), rounded)


def test_an_adapter_that_is_not_applied_is_refused_for_both_kinds_of_model(tiny, bert):
    for folder, check in (tiny, tercel.LLM), (bert, _native.check_encoder_config), (bert, tercel.Encoder):
        change_config(folder, {"peft_type": "IA3"}, "adapter_config.json")
        with pytest.raises(tercel.CheckpointError, match=r"adapter_config\.json"):
            check(folder)


def test_a_gpt2_is_an_encoder_if_it_classifies_or_embeds(make_tiny):
    assert _native.is_encoder(make_tiny(**GPT2, architectures=["GPT2ForTokenClassification"]))
    folder = make_tiny(**GPT2, architectures=["GPT2Model"])
    assert not _native.is_encoder(folder)
    add_modules(folder, "Pooling")
    assert _native.is_encoder(folder)
    with pytest.raises(tercel.CheckpointError, match=r"modules\.json"):
        tercel.LLM(folder)


# Quantization


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ
        | {
            "damp_percent": 0.1,
            "static_groups": False,
            "model_file_base_name": "model",
            "is_marlin_format": False,
        },
        GPTQ
        | {"method": "gptq", "format": "gptq", "pack_dtype": "int32", "meta": {"mse": 0}, "rotation": None},
        GPTQ | {"dynamic": {"-:.*down_proj": {}, "+:.*q_proj": {"bits": 4, "group_size": 64}}, "adapter": {}},
        GPTQ
        | {"act_bits": 16, "act_sym": True, "data_type": "int", "iters": 200, "autoround_version": "0.5.1"},
        AWQ
        | {"backend": "autoawq", "do_fuse": False, "modules_to_not_convert": ["lm_head"], "zero_point": True},
        AWQ | {"provider": "auto-round", "sym": True, "zero_point": False},
        compressed(
            {"actorder": "weight", "observer": "mse"},
            kv_cache_scheme=None,
            transform_config={},
            version="0.9",
        ),
        compressed(kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"}),
        {"quant_method": "fp8", "kv_cache_scheme": "static"},
        {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
        compressed(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}, ignore=["lm_head"]),
    ],
)
def test_what_quantizers_usually_write_passes(tiny, settings):
    change_config(tiny, {"quantization_config": settings})
    assert _native.check_decoder_config(tiny) == 128


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (GPTQ | {"rotation": "random"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 32}}, "adapter"),
        (GPTQ | {"dynamic": {".*": {"bits": 3}}}, "bits"),
        (GPTQ | {"dynamic": {".*": {"rotation": "hadamard"}}}, "rotation"),
        (GPTQ | {"act_bits": 8}, "act_bits"),
        (GPTQ | {"data_type": "mx_fp"}, "data_type"),
        (AWQ | {"backend": "llm-awq"}, "backend"),
        (AWQ | {"invented_tomorrow": False}, "invented_tomorrow"),
        (compressed(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed({"block_structure": [128, 128]}), "block_structure"),
        (compressed(scheme={"format": "lut-b"}), "format"),
        ({"quant_method": "fp8", "kv_cache_scheme": "int8"}, "kv_cache_scheme"),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "pre_quant_scale": True}, "pre_quant_scale"),
    ],
)
def test_other_quantization_settings_are_refused_wherever_they_are(make_tiny, settings, key):
    in_config, in_sidecar = make_tiny(), make_tiny(quantization_config=GPTQ)
    change_config(in_config, {"quantization_config": settings})
    change_config(in_sidecar, settings, "quantize_config.json")
    for folder in in_config, in_sidecar:
        with pytest.raises(tercel.CheckpointError, match=key):
            _native.check_decoder_config(folder)


def test_settings_that_disagree_about_the_zeros_are_refused(make_tiny):
    folder = make_tiny(quantization_config=GPTQ | {"sym": False})
    change_config(folder, GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, "quantize_config.json")
    with pytest.raises(tercel.CheckpointError, match="checkpoint_format"):
        logits(folder)


# Tensors


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.norm.bias",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.k_scale",
        "model.layers.1.mlp.up_proj.lora_A.weight",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.layers.2.input_layernorm.weight",
        "score.weight",
    ],
)
def test_a_tensor_that_would_be_left_out_is_refused_before_loading(tiny, name):
    change_tensors(tiny, {name: noise(112)})
    with pytest.raises(tercel.CheckpointError, match=re.escape(name)):
        tercel.LLM(tiny, on_progress=pytest.fail)


def test_quantize_refuses_such_a_tensor_too(tiny):
    change_tensors(tiny, {"lm_head.bias": noise(200)})
    out, error = quantized(tiny)
    assert "lm_head.bias" in error
    assert not out.exists()


def test_buffers_and_heads_for_other_tasks_change_nothing(make_tiny, bert):
    gpt2 = make_tiny(**GPT2)
    expected = logits(gpt2), tercel.Encoder(bert).embed("a b")
    change_tensors(gpt2, {f"transformer.h.0.attn.{name}": noise(4) for name in ("bias", "masked_bias")})
    spare = [
        "bert.embeddings.position_ids",
        "bert.pooler.dense.weight",
        "cls.predictions.bias",
        "qa_outputs.weight",
    ]
    change_tensors(bert, dict.fromkeys(spare, noise(4)))
    assert np.array_equal(logits(gpt2), expected[0])
    assert np.array_equal(tercel.Encoder(bert).embed("a b"), expected[1])
    change_tensors(bert, {"linear.weight": noise(8, 16)})  # as in ColBERT
    with pytest.raises(tercel.CheckpointError, match=r"linear\.weight"):
        tercel.Encoder(bert)


@pytest.mark.parametrize("flags", [[], ["--quantize-head"]])
def test_a_stored_head_is_used_although_the_config_ties_it(tiny, flags):
    for folder in tiny, quantized(tiny, *flags)[0]:
        expected = logits(folder)
        change_config(folder, {"tie_word_embeddings": True})
        assert np.array_equal(logits(folder), expected)


@pytest.mark.parametrize("keeps_embedding", [False, True])
def test_a_tied_matrix_may_be_stored_as_the_head(make_tiny, keeps_embedding):
    usual, other = make_tiny(tie_word_embeddings=True), make_tiny(tie_word_embeddings=True)
    table = tensors_in(usual)[EMBEDDING]
    change_tensors(other, {HEAD: table, EMBEDDING: table if keeps_embedding else None})
    assert np.array_equal(logits(other), logits(usual))
    assert np.array_equal(
        logits(quantized(other, "--quantize-head")[0]), logits(quantized(usual, "--quantize-head")[0])
    )


# Encoders


def test_a_gpt2_classifier_reads_its_last_token_that_is_not_padding(make_tiny, byte_model):
    folder = make_tiny(**GPT2, vocab_size=512, architectures=["GPT2ForSequenceClassification"])
    shutil.copy(byte_model / "tokenizer.json", folder)
    change_tensors(folder, {"score.weight": noise(2, 112)})
    whole = tercel.Encoder(folder).classify(["a.b", "a.b..", ""])
    start, dot = tercel.LLM(byte_model, cache_size="1MiB").tokenize(".")
    change_config(folder, {"pad_token_id": dot})
    padded = tercel.Encoder(folder).classify(["a.b..", "..."])
    assert not np.allclose(whole[0].logits, whole[1].logits, atol=0.01)
    assert np.allclose(padded[0].logits, whole[0].logits, atol=1e-4)
    assert np.allclose(padded[1].logits, whole[2].logits, atol=1e-4)
    change_config(folder, {"pad_token_id": start})  # now the empty text is all padding
    assert np.allclose(tercel.Encoder(folder).classify("").logits, whole[2].logits, atol=1e-4)


def test_the_poolers_output_as_the_embedding(bert):
    add_modules(bert, "Pooling")
    first_token = tercel.Encoder(bert).embed("a b")
    weight, bias = noise(16, 16) / 4, noise(16)
    change_tensors(bert, {"bert.pooler.dense.weight": weight, "bert.pooler.dense.bias": bias})
    add_modules(bert, "Normalize")
    modality = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    change_config(
        bert,
        {"modality_config": modality, "module_output_name": "sentence_embedding"},
        "sentence_bert_config.json",
    )
    expected = np.tanh(weight @ first_token + bias)
    assert np.allclose(tercel.Encoder(bert).embed("a b"), expected / np.linalg.norm(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "key"),
    [
        ("config.json", {"is_causal": True}, "is_causal"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "activation_function"),
        ("3_Normalize/config.json", {"module_output_name": "other"}, "module_output_name"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        (
            "sentence_bert_config.json",
            {"config_args": {"num_hidden_layers": 1}},
            "config_args.'num_hidden_layers'",
        ),
        ("sentence_roberta_config.json", {"model_kwargs": {"variant": "ema"}}, "model_kwargs.'variant'"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method_output_name": ["hidden_states", 1]}}},
            "method_output_name",
        ),
    ],
)
def test_sentence_transformers_settings_that_change_the_output_are_refused(bert, file, changes, key):
    add_modules(bert, "Pooling", "Dense", "Normalize")
    change_config(bert, {"in_features": 16, "out_features": 4}, "2_Dense/config.json")
    _native.check_encoder_config(bert)
    change_config(bert, changes, file)
    with pytest.raises(tercel.CheckpointError, match=key):
        _native.check_encoder_config(bert)


def test_a_module_of_another_package_is_refused(bert):
    add_modules(bert, "Pooling")
    path = bert / "modules.json"
    path.write_text(
        path.read_text().replace("sentence_transformers.models.Transformer", "custom_st.Transformer")
    )
    with pytest.raises(tercel.CheckpointError, match="custom_st"):
        _native.check_encoder_config(bert)


def test_a_dense_stages_tensors_are_all_used(bert):
    add_modules(bert, "Pooling", "Dense")
    change_config(bert, {"out_features": 4, "bias": False}, "2_Dense/config.json")
    save_file({"linear.weight": noise(4, 16), "linear.bias": noise(4)}, bert / "2_Dense/model.safetensors")
    with pytest.raises(tercel.CheckpointError, match=r"linear\.bias"):
        tercel.Encoder(bert)
