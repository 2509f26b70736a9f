"""Many machines through Dask: a coordinator here, and a host with one engine on each worker.

Dask supplies membership, transport and TLS. Its tasks are not used, since a task's results come
back together at its end, and an engine's batch must never drain.
"""
