"""MultiHeadAttention, Attention, and the packed operators."""

import numpy as np
import onnx_graphs as graphs
import pytest
from attention_cases import pairwise
from onnx_graphs import check, node, noise

pytestmark = pytest.mark.parametrize(("target", "dtype"), graphs.TARGETS)

BATCH, HEADS, SIZE, TOKENS = 3, 2, 16, 21
WIDTH = HEADS * SIZE
LENGTHS = np.int32([21, 1, 9])


def mask_of(kind, keys):
    random = np.random.default_rng(1)
    return {
        "lengths": LENGTHS,
        "an empty row": np.int32([5, 0, keys]),
        "ends and starts": np.int32([21, 4, 9, 3, 0, 8]),
        "right": np.int32(np.arange(keys) < LENGTHS[:, None]),
        "left": np.int32(np.arange(keys) >= LENGTHS[:, None] - 1),
        "by query": random.integers(2, size=(BATCH, TOKENS, keys), dtype=np.int32)
        | np.eye(1, keys, dtype=np.int32),
    }[kind]


def cases(**axes):
    common = {"causal": [0, 1], "past": [None, 0, 30], "scores": [False, True]}
    return pytest.mark.parametrize(
        "case", list(pairwise(**common, **axes)), ids=lambda case: "-".join(map(str, case.values()))
    )


def extras(case, dtype):
    keys = TOKENS + (case["past"] or 0)
    feeds = noise(dtype, scores=(1, HEADS, TOKENS, keys)) if case["scores"] else {}
    return feeds | ({"mask": mask_of(case["mask"], keys)} if case["mask"] else {})


def named(names, *given):
    return [name if any(name in each for each in given) else "" for name in names.split()]


# In a row that keeps no key, a large filter value would round the scores away.
FILTER = {"an empty row": -20.0, "left": -20.0, "ends and starts": -20.0}


@cases(mask=[None, "lengths", "an empty row", "right", "left", "by query"], bias=[False, True])
def test_multi_head_attention(case, target, dtype):
    feeds = noise(dtype, **dict.fromkeys("qkv", (BATCH, TOKENS, WIDTH))) | extras(case, dtype)
    if case["bias"]:
        feeds["bias"] = noise(dtype, bias=3 * WIDTH)["bias"] / 4
    if case["past"] is not None:
        feeds |= noise(
            dtype, past_k=(BATCH, HEADS, case["past"], SIZE), past_v=(BATCH, HEADS, case["past"], SIZE)
        )
    outputs = ["y"] if case["past"] is None else ["y", "keys", "values"]
    attributes = {
        "num_heads": HEADS,
        "unidirectional": case["causal"],
        "mask_filter_value": FILTER.get(case["mask"], -1e4),
    }
    check(
        node(
            "MultiHeadAttention", named("q k v bias mask scores past_k past_v", feeds), outputs, **attributes
        ),
        feeds,
        target,
    )


