# @package _global_
# Check that this task resumes exactly on any device count, and name what its virtual devices change.
verify: true
