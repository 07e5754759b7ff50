# @package _global_
# Check that this task resumes exactly and does not depend on the device count.
verify: true
