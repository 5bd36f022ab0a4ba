"""A TCP proxy on loopback that fails on demand."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress

from .processes import free_port


class Proxy:
    """Stands in front of a loopback port: ``with Proxy(server.port) as proxy: proxy.reroute(server.url)``."""

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self.port = free_port()
        #: How often a client spoke first or after a reply. Reset it freely.
        self.round_trips = 0
        self._listener: socket.socket | None = None
        self._links: set[_Link] = set()
        self._trap: tuple[bytes, bool] | None = None
        self._stalled = False
        self._lock = threading.Lock()

    def __enter__(self) -> Proxy:
        self.accept()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.refuse()

    def reroute(self, url: str) -> str:
        return url.replace(f"127.0.0.1:{self.target_port}", f"127.0.0.1:{self.port}")

    def accept(self) -> None:
        """Start listening, or end :meth:`refuse`."""
        if self._listener is None:
            self._listener = socket.create_server(("127.0.0.1", self.port), backlog=512)
            self._listener.settimeout(0.1)  # Not every system wakes an accept() when its socket is shut.
            self._acceptor = threading.Thread(target=self._serve, args=(self._listener,), daemon=True)
            self._acceptor.start()

    def refuse(self) -> None:
        """Cut the open connections and refuse new ones."""
        listener, self._listener = self._listener, None
        if listener is not None:
            _shut(listener)
            self._acceptor.join()
        self.cut()

    def cut(self) -> None:
        """Cut the open connections."""
        for link in self._links.copy():
            link.cut()

    def forget(self) -> None:
        """Drop all that is sent on the open connections and tell neither end, as a firewall does. New ones work."""
        for link in self._links.copy():
            link.forgotten = True

    def stall(self) -> None:
        """Take connections and requests, and forward none. Unlike a frozen server, it never makes up for them."""
        self._stalled = True

    def resume(self) -> None:
        """End :meth:`stall`, and cut the connections, which may have lost a request."""
        self._stalled = False
        self.cut()

    def drop_next_reply(self, containing: bytes = b"", *, cut: bool = False) -> None:
        """Forward the next request that holds these bytes, then swallow the answer.

        The client is left to time out or, with ``cut``, loses its connection when the answer comes.
        """
        self._trap = containing, cut

    def _serve(self, listener: socket.socket) -> None:
        with listener:
            while self._listener is listener:
                with suppress(OSError):
                    self._link(listener.accept()[0])

    def _link(self, client: socket.socket) -> None:
        try:
            link = _Link(client, socket.create_connection(("127.0.0.1", self.target_port)))
        except OSError:
            client.close()
            return
        self._links.add(link)
        threading.Thread(target=self._forward_requests, args=(link,), daemon=True).start()

    def _forward_requests(self, link: _Link) -> None:
        replies = threading.Thread(target=link.forward_replies, daemon=True)
        replies.start()
        with suppress(OSError):
            while data := link.client.recv(2**16):
                with self._lock:
                    self.round_trips += link.answered
                    link.answered = False
                    if self._trap and self._trap[0] in data:
                        link.deaf, link.cut_at_reply, self._trap = True, self._trap[1], None
                if not (self._stalled or link.forgotten):
                    link.server.sendall(data)
        link.cut()
        replies.join()
        self._links.discard(link)
        link.client.close()
        link.server.close()


class _Link:
    answered = True
    deaf = cut_at_reply = forgotten = False

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def forward_replies(self) -> None:
        with suppress(OSError):
            while (data := self.server.recv(2**16)) and not self.cut_at_reply:
                self.answered = True
                if not self.deaf:
                    self.client.sendall(data)
        self.cut()

    def cut(self) -> None:
        _shut(self.client)
        _shut(self.server)


def _shut(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
