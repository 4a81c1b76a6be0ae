"""Threads whose results can be compared bit for bit with the caller's."""

from concurrent.futures import ThreadPoolExecutor

import torch


def like_this_thread(count):
    """Return a pool whose threads use as many cores as this one. A new thread's first products would use all."""
    return ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
