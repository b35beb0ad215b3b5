"""The rest of a layer, which the plugin runs only on a GPU."""

import numpy as np
import onnx_graphs as graphs
import pytest
import tercel
from onnx_graphs import check, node, noise

pytestmark = pytest.mark.parametrize("target", [name for name in graphs.DEVICES if name != "cpu"])

HALF = "float16"
X = (2, 5, 40)


@pytest.mark.parametrize("kind", ["Add", "Mul"])
@pytest.mark.parametrize(
    ("left", "right"),
    [(X, X), (X, (40,)), ((1,), X), (X, (2, 5, 1)), ((2, 1, 3, 1, 4), (5, 1, 2, 4)), ((0, 3), (3,))],
)
def test_broadcasts(kind, left, right, target):
    check(node(kind, ["a", "b"], ["y"], ""), noise(HALF, a=left, b=right), target)


@pytest.mark.parametrize(
    ("kind", "domain", "attributes"),
    [
        *((kind, "", {}) for kind in ("Relu", "Sigmoid", "Tanh", "Gelu")),
        ("Gelu", "", {"approximate": "tanh"}),
        ("Cast", "", {"to": 1}),
        ("Shape", "", {"start": -2}),
        *((kind, "com.microsoft", {}) for kind in ("Gelu", "BiasGelu", "FastGelu")),
        ("QuickGelu", "com.microsoft", {"alpha": 1.0}),
    ],
)
def test_functions(kind, domain, attributes, target):
    constants = noise(HALF, bias=40) if kind in ("BiasGelu", "FastGelu") else {}
    check(node(kind, ["x", *constants], ["y"], domain, **attributes), noise(HALF, x=X), target, constants)


@pytest.mark.parametrize("skip", [X, (5, 40)])
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [
        ("LayerNormalization", "x gamma beta", ["y"]),
        ("SimplifiedLayerNormalization", "x gamma", ["y"]),
        ("RMSNormalization", "x gamma", ["y"]),
        ("SkipLayerNormalization", "x skip gamma beta bias", ["y"]),
        ("SkipLayerNormalization", "x skip gamma", ["y", "", "", "sum"]),
        ("SkipSimplifiedLayerNormalization", "x skip gamma bias", ["y", "", "", "sum"]),
    ],
)
def test_norms(kind, inputs, outputs, skip, target):
    arrays = {
        name: value
        for name, value in noise(HALF, x=X, skip=skip, gamma=40, beta=40, bias=40).items()
        if name in inputs
    }
    feeds = {name: arrays.pop(name) for name in ("x", "skip") if name in arrays}
    check(
        node(kind, inputs.split(), outputs, "com.microsoft" if "Skip" in kind else "", epsilon=1e-3),
        feeds,
        target,
        arrays,
    )


def test_products(target):
    constants = {name: value / 6 for name, value in noise(HALF, w=(40, 24), turned=(24, 40), c=24).items()}
    check(node("MatMul", ["x", "w"], ["y"], ""), noise(HALF, x=X), target, constants)
    check(node("Gemm", ["x", "w", "c"], ["y"], ""), noise(HALF, x=(70, 40)), target, constants)
    check(node("Gemm", ["x", "turned"], ["y"], "", transB=1), noise(HALF, x=(1, 40)), target, constants)
    scaled = node("Gemm", ["x", "w"], ["y"], "", alpha=2.0)
    assert not graphs.is_ours(graphs.model_of([scaled], noise(HALF, x=(1, 40)), ["y"], constants), target)


def test_embeddings(target):
    tables = noise(HALF, words=(9, 40), places=(7, 40), kinds=(2, 40), gamma=40, beta=40)
    ids = np.int32([[8, 0, 3], [1, 1, 2]])
    check(node("Gather", ["words", "ids"], ["y"], ""), {"ids": ids - 2}, target, tables)
    feeds = {"ids": ids, "types": ids % 2, "mask": np.int32(ids > 0), "positions": np.int32([[6, 2, 4]])}
    names = ["ids", "types", *tables, "mask", "positions"]
    check(node("EmbedLayerNormalization", names, ["y", "lengths", "sum"]), feeds, target, tables)
    del feeds["positions"]
    check(node("EmbedLayerNormalization", names[:-1], ["y", "lengths"]), feeds, target, tables)


def test_reshapes(target):
    reshape = node("Reshape", ["x", "shape"], ["y"], "")
    check(reshape, noise(HALF, x=X) | {"shape": np.array([0, -1, 8])}, target)
    with pytest.raises(Exception, match="cannot become"):
        check(reshape, noise(HALF, x=X) | {"shape": np.array([0, -1, 7])}, target)


def test_values_cross_to_the_cpu_provider_and_back(target):
    nodes = [
        node("Relu", ["x"], ["a"], ""),
        node("Softmax", ["a"], ["b"], ""),
        node("Add", ["b", "x"], ["c"], ""),
        node("Transpose", ["c"], ["d"], ""),
        node("Tanh", ["d"], ["y"], ""),
    ]
    feeds = noise(HALF, x=X)
    model = graphs.model_of(nodes, feeds, ["y"])
    assert not graphs.is_ours(model, target)
    (output,) = tercel.onnxruntime.session(model, target).run(None, feeds)
    wide = graphs.widened(feeds)
    graphs.assert_close(output, graphs.theirs(graphs.model_of(nodes, wide, ["y"])).run(None, wide)[0])
