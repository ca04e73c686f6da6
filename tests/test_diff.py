import tracemalloc

import numpy as np
import onnx
import pytest
import safetensors.numpy
from graphs import CNN, SAMPLES, Net, save

import qcompress
from qcompress.testing import assert_passes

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


def test_the_default_gate_stops_a_wrecked_model(compressed, tmp_path):
    model = onnx.load(CNN)
    weight = next(tensor for tensor in model.graph.initializer if tuple(tensor.dims) == (64, 32, 3, 3))
    weight.raw_data = onnx.numpy_helper.to_array(weight)[::-1].tobytes()
    images = {"images": np.load(SAMPLES / "calib.npz")["images"]}
    for options in ({"data": SAMPLES / "calib.npz"}, {"data": images}, {"data": images, "max_size": "1GB"}):
        assert qcompress.diff(CNN, compressed.output, **options)
        assert not qcompress.diff(CNN, save(model, tmp_path), **options)


@pytest.mark.parametrize("layout", [(50, 6), (6, 400), (6, 9, 9), (9, 9, 6)])
@pytest.mark.parametrize("gate", [{}, {"min_sqnr": 20}])
def test_scores_that_became_zero_fail_beside_large_boxes(layout, gate, tmp_path):
    sizes = np.array([300, 300, 90, 90, 1, 1], np.float32).reshape([6 if size == 6 else 1 for size in layout])

    def detector(factors):
        net = Net()
        return save(net.model(net.Mul(net.input("x", "N", *layout), factors)), tmp_path, f"{factors.sum()}.onnx")

    data = {"x": np.random.default_rng(0).random((4, *layout), np.float32)}
    result = qcompress.diff(detector(sizes), detector(sizes * (sizes > 1)), data=data, **gate)
    assert min(result.comparison.sqnr.values()) > 41
    assert [(each.name, each.measured) for each in result.gates if not each.passed] == [("min-channel-sqnr", 0)]
    assert qcompress.diff(detector(sizes), detector(sizes * np.float32(1.01)), data=data, **gate)


def test_nan_in_both_files_and_empty_data_never_pass(tmp_path):
    model = shifted(tmp_path, [0, 0, np.nan])
    assert not qcompress.diff(model, model, data=DATA, min_sqnr=-200)
    for empty in ({"x": SCORES[:0]}, iter([])):
        with pytest.raises(qcompress.UserError, match="no samples"):
            qcompress.diff(model, model, data=empty)


def test_equal_infinities_are_a_mask(tmp_path):
    assert qcompress.diff(shifted(tmp_path, [0, 0, -np.inf]), shifted(tmp_path, [0, 0.01, -np.inf]), data=DATA)


def test_too_few_samples_to_decide(tmp_path):
    models = shifted(tmp_path, 0), shifted(tmp_path, 0.01)
    [gate] = qcompress.diff(*models, data=DATA, max_drop=1).gates
    assert (gate.passed, gate.decided) == (True, False)
    more = {name: np.resize(array, (gate.samples_needed, *array.shape[1:])) for name, array in DATA.items()}
    assert qcompress.diff(*models, data=more, max_drop=1).gates[0].decided


def test_gates_from_a_file_and_options_over_it(tmp_path):
    models, path = (shifted(tmp_path, 0), shifted(tmp_path, [0.5, 0, 0])), tmp_path / "gates.toml"
    path.write_text('\ufeffMax-Drop = 25\r\nmax_size = "0.1 kB"\r\nmin_cosine = "0.9"\r\n', newline="")
    result = qcompress.diff(*models, data=DATA, gates=path)
    assert {gate.name: gate.passed for gate in result.gates} == {
        "max-drop": True,
        "min-cosine": True,
        "max-size": False,
    }
    assert qcompress.diff(*models, data=DATA, gates=path, max_size="1KiB").gates[-1].limit == 1024
    for text, message in (("max_drp = 1", "unknown key"), ("max_size = 'big'", "5MB"), ("max_drop = nan", "NaN")):
        path.write_text(text)
        with pytest.raises(qcompress.UserError, match=message):
            qcompress.diff(*models, data=DATA, gates=path)


def test_the_slowdown_gate_divides_the_candidates_time_by_the_references(tmp_path, monkeypatch):
    monkeypatch.setattr("qcompress.verbs.diff.best_latencies", lambda *_: [2.0, 3.0])
    models = shifted(tmp_path, 0), shifted(tmp_path, 0)
    assert [bool(qcompress.diff(*models, data=DATA, max_slowdown=limit)) for limit in (1.4, 1.5)] == [False, True]


def test_the_samples_that_changed_most(tmp_path):
    result = qcompress.diff(shifted(tmp_path, 0), shifted(tmp_path, [0.5, 0, 0]), data=DATA, batch_size=2)
    found = [(c.sample, c.reference_class, c.candidate_class, c.label) for c in result.comparison.changed[:2]]
    assert found == [(4, 2, 2, 0), (3, 1, 0, 1)]


@pytest.mark.parametrize("form", ["savez", "savez_compressed", "safetensors", "generator"])
def test_only_a_few_samples_are_held_at_a_time(form, tmp_path):
    net = Net()
    model = save(net.model(net.ReduceMean(net.input("x", "N", 8192), axes=[1])), tmp_path)
    data, rows = (
        tmp_path / f"data.{'safetensors' if form == 'safetensors' else 'npz'}",
        np.ones((2048, 8192), np.float32),
    )
    if form == "generator":
        data = (rows[start : start + 16] for start in range(0, len(rows), 16))
    elif form == "safetensors":
        safetensors.numpy.save_file({"x": rows}, data)
    else:
        getattr(np, form)(data, x=rows)
    diff = qcompress.diff
    tracemalloc.start()
    samples, (_, peak) = diff(model, model, data=data).comparison.samples, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (samples, peak < rows.nbytes / 2) == (2048, True)


def test_the_assertion_names_the_miss(tmp_path):
    models = shifted(tmp_path, 0), shifted(tmp_path, [0.5, 0, 0])
    assert assert_passes(*models, data=DATA, max_drop=20).comparison.drop == 20
    with pytest.raises(AssertionError, match=r"--max-drop 19\.9: measured 20 in top1"):
        assert_passes(*models, data=DATA, max_drop=19.9)


def test_the_default_gate_needs_enough_samples_to_call_a_drop(tmp_path):
    models = shifted(tmp_path, 0), shifted(tmp_path, [0.2, 0, 0])
    more = {name: np.resize(array, (200, *array.shape[1:])) for name, array in DATA.items()}
    assert [bool(qcompress.diff(*models, data=data)) for data in (DATA, more)] == [True, False]
