"""Refuses every connection and name look-up that is not to loopback.

The tests put this folder on PYTHONPATH, so the guard holds in each Python process that they start.
"""

import ipaddress
import socket
import sys


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in (None, "", "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def guard(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and args[0] != socket.gethostname():
        host = args[0]
    else:
        return
    if not is_local(host):
        raise ConnectionRefusedError(f"the tests talk to loopback only, not to {host}")


sys.addaudithook(guard)
