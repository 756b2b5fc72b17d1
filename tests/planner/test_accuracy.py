"""The planner against published runs, and the fit that gives its constants."""

import statistics
from dataclasses import replace

import pytest

from benchmarks.fitting import fit as fitting
from benchmarks.fitting import tables
from shardlab.hardware import Constants
from shardlab.planner import estimate, published
from tests.support import shared


@pytest.fixture(scope="module")
def mosaicml():
    return tables.mosaicml(shared(tables.MOSAICML_FILE).parent)


@pytest.fixture(scope="module")
def nanotron():
    return tables.nanotron(shared(tables.NANOTRON_FILE).parent)


def mean_error(runs, constants=None):
    return statistics.mean(map(abs, fitting.errors_of(runs, constants)))


@pytest.mark.slow
def test_the_constants_are_the_fit(mosaicml, nanotron):
    assert fitting.fit(mosaicml, nanotron) == pytest.approx(Constants(), rel=0.01)


@pytest.mark.slow
def test_the_fit_finds_the_constants_that_made_some_times():
    truth = Constants(products=0.6, hopper_products=0.5)
    runs = published.recomputation_2022()[:4] + published.torchtitan()
    runs = [run._replace(seconds=run.predicted(truth)) for run in runs]
    runs.append(runs[0]._replace(seconds=5 * runs[0].seconds))  # an outlier
    free = "products", "hopper_products"
    assert fitting.least_squares(runs, free=free, start=Constants()) == pytest.approx(
        truth, rel=0.01
    )


def test_held_out_step_times_are_within_a_tenth_on_average():
    assert mean_error(published.recomputation_2022()) < 0.10


def test_the_errors_on_h100s_that_were_held_out_are_as_documented():
    assert fitting.errors_of(published.llama_3()) == pytest.approx([0.10, 0.16, 0.30], abs=0.01)
    documented = [-0.14, -0.17, -0.07, -0.10, -0.04, -0.07]
    assert fitting.errors_of(published.torchtitan()) == pytest.approx(documented, abs=0.01)


def test_the_error_on_mosaicmls_runs_is_as_documented(mosaicml):
    def with_true_bandwidth(run):
        cluster = run.job.cluster
        hbm = 1555 if cluster.memory == 40 else cluster.hbm
        return run._replace(job=replace(run.job, cluster=replace(cluster, hbm=hbm)))

    assert len(mosaicml) == 115
    assert mean_error(mosaicml) == pytest.approx(0.053, abs=0.001)
    assert mean_error(map(with_true_bandwidth, mosaicml)) == pytest.approx(0.047, abs=0.001)


def test_the_range_holds_about_nine_in_ten_of_mosaicmls_runs(mosaicml):
    ranges = [estimate(run.job, run.layout).range for run in mosaicml]
    inside = [low <= run.seconds <= high for run, (low, high) in zip(mosaicml, ranges)]
    assert 0.88 < statistics.mean(inside) < 0.96


@pytest.mark.slow
def test_the_choice_among_nanotrons_layouts_is_as_documented(nanotron):
    lost = fitting.throughput_lost(nanotron)
    assert len(lost) == 19
    assert (statistics.mean(lost), max(lost)) == pytest.approx((0.081, 0.68), abs=0.005)


@pytest.mark.parametrize(
    ("text", "says"),
    [(None, "cannot read"), ("", "has no runs"), ("model,seq\n1b,long\n", "has a bad row")],
)
def test_a_bad_table_gets_one_line(text, says, tmp_path, capsys):
    if text is not None:
        (tmp_path / tables.MOSAICML_FILE).write_text(text)
    assert fitting.main([str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert says in line and tables.MOSAICML_FILE in line
