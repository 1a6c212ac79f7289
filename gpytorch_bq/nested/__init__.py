"""Nested sampling of hyperparameters, with dynesty's bookkeeping and batched likelihoods."""
