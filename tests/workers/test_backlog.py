from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.workers.backlog import Backlog, Death
from pipeline.workers.supervisor import ATTEMPTS
from tests.workers.helpers import requests


def simulate(count, killers, batch_size, honest=True, kills=()):
    """Run an engine that dies of `killers`, and is also killed at the steps in `kills`."""
    backlog, queue = Backlog(), []
    backlog.add(requests(count))
    answered, blamed, deaths, fruitless, step = [], [], 0, 0, 0
    while queue := queue + [request.key for request in backlog.take()]:
        batch, queue, step = queue[:batch_size], queue[batch_size:], step + 1
        if step in kills or killers & set(batch):
            death = Death.KILL if step in kills else Death.CRASH
            culprit = backlog.blame(batch if honest else [], death)
            blamed += filter(None, [culprit])
            queue, deaths, fruitless = [], deaths + 1, 0 if culprit else fruitless + 1
            assert fruitless < ATTEMPTS
        else:
            answered, fruitless = answered + batch, 0
            backlog.remove(batch)
    return answered, blamed, deaths


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(1, 200),
    st.sets(st.integers(0, 199), max_size=6),
    st.integers(1, 64),
    st.booleans(),
    st.sets(st.integers(1, 40), max_size=2),
)
def test_blames_the_killers_and_answers_the_rest(count, rows, batch_size, honest, kills):
    killers = {f"k{row}" for row in rows if row < count}
    answered, blamed, _ = simulate(count, killers, batch_size, honest, kills)
    assert sorted(blamed) == sorted(killers)
    assert sorted(answered + blamed) == sorted(f"k{row}" for row in range(count))


def test_the_search_takes_a_logarithmic_number_of_restarts():
    assert max(simulate(4096, {f"k{row}"}, 64)[2] for row in (0, 31, 63, 4095)) <= 11


def test_every_sample_of_a_killer_prompt_is_rejected():
    killers = {f"k{row}" for row in range(32)}
    assert set(simulate(100, killers, 32)[1]) == killers


def test_five_kills_from_outside_do_not_reject_a_lone_row():
    assert simulate(1, set(), 1, kills=range(1, 6))[:2] == (["k0"], [])


def test_errors_of_the_gpu_do_not_count_towards_rejecting_a_row_for_good():
    backlog = Backlog()
    backlog.add(requests(1))
    blamed = []
    for death in [Death.SPELL] * 20 + [Death.GPU] * 5 + [Death.CRASH] * 3:
        backlog.take()
        blamed.append(backlog.blame(["k0"], death))
    assert blamed == [None] * 27 + ["k0"]
