"""`export --int8`, and what ONNX Runtime's own quantiser may touch. Needs the `parity` extra."""

import numpy as np
import pytest

import fedjax_dp
import helpers

onnx = pytest.importorskip("onnx")
eight_bits = pytest.importorskip("fedjax_dp.exporting.eight_bits")

MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"


@pytest.fixture(scope="module")
def onnxruntime():
    return pytest.importorskip("onnxruntime")


def test_a_dense_kernel_is_rounded_to_the_nearest_level_of_its_own_output():
    kernel = np.float32(np.random.default_rng(0).normal(size=(50, 4)) * [1e-20, 1, 1e20, 0])
    levels, scales = eight_bits.rounded(kernel)
    assert levels.dtype == np.int8 and scales.dtype == np.float32
    assert (np.abs(levels * scales - kernel) <= np.abs(kernel).max(axis=0) / 253).all()


def test_a_filters_errors_cancel():
    kernel = np.float32(np.random.default_rng(0).normal(size=(8, 16, 3, 3)))
    levels, scales = eight_bits.rounded(kernel)
    errors = levels - kernel / scales
    assert np.abs(errors).max() < 1.001 and np.abs(errors.sum(axis=(2, 3))).max() < 0.501


def test_a_matrix_near_the_identity_keeps_its_small_entries():
    from onnx.reference import ReferenceEvaluator

    matrix = np.float32(np.eye(70) + np.random.default_rng(0).uniform(-1e-3, 1e-3, (70, 70)))
    graph = onnx.helper.make_graph([], "test", [], [onnx.helper.make_empty_tensor_value_info("w")])
    eight_bits.store(graph, "w", matrix)
    (restored,) = ReferenceEvaluator(onnx.helper.make_model(graph)).run(None, {})
    assert np.abs(restored - matrix).max() < 1e-3 / 250


def probabilities(onnxruntime, file, x):
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


@pytest.mark.slow
def test_a_real_mobilenet_keeps_its_score_at_a_quarter_of_the_size(onnxruntime, tmp_path):
    from onnxruntime import quantization
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = np.uint8(15 * digits.images)[..., None].repeat(3, axis=3), digits.target
    data = {"train_x": x[:800], "train_y": y[:800], "train_client": np.arange(800)}
    config = {"model.backbone": MOBILENET, "model.image_size": 64, "model.layer": "last"}
    config |= {"algorithm": "whitened", "seed": 0}
    config["data.path"] = helpers.save_npz(tmp_path / "digits.npz", data)
    fedjax_dp.train(config, tmp_path / "run")
    files = full, small = [tmp_path / name / "model.onnx" for name in ("full", "small")]
    for file in files:
        options = {"out": file.parent, "no_guarantee": True, "int8": file is small}
        fedjax_dp.export(tmp_path / "run", format="onnx", **options)
    onnx.checker.check_model(small, full_check=True)
    assert small.stat().st_size < 0.28 * full.stat().st_size
    exact, rounded = (probabilities(onnxruntime, file, x[800:]) for file in files)
    scores = [np.mean(found.argmax(axis=1) == y[800:]) for found in (exact, rounded)]
    assert scores[0] > 0.7 and scores[1] > scores[0] - 0.01
    np.testing.assert_allclose(exact[:8], predicted(tmp_path / "run", x[800:808]), atol=1e-3)

    # As docs/export.md advises.
    options = {"op_types_to_quantize": ["Conv", "MatMul"], "per_channel": True}
    options["nodes_to_exclude"] = ["whitening", "head", "prompt"]
    quantization.quantize_dynamic(full, tmp_path / "theirs.onnx", **options)
    operations = [node.op_type for node in onnx.load(tmp_path / "theirs.onnx").graph.node]
    assert "ConvInteger" in operations and "MatMulInteger" not in operations


def predicted(model, images):
    return [list(row["probabilities"].values()) for row in fedjax_dp.predict(model, images)]
