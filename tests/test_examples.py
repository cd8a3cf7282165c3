"""The scripts in examples/ run and print the expected estimates."""

import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

matplotlib.use("Agg")

pytestmark = pytest.mark.filterwarnings("error::ppgen.UntrustedFitWarning")


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, **options):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"](**options)
        plt.close("all")
        return capsys.readouterr().out

    return run


def parse_first_column(output, row_label):
    """Return the first number of each table row that starts with `row_label`."""
    return [float(value) for value in re.findall(rf"^{row_label} +(\S+)", output, re.MULTILINE)]


def test_quickstart(run_example):
    output = run_example("quickstart", steps=4000, compile="replay")
    assert "verdict: ok" in output
    # scikit-learn's LogisticRegression(C=6.25) puts the mode at -4.7.
    assert parse_first_column(output, "mean radius") == pytest.approx([-4.8], abs=0.25)


def test_hierarchical(run_example, tmp_path):
    output = run_example("hierarchical")
    assert output.count("verdict: ok") == 2 and "intercept[virginica]" in output
    # Least squares, without and with an intercept for each species.
    assert parse_first_column(output, "slope") == pytest.approx([-0.062, 0.350], abs=0.02)
    # Their ranks by LOO.
    assert parse_first_column(output, "hierarchical") == [0] and parse_first_column(output, "pooled") == [1]
    assert len(list(tmp_path.glob("hierarchical_*.png"))) == 2


def test_gradient_variance(run_example, tmp_path):
    assert parse_first_column(run_example("gradient_variance", draws=100), "loc")[0] > 100 * 64
    assert (tmp_path / "gradient_variance.png").exists()


def test_compare_families(run_example, tmp_path):
    output = run_example("compare_families", steps=60, compile="replay")
    assert -1.9 < parse_first_column(output, "flow")[0] < -0.5  # the best Gaussian scores -1.9
    assert "real data" in output and (tmp_path / "compare_families.png").exists()