@pytest.mark.parametrize(("queries", "new_keys"), [(1, 1), (1, 7), (2, 7), (6, 7), (7, 3), (19, 70)])
def test_causal_attention_with_more_or_fewer_queries_than_keys(queries, new_keys, target, dtype):
    for case in pairwise(past=[0, 5], mask=[None, "lengths", "holes"], scores=[False, True]):
        keys = case["past"] + new_keys
        feeds = noise(dtype, q=(BATCH, queries, WIDTH), **dict.fromkeys("kv", (BATCH, new_keys, WIDTH)))
        if case["past"]:
            feeds |= noise(dtype, **dict.fromkeys(["past_k", "past_v"], (BATCH, HEADS, case["past"], SIZE)))
        outputs = ["y", "keys", "values"] if case["past"] else ["y"]
        heads = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
        inputs = named("q k v mask past_k past_v", feeds)
        if queries > 1 or case["past"]:  # on the rest, ONNX Runtime's releases disagree
            check(node("Attention", inputs, outputs, domain="", is_causal=1, **heads), feeds, target)

        if case["scores"]:
            feeds |= noise(dtype, scores=(1, HEADS, queries, keys))
        if case["mask"]:
            holes = np.int32(np.arange(keys) % np.c_[2:5] != 1)
            feeds["mask"] = holes if case["mask"] == "holes" else np.int32([keys, 1, (keys + 1) // 2])
        inputs = named("q k v bias mask scores past_k past_v", feeds)
        check(node("MultiHeadAttention", inputs, outputs, num_heads=HEADS, unidirectional=1), feeds, target)


def test_the_other_forms_of_multi_head_attention(target, dtype):
    def attend(make_session, **feeds):
        model = graphs.model_of(
            [node("MultiHeadAttention", list(feeds), ["y"], num_heads=HEADS)], feeds, ["y"]
        )
        return make_session(model).run(None, feeds)[0]

    qkv = noise(dtype, qkv=(BATCH, TOKENS, HEADS, 3, SIZE))["qkv"]
    q, k, v = (qkv[:, :, :, i].reshape(BATCH, TOKENS, WIDTH) for i in range(3))
    expected = attend(graphs.theirs, **graphs.widened({"q": q, "k": k, "v": v}))
    by_head = {name: qkv[:, :, :, i].swapaxes(1, 2).copy() for i, name in ((1, "k"), (2, "v"))}
    for feeds in {"qkv": qkv}, {"q": q, "kv": qkv[:, :, :, 1:].copy()}, {"q": q} | by_head:
        graphs.assert_close(attend(lambda model: graphs.ours(model, target), **feeds), expected)


def projection(dtype, value_width=WIDTH):
    constants = noise(dtype, w=(24, 2 * WIDTH + value_width), b=2 * WIDTH + value_width)
    return {name: value / 8 for name, value in constants.items()}, [WIDTH, WIDTH, value_width]


@cases(mask=[None, "lengths", "ends and starts", "right", "left", "by query"])
def test_attention(case, target, dtype):
    constants, widths = projection(dtype, 48 if case["past"] is None else WIDTH)
    # ONNX Runtime takes no bias beside a past.
    feeds = noise(dtype, x=(BATCH, TOKENS, 24)) | extras(
        case | {"scores": case["scores"] and case["past"] is None}, dtype
    )
    if case["past"] is not None:
        feeds |= noise(dtype, past=(2, BATCH, HEADS, case["past"], SIZE))
    outputs = ["y"] if case["past"] is None else ["y", "present"]
    attributes = {
        "num_heads": HEADS,
        "unidirectional": case["causal"],
        "qkv_hidden_sizes": widths,
        "mask_filter_value": FILTER.get(case["mask"], -1e4),
    }
    check(
        node("Attention", named("x w b mask past scores", feeds, constants), outputs, **attributes),
        feeds,
        target,
        constants,
    )


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("kind", ["Attention", "MultiHeadAttention"])
def test_the_packed_operators_equal_the_padded_ones(kind, scores, target, dtype):
    """ONNX Runtime has no CPU kernels for them."""
    projects = kind == "Attention"
    constants, widths = (
        projection(dtype, 48) if projects else ({"b": noise(dtype, b=3 * WIDTH)["b"] / 4}, None)
    )
    attributes = {"num_heads": HEADS} | ({"qkv_hidden_sizes": widths} if projects else {})
    feeds = noise(
        dtype,
        x=(BATCH, TOKENS, 24 if projects else WIDTH),
        **({"scores": (BATCH, HEADS, TOKENS, TOKENS)} if scores else {}),
    ) | {"mask": LENGTHS}
    start = "{0} w b" if projects else "{0} {0} {0} b"
    padded = node(
        kind,
        named(start.format("x") + (" mask - scores" if projects else " mask scores"), feeds, constants),
        ["y"],
        **attributes,
    )
    wide = graphs.widened(feeds)
    expected = graphs.theirs(graphs.model_of([padded], wide, ["y"], graphs.widened(constants))).run(
        None, wide
    )[0]

    nodes = [
        node("RemovePadding", ["x", "mask"], ["packed", "offsets", "starts", "longest"]),
        node(
            f"Packed{kind}",
            [*start.format("packed").split(), "offsets", "starts", *["scores"] * scores],
            ["attended"],
            **attributes,
        ),
        node("RestorePadding", ["attended", "offsets"], ["y"]),
    ]
    session = graphs.ours(
        graphs.model_of(nodes, feeds, ["y", "offsets", "starts", "longest"], constants), target
    )
    restored, offsets, starts, longest = session.run(None, feeds)
    graphs.assert_close(restored, expected * (np.arange(TOKENS) < LENGTHS[:, None])[..., None])
    assert (offsets.ravel()[19:34].tolist(), starts.tolist(), longest.tolist()) == (
        [19, 20, 21, *range(42, 51), 22, 23, 24],
        [0, 21, 22, 31],
        [21],
    )
    with pytest.raises(Exception, match=r"sequence_token_count\[1\] is 22"):
        session.run(None, feeds | {"mask": np.int32([1, 22, 3])})
