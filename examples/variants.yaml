# An ablation: python src/train.py dataset=roads variants=examples/variants.yaml seed=0,1,2
STID: {}
no dropout:
  model.dropout: 0
one layer:
  model.layers: 1
AGCRN:
  model: agcrn
  optimizer.lr: 3e-3
