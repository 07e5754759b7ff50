# Each batch has batch_size / K distinct identities with K samples each.
_target_: samestep.data.samplers.IdentitySampler
num_instances: 4 # K
