"""The limit on this process's open files."""

import resource

_WANTED = 10_240  # macOS may refuse more, even with no hard limit


def raise_limit() -> None:
    """A Mac allows 256 at first. Each worker takes three, and each request to a server one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
