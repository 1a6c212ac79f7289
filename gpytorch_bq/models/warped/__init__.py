"""Non-negative functions, as nonlinear transforms of a GP."""
