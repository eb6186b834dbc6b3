import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from optimum.intel.neural_compressor.evaluation.divergence import Divergence
from optimum.intel.neural_compressor.evaluation.layer_costs import LayerCost
from optimum.intel.neural_compressor.evaluation.plots import Evaluation, error_against_size, error_by_layer, write_plots

COSTS = {"model.embed_tokens": 1, "model.layers.0.q": 2, "model.layers.0.up": 3, "model.layers.1.q": 4}


def evaluation(name="model", size=2e6, kl=0.1):
    layers = [LayerCost(layer, "4 bits", cost, cost / 10) for layer, cost in COSTS.items()]
    return Evaluation(name, int(size), Divergence(kl, 2.0, 2.0, 1.0, 9), layers)


def test_a_blocks_layers_are_stacked_in_one_bar():
    (axes,) = error_by_layer([evaluation()]).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["embed_tokens", "0", "1"]
    bars = [(round(bar.get_center()[0]), bar.get_y(), bar.get_height()) for bar in axes.patches]
    assert bars == [(0, 0, 1), (1, 0, 2), (1, 2, 3), (2, 0, 4)]


def test_each_model_is_a_named_point():
    (axes,) = error_against_size([evaluation("large", 3e6, 0.01), evaluation("_small", 1e6, 0.5)]).axes
    assert [points.get_offsets().tolist() for points in axes.collections] == [[[1, 0.5]], [[3, 0.01]]]
    assert [text.get_text() for text in axes.get_legend().texts] == ["_small (0.5000)", "large (0.0100)"]


@pytest.mark.filterwarnings("error")
def test_odd_names_are_drawn_as_text(tmp_path):
    names = [r"$\nosuchcommand{$", "a\udcffb\n", "long/" * 100]
    paths = write_plots([evaluation(name) for name in names], str(tmp_path))
    assert all(imread(path).std() > 0 for path in paths) and sorted(tmp_path.iterdir()) == sorted(paths)


def test_a_failed_write_keeps_the_old_image(tmp_path, monkeypatch):
    def fail(figure, path, **options):
        path.write_text("half")
        raise OSError("disk full")

    (tmp_path / "error-by-layer.png").write_text("old")
    monkeypatch.setattr(Figure, "savefig", fail)
    with pytest.raises(OSError, match="disk full"):
        write_plots([evaluation()], str(tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
