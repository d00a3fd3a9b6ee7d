"""Slow is not hung, up to a point."""

import psutil

from merge3d_server.watchdog import BUSY_FACTOR, Watchdog


def ticks_until_hung(work):
    watchdog, own = Watchdog(3), psutil.Process()
    for tick in range(1, 999):
        start = sum(own.cpu_times()[:2])
        while work and sum(own.cpu_times()[:2]) < start + 0.03:
            pass
        if watchdog.hung([own] if work else []):
            return tick


def test_a_process_that_works_gets_longer_than_one_that_waits():
    assert (ticks_until_hung(work=False), ticks_until_hung(work=True)) == (4, 3 * BUSY_FACTOR + 1)
