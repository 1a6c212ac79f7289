import numpy as np
import pytest
import torch
from scipy import stats

from gpytorch_bq import IntegralPosterior
from tests.helpers import assert_close, tensor

WEIGHTS, MEANS, SCALES = np.array([0.2, 0.8]), np.array([0.0, 3.0]), np.array([2.0, 1e-3])


def mixture(dof, means=MEANS, scales=SCALES):
    loc = torch.as_tensor(means)[:, None]
    return IntegralPosterior(loc, tensor(scales)[:, None, None] ** 2, tensor(WEIGHTS), dof, ())


@pytest.mark.parametrize("dof", [6.0, np.inf])
def test_a_mixture(dof):
    posterior, parts = mixture(dof), stats.t(dof, MEANS, SCALES)
    assert_close(posterior.mean, 2.4)
    assert_close(posterior.variance, WEIGHTS @ (parts.var() + (MEANS - 2.4) ** 2))
    values = np.array([-1, 3.001])
    assert_close(posterior.log_prob(values), np.log(parts.pdf(values[:, None]) @ WEIGHTS))
    ends = [WEIGHTS @ parts.cdf(end.item()) for end in posterior.interval(0.9)]
    assert_close(ends, [0.05, 0.95])
    draws = posterior.rsample((4000,)).numpy()
    assert stats.kstest(draws, lambda v: parts.cdf(v[:, None]) @ WEIGHTS).pvalue > 0.01
    assert_close(posterior.cdf(values), parts.cdf(values[:, None]) @ WEIGHTS)
    leaf = tensor(MEANS).requires_grad_()
    assert torch.autograd.gradcheck(lambda means: mixture(dof, means).quantile(0.1), leaf)


def test_a_small_variance_survives_a_large_mean():
    assert_close(mixture(np.inf, np.full(2, 1e6), [1e-6, 1e-6]).variance, 1e-12)


def test_a_joint_student_t():
    matrix = np.array([[2, 1], [1, 3.0]])
    posterior = IntegralPosterior(tensor([[1, 2]]), tensor([matrix]), tensor([1]), 9.0, (2,))
    assert_close(posterior.log_prob([0, 4]), stats.multivariate_t([1, 2], matrix, 9).logpdf([0, 4]))
    assert_close(posterior.rsample((40_000,)).T.cov(), matrix * 9 / 7, rtol=0.06)
    assert_close(posterior.combine([1, -1]).variance, 3 * 9 / 7)


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="`level`"):
        mixture(5.0).interval(95)
    with pytest.raises(ValueError, match="`value`"):
        mixture(5.0).log_prob(np.nan)
