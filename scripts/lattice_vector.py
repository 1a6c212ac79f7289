"""Print the generating vector of `bq.designs.lattice`, by fast component-by-component search.

Each component minimizes how far the lattices of 2⁸ to 2²² points fall short of the best for their
own size, under the kernels of order 1 and 2 (Cools, Kuo and Nuyens, 2006). Up to sign, the odd
numbers modulo 2ᵐ are the powers of 5, so the errors of all candidates are circular correlations.
"""

import numpy as np

BITS, FEWEST, DIMS = 22, 8, 100


def main():
    count = 2**BITS
    powers = np.ones(1, dtype=np.int64)
    while len(powers) < count // 4:
        powers = np.concatenate([powers, powers * pow(5, len(powers), count) % count])
    t = np.arange(count) / count
    v = t * (1 - t)
    ripples = np.pi**2 * (1 / 6 - v), np.pi**4 / 3 * (1 / 30 - v**2)
    excesses, vector = [ripples[0].copy(), ripples[1].copy()], [1]
    for dim in range(2, DIMS + 1):
        weight, loss = min(1, 12 / dim**1.5), 0
        for ripple, excess in zip(ripples, excesses, strict=True):
            total = np.zeros(1)
            for bits in range(2, BITS + 1):
                size, step = 2**bits, count >> bits
                places = powers[: size // 4] % size * step
                spectrum = np.fft.fft(ripple[places]) * np.fft.fft(excess[places]).conj()
                total = np.tile(total, len(places) // len(total)) + 2 * np.fft.ifft(spectrum).real
                if bits >= FEWEST:
                    ends = ripple[:: count // 2] @ excess[:: count // 2]
                    before = excess[::step].mean() + weight * ripple[::step].mean()
                    errors = np.maximum(before + weight * (total + ends) / size, 0) + 1e-15
                    loss = loss + np.tile(np.log(errors / errors.min()) ** 2, count // size)
        best = int(powers[np.argmin(loss)])
        vector.append(min(best, count - best))
        for ripple, excess in zip(ripples, excesses, strict=True):
            excess += weight * ripple[np.arange(count) * best % count] * (1 + excess)  # noqa: PLW2901
    print(vector)


if __name__ == "__main__":
    main()
