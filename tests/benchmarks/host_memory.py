"""The peak host memory of a worker. Importing `workers` for it would initialize CUDA's driver, which adds to it."""

import resource
import sys


def get_peak_host_bytes(usage=None):
    """Return the peak resident memory in `usage`, or this process's. macOS reports it in bytes, and Linux in KiB."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
