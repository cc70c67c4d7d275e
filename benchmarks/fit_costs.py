"""Fits the rates of the cost rule to the timings of every_launch.py, and prints them for kernels/opencl/costs.py.

python benchmarks/fit_costs.py RESULTS.jsonl [--leave-out-a-third]
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from every_launch import KINDS, empty_part

from repack.formats.geometry import Dims
from repack.kernels.opencl import catalogue, costs
from repack.kernels.opencl.few_tokens import Division, FewTokens
from repack.kernels.spec import Product

RATES = {name: getattr(costs, name) for name in ("MATVEC", "DP4A", "MMA", "BF16", "FEW_IN_Q8_1", "FEW_IN_BF16")}
ALL = [each for value in vars(catalogue).values() for each in (value if type(value) is tuple else [value])]
# Two kinds of device may have different products of one name.
PRODUCTS = {(each.name, isinstance(each, FewTokens)): each for each in ALL if isinstance(each, Product)}
STEPS = 60
CLOSE_TO_THE_BEST = 1.3  # slower launches count less, since it is enough to know that they are slow
CASE_SHARE = 0.8  # of an error that all launches of a case share is forgiven, since it changes no choice
OUTLIER = 0.15  # an error in the logarithm, from which it counts less than its square
WEIGHT_OF_CHOICES, SHARPNESS = 8.0, 30.0
PULL_TO_THE_START = 0.05  # which keeps a rate in place that no timing decides


def product_of(timing: dict[str, Any]) -> Any:
    return PRODUCTS[timing["product"], timing["division"] is not None]


def work_of(timing: dict[str, Any]) -> Any:
    features = {"dot_ptx", "mma"} - KINDS[timing["kind"]]
    driver = SimpleNamespace(info=SimpleNamespace(type="gpu"))
    suite = SimpleNamespace(compute_units=timing["units"], features=features, driver=driver, portable=not features)
    part = empty_part(timing["layout"], Dims(*timing["dims"]))
    product, positions = product_of(timing), timing["positions"]
    if timing["division"]:
        return product.work(timing["units"], part.layout, part.dims, positions, Division(*timing["division"]))
    splits = [timing["splits"]] if timing["splits"] else []
    return product.work(suite, part, positions, *splits)


class Timings:
    """A case is a kind of device, a layout, a shape and a batch. Each has several launches."""

    def __init__(self, timings: list[dict[str, Any]]) -> None:
        keys = [(each["kind"], each["layout"], tuple(each["dims"]), each["positions"]) for each in timings]
        self.cases = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        self.case_of = np.array([self.cases[key] for key in keys])
        self.times = np.array([each["nanoseconds"] for each in timings], float)
        self.best = np.full(len(self.cases), np.inf)
        np.minimum.at(self.best, self.case_of, self.times)
        self.weights = np.minimum(1, CLOSE_TO_THE_BEST * self.best[self.case_of] / self.times)
        self.works = {}
        for name, rates in RATES.items():
            places = [place for place, each in enumerate(timings) if product_of(each).rates is rates]
            works = [work_of(timings[place]) for place in places]
            self.works[name] = places, type(works[0])(*np.array(works, float).T)

    def estimates(self, rates: dict[str, Any]) -> np.ndarray:
        estimates = np.empty(len(self.times))
        for name, (places, work) in self.works.items():
            estimates[places] = work.cost(rates[name])
        return estimates

    def errors(self, rates: dict[str, Any]) -> np.ndarray:
        """Those of the estimates, and then what the choices lose."""
        estimates = self.estimates(rates)
        errors = np.log(estimates / self.times)
        shared = np.bincount(self.case_of, self.weights * errors) / np.bincount(self.case_of, self.weights)
        errors = self.weights * (errors - CASE_SHARE * shared[self.case_of])
        errors = np.concatenate([errors, WEIGHT_OF_CHOICES * self.smoothed_losses(estimates)])
        return errors / (1 + (errors / OUTLIER) ** 2) ** 0.25

    def smoothed_losses(self, estimates: np.ndarray) -> np.ndarray:
        """As if the rule chose by chance among launches whose estimates are close, so that the loss has a slope."""
        chances = (self.best[self.case_of] / estimates) ** SHARPNESS
        losses = np.log(self.times / self.best[self.case_of])
        return np.bincount(self.case_of, chances * losses) / np.bincount(self.case_of, chances)

    def print_losses(self, title: str, rates: dict[str, Any]) -> None:
        """How much longer the rule's choice takes than the best launch."""
        estimates, losses = self.estimates(rates), defaultdict(list)
        for (kind, *_), index in self.cases.items():
            own = np.flatnonzero(self.case_of == index)
            losses[kind].append(self.times[own[estimates[own].argmin()]] / self.best[index] - 1)
        print(
            f"# {title}:", "; ".join(f"{kind} {np.mean(of):.1%}, at worst {max(of):.0%}" for kind, of in losses.items())
        )


def scaled(logarithms: np.ndarray) -> dict[str, Any]:
    factors = iter(np.exp(logarithms))
    return {name: type(rates)(*(rate * next(factors) for rate in rates)) for name, rates in RATES.items()}


def fit(timings: Timings) -> dict[str, Any]:
    """Levenberg and Marquardt's method, on the logarithms of factors for the present rates."""

    def errors(point: np.ndarray) -> np.ndarray:
        return np.concatenate([timings.errors(scaled(point)), PULL_TO_THE_START * point])

    point, damping = np.zeros(sum(map(len, RATES.values()))), 1.0
    for _ in range(STEPS):
        here = errors(point)
        slopes = np.stack([(errors(point + nudge) - here) / 1e-4 for nudge in 1e-4 * np.eye(len(point))], axis=1)
        step = np.linalg.solve(slopes.T @ slopes + damping * np.eye(len(point)), -slopes.T @ here)
        is_better = np.linalg.norm(errors(point + step)) < np.linalg.norm(here)
        point, damping = (point + step, damping / 3) if is_better else (point, damping * 5)
    return scaled(point)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--leave-out-a-third", action="store_true", help="of the shapes, and judge the fit on those")
    options = parser.parse_args()
    timings = [json.loads(line) for line in options.results.read_text("utf-8").splitlines()]
    shapes = list(dict.fromkeys(tuple(each["dims"]) for each in timings))
    left_out = shapes[2::3] if options.leave_out_a_third else []
    fitted = Timings([each for each in timings if tuple(each["dims"]) not in left_out])
    judged = Timings([each for each in timings if tuple(each["dims"]) in left_out]) if left_out else fitted
    rates = fit(fitted)
    judged.print_losses("with the present rates", RATES)
    judged.print_losses("with these", rates)
    for name, values in rates.items():
        fields = ", ".join(f"{field}={float(f'{rate:.3g}')}" for field, rate in values._asdict().items())
        print(f"{name} = {type(values).__name__}({fields})")


if __name__ == "__main__":
    main()
