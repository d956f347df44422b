"""The server's own Prometheus metrics, which `GET /metrics` gives after the pipeline's."""

from contextlib import AbstractContextManager
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

SessionProtocol = Literal["realtime", "speech", "wyoming"]


class ServerMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._sessions = Gauge(
            "omni_sessions_open",
            "Open Realtime calls, speech sockets and Wyoming connections",
            ["protocol"],
            registry=self._registry,
        )
        for protocol in get_args(SessionProtocol):
            self._sessions.labels(protocol)
        self._responses = Counter(
            "omni_http_responses",
            "HTTP responses, including those that refuse a WebSocket",
            ["route", "status"],
            registry=self._registry,
        )

    def open_session(self, protocol: SessionProtocol) -> AbstractContextManager[object]:
        """Count a session as open during a `with` block."""
        return self._sessions.labels(protocol).track_inprogress()

    def count_response(self, route: str, status: int) -> None:
        """`route` is a path as the server declares it, so that clients cannot add series."""
        self._responses.labels(route, status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
