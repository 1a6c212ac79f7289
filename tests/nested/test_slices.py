import numpy as np
from scipy import stats

from gpytorch_bq.nested.slices import walk


class Bars:
    """Two exchangeable coordinates, of which at least one must lie in a narrow band."""

    batch_size = 9000

    def log_likelihoods(self, u):
        return -np.abs(u - 0.3).min(1)

    def canonical(self, u):
        return np.sort(u, 1)


def test_chains_forget_their_start_and_become_uniform():
    rng, target = np.random.default_rng(0), Bars()
    uniform = np.sort(rng.random((100_000, 2)), 1)
    uniform = uniform[target.log_likelihoods(uniform) > -0.05]
    found, values, _ = walk(target, np.tile([0.3, 0.9], (3000, 1)), uniform[:50], -0.05, 40, rng)
    np.testing.assert_array_equal(values, target.log_likelihoods(found))
    for mix in ([1, 0], [0, 1], [1, -1]):
        assert stats.ks_2samp(found @ mix, uniform @ mix).pvalue > 0.01
