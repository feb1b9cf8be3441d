"""Training small networks on a frozen generator's rollouts: the verifier's head, and the rivals' predictors."""
