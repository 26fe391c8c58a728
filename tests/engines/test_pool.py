"""The local engine's worker processes."""

import os
import time
from contextlib import closing
from functools import partial

import pytest

from icefeed.engines.local.pool import Pool
from icefeed.errors import WorkerDied


def test_a_task_does_not_wait_for_a_new_worker_while_another_is_idle():
    with closing(Pool(2)) as pool:
        (first,) = pool.map(lambda _: os.getpid(), [0], [])
        pool.warm(partial(time.sleep, 60))
        assert pool.map(lambda _: time.sleep(0.05) or os.getpid(), range(4), []) == [first] * 4


def test_a_worker_that_dies_as_it_starts_fails_one_task():
    with closing(Pool(1)) as pool:
        pool.warm(partial(os._exit, 1))
        with pytest.raises(WorkerDied):
            pool.map(abs, [-1], [])
        pool.warm(int)
        assert pool.map(abs, [-1], []) == [1]
