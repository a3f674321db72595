"""The parts of `recipe=ablate`: its arms, their processes, the parity verdict and the results."""
