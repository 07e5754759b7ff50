from samestep.reporting.progress import Throughput
