"""Timers for deadlines, and the measure of the event loop's load."""

import asyncio
from time import monotonic_ns

from modelport.protocols.common.loop_load import LoopLoad
from modelport.system.timeouts import Timeouts


def test_near_and_far_timeouts_fire_in_order_unless_they_are_cancelled():
    async def run():
        timeouts, fired, now = Timeouts(), [], monotonic_ns()
        done = asyncio.Event()

        def start(milliseconds):
            deadline = now + milliseconds * 10**6

            def fire():
                fired.append((milliseconds, monotonic_ns() >= deadline))
                if milliseconds == 500:
                    done.set()

            return timeouts.start(deadline, now, fire)

        started = {
            milliseconds: start(milliseconds) for milliseconds in (500, 450, 400, 300, 20, 10)
        }
        for milliseconds in (20, 400, 400):
            started[milliseconds].cancel()
        timeouts.start(now + 250 * 10**6, now, started[450].cancel)  # after the sweep
        await done.wait()
        started[500].cancel()
        return fired

    assert asyncio.run(run()) == [(10, True), (300, True), (500, True)]


def test_only_steady_parsing_is_a_high_load():
    load = LoopLoad()
    load.learn(1000, 0.004)
    assert not any(load.add(1000, 0) for _ in range(8))  # a burst
    assert not any(load.add(1000, 1 + n * 0.02) for n in range(500))  # a fifth of the time
    assert [load.add(1000, 20 + n * 0.004) for n in range(100)][50:] == [True] * 50
    assert not load.add(1000, 22)
