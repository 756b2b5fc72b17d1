"""Fitting the cost model's constants to published runs, and testing them on held-out models.

Run `python -m benchmarks.fitting.fit FOLDER [--held-out]`.

We fit the step times of MosaicML's and Megatron-LM's runs. nanotron's runs are noisy, and slow on
many nodes, so we fit only their ratios: each group of runs of one job gets a free scale factor.
"""

import argparse
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.fitting import tables
from shardlab.errors import InputError
from shardlab.hardware import Constants
from shardlab.planner.published import PublishedRun, megatron_2021

# Plausible round values. The fit is pulled towards them, which matters only if the runs cannot
# distinguish two constants, such as `launch` and `posting`.
PRIOR = Constants(0.75, 1.25, 0.75, 0.6, 0.35, 0.2, 100, 20e-6, 250e-6, 1e-6, 10e-6, 0.01, 250e-6)
PRIOR_WEIGHT = 0.02  # per constant; one of MosaicML's runs has weight 1
MEGATRON_WEIGHT = 8.0  # so that its 10 runs count about as much as MosaicML's 115
NANOTRON_WEIGHT = 0.5
OUTLIER = 0.1  # the scale of the Cauchy loss: a run with this error has half its weight
_EPSILON = 1e-3  # the step in a constant's logarithm for finite differences
# The limit on each iteration's step. Times are not smooth, so unlimited steps would oscillate.
_TRUST_RADII = (0.5, 0.5, 0.25, 0.12, 0.06, 0.03, 0.015)


def least_squares(
    runs: Sequence[PublishedRun],
    weights: Sequence[float] | None = None,
    groups: Sequence[Sequence[PublishedRun]] = (),
    *,
    free: Sequence[str] = Constants._fields,
    start: Constants = PRIOR,
) -> Constants:
    """Fit the `free` constants by Gauss-Newton, on the logarithms of constants and step times."""
    everything = [*runs, *(run for group in groups for run in group)]
    weight = np.full(len(everything), NANOTRON_WEIGHT)
    weight[: len(runs)] = 1 if weights is None else weights
    # One column for each group's scale factor, with ones in the rows of its runs.
    owners = [-1] * len(runs) + [i for i, group in enumerate(groups) for _ in group]
    factors = np.equal.outer(owners, np.arange(len(groups)))

    def constants_at(logs: np.ndarray) -> Constants:
        return start._replace(**dict(zip(free, np.exp(logs).tolist())))

    def errors(logs: np.ndarray) -> np.ndarray:
        constants = constants_at(logs)
        return np.log([run.predicted(constants) / run.seconds for run in everything])

    logs, prior = (np.log([getattr(each, name) for name in free]) for each in (start, PRIOR))
    for radius in _TRUST_RADII:
        now = errors(logs)
        slopes = [(errors(logs + delta) - now) / _EPSILON for delta in _EPSILON * np.eye(len(free))]
        step = _robust_step(np.column_stack([*slopes, factors]), now, weight, logs - prior)
        logs += step * radius / max(radius, abs(step).max())
    return constants_at(logs)


def _robust_step(
    slopes: np.ndarray, errors: np.ndarray, weight: np.ndarray, from_prior: np.ndarray
) -> np.ndarray:
    """Solve the linearized problem by iteratively reweighted least squares."""
    regularizer = np.sqrt(PRIOR_WEIGHT) * np.eye(len(from_prior), slopes.shape[1])
    step = np.zeros(slopes.shape[1])
    for _ in range(50):
        root = np.sqrt(weight / (1 + ((errors + slopes @ step) / OUTLIER) ** 2))
        matrix = np.vstack([root[:, None] * slopes, regularizer])
        step = -np.linalg.lstsq(
            matrix, np.append(root * errors, np.sqrt(PRIOR_WEIGHT) * from_prior)
        )[0]
    return step[: len(from_prior)]


def _competitive(group: list[PublishedRun]) -> list[PublishedRun]:
    """Keep the runs that take under 3 times the best time and have at most 8 pipeline stages.

    Nobody would choose a slower layout. In deeper pipelines, the assumed balance decides the time.
    """
    limit = 3 * min(run.seconds for run in group)
    return [run for run in group if run.seconds < limit and run.layout.pp <= 8]


def fit(mosaicml: list[PublishedRun], nanotron: list[PublishedRun]) -> Constants:
    """Fit all the constants to the given runs and to Megatron-LM's table of 2021."""
    megatron = megatron_2021()
    weights = [1.0] * len(mosaicml) + [MEGATRON_WEIGHT] * len(megatron)
    groups = [runs for runs in map(_competitive, tables.group_by_job(nanotron)) if len(runs) > 1]
    return least_squares(mosaicml + megatron, weights, groups)


def errors_of(runs: Iterable[PublishedRun], constants: Constants | None = None) -> list[float]:
    """Return predicted / measured − 1 for each run. A negative error is too optimistic."""
    return [run.predicted(constants) / run.seconds - 1 for run in runs]


def throughput_lost(runs: list[PublishedRun], constants: Constants | None = None) -> list[float]:
    """For each job, return the throughput that our choice loses against the best layout.

    If the chosen layout was run twice, its slower run counts.
    """
    lost = []
    for group in tables.group_by_job(runs):
        chosen = min(group, key=lambda run: (run.predicted(constants), -run.seconds))
        lost.append(1 - min(run.seconds for run in group) / chosen.seconds)
    return lost


def _split(runs: list[PublishedRun], name: str) -> tuple[list[PublishedRun], list[PublishedRun]]:
    return [run for run in runs if run.name == name], [run for run in runs if run.name != name]


def _report(title: str, values: list[float]) -> None:
    mean = statistics.mean(map(abs, values))
    print(f"{title}: {mean:.1%} over {len(values)}, {min(values):+.0%} to {max(values):+.0%}")


def _report_held_out(mosaicml: list[PublishedRun], nanotron: list[PublishedRun]) -> None:
    errors: list[float] = []
    for name in dict.fromkeys(run.name for run in mosaicml):
        left_out, rest = _split(mosaicml, name)
        found = errors_of(left_out, fit(rest, nanotron))
        _report(f"MosaicML's {name}, left out, error", found)
        errors += found
    _report("MosaicML, each size left out in turn, error", errors)
    low, *_, high = statistics.quantiles((1 / (1 + error) for error in errors), n=20)
    print(f"  measured over predicted, 5th and 95th percentiles: {low:.2f} and {high:.2f}")

    lost: list[float] = []
    for name in dict.fromkeys(run.name for run in nanotron):
        left_out, rest = _split(nanotron, name)
        found = throughput_lost(left_out, fit(mosaicml, rest))
        _report(f"nanotron's {name}, left out, throughput lost", found)
        lost += found
    _report("nanotron, each model left out in turn, throughput lost", lost)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fitting.fit")
    files = f"{tables.MOSAICML_FILE} and {tables.NANOTRON_FILE}"
    parser.add_argument("folder", type=Path, help=f"with {files}")
    parser.add_argument("--held-out", action="store_true", help="also refit without each model")
    args = parser.parse_args(arguments)
    try:
        mosaicml, nanotron = tables.mosaicml(args.folder), tables.nanotron(args.folder)
        constants = fit(mosaicml, nanotron)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    for name, value in constants._asdict().items():
        print(f"{name} = {value:.3g}")
    _report("MosaicML, fitted, error", errors_of(mosaicml, constants))
    _report("nanotron, fitted, throughput lost", throughput_lost(nanotron, constants))
    if args.held_out:
        _report_held_out(mosaicml, nanotron)
    return 0


if __name__ == "__main__":
    sys.exit(main())
