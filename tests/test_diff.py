import numpy as np
import pytest
from graphs import Net, save

import qcompress

SCORES = np.array([[3, 1, 0], [0, 3, 1], [1, 0, 3], [2, 2.1, 0], [0, 1, 1.1]], np.float32)
DATA = {"x": SCORES, "labels": np.array([0, 1, 2, 1, 0])}


def shifted(tmp_path, shift, batch="N"):
    net = Net()
    model = net.model(net.Add(net.input("x", "N", 3), np.array(shift, np.float32)))
    if batch != "N":
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch
    return save(model, tmp_path, f"{len(list(tmp_path.iterdir()))}.onnx")


@pytest.mark.parametrize("batch", ["N", 1, 2])
def test_figures_worked_by_hand(batch, tmp_path):
    result = qcompress.diff(shifted(tmp_path, 0, batch), shifted(tmp_path, [0.5, 0, 0], batch), data=DATA)
    found = result.comparison
    assert (found.samples, found.reference_top1, found.candidate_top1, found.drop) == (5, 80, 60, 20)
    assert found.agreement == 80
    assert list(found.sqnr.values()) == pytest.approx([10 * np.log10(40.62 / 1.25)])


@pytest.mark.parametrize(
    ("gate", "passes"),
    [({"max_drop": 20}, True), ({"max_drop": 19.9}, False), ({"min_agreement": 81}, False), ({"min_sqnr": 15}, True)],
)
def test_gates(gate, passes, tmp_path):
    assert bool(qcompress.diff(shifted(tmp_path, 0), shifted(tmp_path, [0.5, 0, 0]), data=DATA, **gate)) is passes


@pytest.mark.parametrize("shift", [[0, 0, np.nan], [0, -np.inf, 0], [[[0]]]])
def test_nan_or_a_new_shape_never_passes(shift, tmp_path):
    result = qcompress.diff(shifted(tmp_path, 0), shifted(tmp_path, shift), data=DATA, max_drop=100)
    assert not result
    assert result.comparison.not_finite or result.comparison.reshaped


@pytest.mark.parametrize(("labels", "message"), [({}, "--max-drop needs"), ({"labels": DATA["labels"] + 1}, "label 3")])
def test_a_drop_that_cannot_be_measured_is_an_error(labels, message, tmp_path):
    with pytest.raises(qcompress.UserError, match=message):
        qcompress.diff(shifted(tmp_path, 0), shifted(tmp_path, 0), data={"x": SCORES, **labels}, max_drop=1)


def test_one_hot_labels(tmp_path):
    data = {"x": SCORES, "labels": np.eye(3)[DATA["labels"]]}
    assert qcompress.diff(shifted(tmp_path, 0), shifted(tmp_path, 0), data=data).comparison.reference_top1 == 80
