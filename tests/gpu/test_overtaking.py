"""Work that overtakes a replay keeps its order with the work before it and after it."""

import torch

from farm_worker.speed.overtaking import URGENT, note_replay, overtake

CYCLES = 10**8


def test_it_is_urgent_only_beside_a_replay_and_stays_in_order():
    priorities = []

    def slowly_double(values):
        priorities.append(torch.cuda.current_stream().priority)
        torch.cuda._sleep(CYCLES)
        return values * 2

    def after_slow_addition():
        values = torch.zeros(4, device="cuda")
        torch.cuda._sleep(2 * CYCLES)
        return overtake(slowly_double, values + 1).tolist()

    torch.cuda.synchronize()
    assert after_slow_addition() == [2] * 4
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10 * CYCLES)
        note_replay(torch.cuda.current_stream())
    assert after_slow_addition() == [2] * 4
    assert priorities == [0, URGENT]
