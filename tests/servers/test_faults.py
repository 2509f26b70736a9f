"""Rate limits, outages and refusals, and the key."""

import itertools
import signal
import threading
import time
from contextlib import closing
from email.utils import formatdate

import pytest

from pipeline import JobError, RunError
from pipeline.executor.server import ServerBackend
from pipeline.records import Model, Request
from pipeline.servers.failures import Crowded
from pipeline.servers.model import ServedModel
from pipeline.servers.throttle import Throttle
from tests.servers.mock import HANG_UP, completion, echo, error, prompt_of

KEY = "sk-test-0123456789/abcdefghij"
ROWS = [f"row {n}" for n in range(30)]


@pytest.fixture
def one_at_a_time(project, server):
    project.input(ROWS)
    project.job(model=server.model | {"concurrency": 1})


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries would have slept. The clock moves on by as much."""
    slept, clock = [], time.monotonic
    monkeypatch.setattr(ServerBackend, "_sleep", lambda self, seconds: slept.append(seconds))
    monkeypatch.setattr("pipeline.servers.model.monotonic", lambda: clock() + sum(slept))
    return slept


def test_faults_that_pass_fail_no_row(project, server):
    not_completions = [(200, "<html>", {}), (200, {"choices": []}, {}), completion("", "abort")]
    server.script(error(500), error(503), HANG_UP, *not_completions)
    project.run()
    assert project.column("response") == ["re: a"] and len(server.bodies) == 7


def test_a_request_that_times_out_is_made_again(project, server):
    server.reply = lambda body: echo(body) if server.bodies[1:] else server.hang()
    project.run(model=server.model | {"timeout": "0.2s"})
    assert project.column("response") == ["re: a"]


def test_many_rate_limits_are_no_outage(project, server):
    server.script(*[error(429)] * 30)
    project.run()
    assert server.prompts() == ["a"] * 31 and project.column("response") == ["re: a"]


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(project, server, waits, status):
    date = formatdate(time.time() + 9000, usegmt=True)
    headers = [{"retry_after": 40}, {"retry_after_ms": 500}, {"retry_after": date}]
    server.script(*(error(status, **each) for each in headers), error(status, retry_after="soon"))
    project.run()
    assert [each for each in waits if each] == [40, 0.5, pytest.approx(9000, rel=0.05)]


@pytest.mark.parametrize(("timeout", "requests"), [("1s", 2), ("30s", 11)])
def test_rate_limits_without_end_stop_the_run(project, server, waits, timeout, requests):
    limited = error(429, retry_after=59)
    project.input(["a", "b"])
    project.job(model=server.model | {"timeout": timeout, "concurrency": 1})
    server.script(limited, completion("An answer starts the count again."), *[limited] * 99)
    with pytest.raises(RunError, match=r"no answer for over .* resumes"):
        project.run()
    assert server.prompts().count("b") == requests and project.status()["rows"]["failed"] == 0


def test_a_rate_limit_holds_other_requests_back_too(server):
    def sleep(seconds):
        if seconds:
            raise TimeoutError

    server.script(error(429, retry_after=3600))
    model = Model(**server.model)
    with closing(ServedModel(model, print, sleep, print)) as served:
        for text in "ab":
            with pytest.raises(TimeoutError):
                served.answer(Request(text, model, [{"role": "user", "content": text}]))
    assert server.prompts() == ["a"]


@pytest.mark.parametrize("down", [error(500), error(503), HANG_UP])
def test_an_outage_stops_the_run_and_fails_no_row(project, server, one_at_a_time, down):
    server.reply = lambda body: echo(body) if len(server.bodies) <= 5 else down
    with pytest.raises(RunError, match=f"{server.host}.* resumes once it is back"):
        project.run()
    assert project.status()["rows"] == {"kept": 5, "filtered": 0, "failed": 0, "pending": 25}
    server.reply = echo
    assert project.generated() == 25
    assert project.column("response") == [f"re: {row}" for row in ROWS]


@pytest.mark.parametrize(
    ("reply", "is_asked_again"),
    [
        (error(400, "The maximum context length is 8192 tokens"), False),
        (error(400, "This server has no parser for tools"), True),
        (error(404, "Conversation roles must alternate"), True),
        (error(500), True),
        (error(403, "Your input was flagged for violence"), False),
        (error(403, "Request blocked"), True),
        (error(500, "Context size has been exceeded."), True),
    ],
)
def test_a_row_that_the_server_will_not_take_fails_alone(project, server, reply, is_asked_again):
    project.input(["a", "b"])
    server.reply = lambda body: reply if prompt_of(body) == "a" else echo(body)
    assert project.run()["rows"]["kept"] == 1
    assert reply[1]["error"]["message"] in project.rejected()[0]["reason"]
    server.reply = echo
    assert project.generated() == is_asked_again
    assert project.run(retry_failed=True)["rows"]["kept"] == 2


def test_a_server_that_refuses_every_row_is_not_sent_half_the_job(project, server, monkeypatch):
    monkeypatch.setattr("pipeline.runner.session.COMMIT_SECONDS", 0)
    project.input([str(n) for n in range(100)])
    server.reply = lambda body: error(400, "not that") if len(server.bodies) < 80 else server.hang()
    with pytest.raises(RunError, match=r"(?s)max_error_rate.*not that"):
        project.run(model=server.model | {"concurrency": 1})


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (error(401), "name its variable in model.key_env"),
        ((200, {"error": {"code": 402, "message": "None left"}}, {}), "Add credit"),
        ((400, [{"error": {"message": "API key not valid."}}], {}), "model.key_env"),
        (error(404, "The model `teacher` does not exist."), "has a model named teacher"),
        (error(400, "Invalid model: teacher"), "has a model named teacher"),
        (error(429, "insufficient_quota"), "Add credit"),
    ],
)
def test_what_no_retry_can_mend_stops_the_run_at_once(
    project, server, one_at_a_time, reply, advice
):
    server.script(reply)
    with pytest.raises(RunError, match=advice):
        project.run()
    assert len(server.bodies) == 1
    assert project.run()["rows"]["kept"] == len(ROWS)


def test_a_key_with_no_access_stops_the_run(project, server):
    server.reply = lambda body: error(403)
    with pytest.raises(RunError, match=r"name its variable in model\.key_env"):
        project.run()
    assert project.status()["rows"]["failed"] == 0


def test_fewer_requests_go_at_once_when_they_overfill_a_shared_context(project, server):
    together = threading.Barrier(8, timeout=30)
    arrivals = itertools.count()
    room = threading.Semaphore(2)
    full = error(500, "Context size has been exceeded.")

    def reply(body):
        if next(arrivals) < 8:
            together.wait()
            return full
        if not room.acquire(blocking=False):
            return full
        time.sleep(0.01)
        room.release()
        return echo(body)

    server.reply = reply
    project.input(ROWS)
    assert project.run()["rows"]["kept"] == len(ROWS)
    assert len(server.bodies) <= len(ROWS) + 8 + 4 + 2


def test_a_throttle_lets_more_requests_in_again():
    throttle = Throttle(8, print)
    failing = [Crowded("is full")]

    def send():
        if failing:
            raise failing.pop()

    for _ in range(60):
        throttle.run(send)
    assert throttle.run(lambda: throttle.run(lambda: "two at once")) == "two at once"


def test_a_wrong_path_stops_the_run(project, server):
    with pytest.raises(RunError, match="ends in /v1"):
        project.run(model=server.model | {"url": f"http://{server.host}"})


@pytest.mark.parametrize("named", [True, False])
def test_only_the_named_key_is_sent(project, server, other_server, monkeypatch, named):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: ambient\nX-Token: ambient")
    for name in "OPENAI_BASE_URL", "http_proxy", "all_proxy":
        monkeypatch.setenv(name, f"http://{other_server.host}")
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("A_KEY", f"{KEY}\n")
    project.run(model=server.model | {"key_env": "A_KEY"} if named else server.model)
    assert server.headers[0].get("Authorization") == (f"Bearer {KEY}" if named else None)
    assert "ambient" not in str(server.headers) and not other_server.bodies


def test_the_key_goes_to_no_other_server(project, server, other_server, monkeypatch):
    monkeypatch.setenv("A_KEY", KEY)
    server.script(error(307, location=f"{other_server.model['url']}/chat/completions"))
    with pytest.raises(RunError, match="No redirect is followed"):
        project.run(model=server.model | {"key_env": "A_KEY"})
    project.run(steps=[{"model": {"url": other_server.model["url"]}}])
    assert ["Authorization" in each for each in other_server.headers] == [False]


def test_a_key_that_the_server_echoes_is_shown_and_written_nowhere(project, server, monkeypatch):
    monkeypatch.setenv("A_KEY", KEY)
    project.input(["a", "b", "c"])
    project.job(model=server.model | {"key_env": "A_KEY", "concurrency": 1}, output="out/set")
    escaped = 400, '{"error": "too long for %s"}' % KEY.replace("/", r"\/"), {}  # noqa: UP031
    refused = error(401, f"Wrong key: {KEY[:6]}****{KEY[-4:]}, or {KEY[:15]}...")
    server.script(error(503, KEY), escaped, completion(f"Yours is {KEY}"), refused)
    stopped, finished = project.cli("run"), project.cli("run")
    assert (stopped.exit_code, finished.exit_code) == (1, 0)
    assert "Wrong key: [key] or [key]" in stopped.stderr
    files = [each.read_bytes() for each in project.folder.rglob("*") if each.is_file()]
    for text in stopped.output.encode(), finished.output.encode(), *files:
        assert b"sk-test" not in text and b"abcdefghij" not in text
    card = (project.folder / "out/set/README.md").read_text()
    assert "| teacher | on a server |" in card and server.host not in card


def test_a_placeholder_key_changes_no_answer_or_error(project, server, monkeypatch):
    monkeypatch.setenv("A_KEY", "x")
    server.script(error(400, "Use max_completion_tokens"), completion("x"))
    project.run(model=server.model | {"key_env": "A_KEY"})
    assert project.column("response") == ["x"]


@pytest.mark.parametrize("keys", [{"key_env": KEY}, {"url": f"http://me:{KEY}@127.0.0.1/v1"}])
def test_a_key_in_the_job_file_is_refused_and_not_quoted(project, server, keys):
    with pytest.raises(JobError, match="key_env") as refused:
        project.run(model=server.model | keys)
    assert KEY not in str(refused.value)


def test_a_missing_key_is_found_before_any_draft(project, server, monkeypatch):
    judge = {"name": "judge", "model": server.model | {"key_env": "A_KEY"}}
    with pytest.raises(JobError, match=r"job.yaml:\d+: steps.1.model.key_env: .* A_KEY is not set"):
        project.run(model="./model", steps=[{"name": "draft"}, judge])
    assert not project.requests()
    monkeypatch.setenv("A_KEY", KEY)
    project.run()
    monkeypatch.delenv("A_KEY")
    assert project.run()["state"] == "complete"


def test_ctrl_c_loses_no_answer_and_waits_for_none(project, server):
    answering = threading.Semaphore(10)
    server.reply = lambda body: echo(body) if answering.acquire(blocking=False) else server.hang()
    project.input(ROWS)
    process = project.start()
    project.wait_for_rows(10)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    server.reply = echo
    assert project.run()["requests"] == {"generated": 20, "reused": 10}


def test_a_deadline_cuts_a_long_retry_after_short(project, server):
    server.script(error(429, retry_after=3600))
    summary = project.run(run={"duration": "0.5s"})
    assert (summary["state"], summary["rows"]["pending"]) == ("stopped", 1)
