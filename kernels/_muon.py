"""What both backends of Muon share."""

# The quintic of Jordan et al. (2024), which torch's Muon uses too.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
# Divided by its norm, a matrix has singular values of at most 1, where the iteration converges.
MIN_NORM = 1e-7
