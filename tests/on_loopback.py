"""`python -m deploy.sites`, in a process that cannot reach, look up or listen on anything but loopback."""

import runpy
import sys
from pathlib import Path

BLOCKED = "blocked beyond loopback"


def guard(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg") and isinstance(
        arguments[1], tuple
    ):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", "::1"):
        print(BLOCKED, event, repr(host), file=sys.stderr, flush=True)
        raise OSError(BLOCKED)


if __name__ == "__main__":
    sys.addaudithook(guard)
    sys.path[0] = str(Path(__file__).parent.parent)
    runpy.run_module("deploy.sites", run_name="__main__", alter_sys=True)
