# Every sample once per epoch, shuffled. +sampler.drop_last=true drops a short last batch.
_target_: samestep.data.samplers.RandomSampler
