samestep_export: 1
model:
  _target_: toy.Net
  width: 8
facts:
  num_classes: 5
facts_in_kwargs: true
weights_sha256: 883c100ca6fd6cb9421ec323f0f5c39281fbc117403ad76104e82fe6bc26e12d
weights: trained
run: a9fbc66c1aa4
step: 10
