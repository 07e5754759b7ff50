"""A model whose weights, gradients and optimiser state are dealt among the ranks, by torch's FSDP2."""
