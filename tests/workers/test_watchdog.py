from pipeline.workers.process import BUSY_FACTOR, PATIENCE, Watchdog


class Machine:
    def __init__(self):
        self.now = self.cpu = 0.0
        self.dog = Watchdog(lambda: self.cpu, lambda: self.now)

    def hangs_within(self, seconds, load):
        for _ in range(int(seconds)):
            self.now, self.cpu = self.now + 1, self.cpu + load
            if self.dog.is_hung():
                return True
        return False


def test_an_idle_silent_engine_is_hung():
    machine = Machine()
    assert not machine.hangs_within(PATIENCE - 1, load=0.001)
    assert machine.hangs_within(3, load=0.001)


def test_a_computing_engine_gets_longer_but_not_for_ever():
    machine = Machine()
    assert not machine.hangs_within(BUSY_FACTOR * PATIENCE - 1, load=0.1)
    assert machine.hangs_within(3, load=0.1)


def test_sleep_is_not_a_hang():
    machine = Machine()
    machine.now += 8 * 3600
    assert not machine.hangs_within(PATIENCE / 2, load=0)


def test_slow_steps_earn_patience():
    machine = Machine()
    machine.hangs_within(PATIENCE / 2, load=0)
    machine.dog.feed(step=True)
    assert not machine.hangs_within(PATIENCE * 4, load=0)
    assert machine.hangs_within(PATIENCE * 2, load=0)
