from samestep.launch.local import device_count, launch
