# Every sample once per epoch, in file order.
_target_: samestep.data.samplers.SequentialSampler
