"""A run in a thread of the test's process, which spares importing torch again."""

import os
from concurrent.futures import ThreadPoolExecutor

import stagewise

from support.runs import read_json, steps_done, wait_until


class Background:
    def __init__(self, config, run_dir):
        self.run_dir = run_dir
        pool = ThreadPoolExecutor(1)
        self._future = pool.submit(stagewise.train, config, run_dir)
        pool.shutdown(wait=False)

    def await_steps(self, steps):
        wait_until(lambda: steps_done(self.run_dir) >= steps or self._future.done(), what=f"step {steps}")
        assert not self._future.done(), self._future.result()
        return self

    @property
    def pids(self):
        return [worker["pid"] for worker in read_json(self.run_dir, "workers.json")]

    def signal(self, rank, number):
        os.kill(self.pids[rank], number)

    def result(self):
        return self._future.result(180)
