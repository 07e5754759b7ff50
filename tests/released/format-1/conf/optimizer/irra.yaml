# IRRA's Adam. Its large epsilon is part of the recipe: it damps the steps of weights with small gradients.
defaults:
  - adam

eps: 1e-3
