"""The host compares results in portions. None may fall between them."""

import numpy as np
import pytest

from repack.verification import judging
from repack.verification.cases import Bank, CaseMaker, joined_cases

PROBES, EXPERTS, ROWS = 3, 5, 11
rng = np.random.default_rng(0)
ANSWERS = judging.Answers(
    expected=rng.standard_normal((PROBES, EXPERTS, ROWS), np.float32),
    bounds=np.full((PROBES, EXPERTS, ROWS), 2.0**-10, np.float32),
)
CASES = list(CaseMaker(Bank(EXPERTS), range(-40, 40), rng).like_a_model(range(PROBES), tokens=4, picks=3))


def right_results(case):
    rows_of_x = np.arange(case.positions) // case.picks
    return ANSWERS.expected[case.probes[rows_of_x], case.experts] * case.factors[rows_of_x, None]


@pytest.mark.parametrize("at_once", [1, 50, 1 << 15])
@pytest.mark.parametrize("case", [*CASES, joined_cases([CASES[0].first(2), CASES[1].first(3)])])
def test_any_one_result_that_is_just_outside_its_bound_is_found(at_once, case, monkeypatch):
    monkeypatch.setattr(judging, "_COMPARED_AT_ONCE", at_once)
    right = right_results(case)
    for position, row in np.ndindex(right.shape):
        bound = 2.0**-10 * abs(case.factors[position // case.picks])
        for error, is_wrong in (0.99, False), (1.01, True), (-1.01, True), (np.nan, True):
            results = right.copy()
            results[position, row] += error * bound
            wrong = judging.first_wrong(ANSWERS, case, results)
            assert wrong[:3] == (position, case.experts[position], row) if is_wrong else wrong is None


def test_only_the_token_whose_factor_is_nan_goes_unjudged():
    factors = CASES[0].factors.copy()
    factors[1] = np.nan
    case = CASES[0]._replace(factors=factors)
    for position in range(case.positions):
        results = right_results(case)
        results[position, 0] = np.nan
        wrong = judging.first_wrong(ANSWERS, case, results, among=case.is_sound)
        assert (wrong is None) == (position // case.picks == 1)


def test_joined_cases_have_the_results_of_each():
    parts = [CASES[0].first(2), CASES[1].first(3)]
    assert np.array_equal(right_results(joined_cases(parts)), np.concatenate([right_results(part) for part in parts]))
