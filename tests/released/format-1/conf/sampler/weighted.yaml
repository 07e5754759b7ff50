# Draws with replacement, by the data set's weights or else so that all labels are equally likely.
_target_: samestep.data.samplers.WeightedSampler
num_samples: null # per epoch; default: the set's size
