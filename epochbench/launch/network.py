"""Finds the address and interface by which this node reaches another.

A node's own name often resolves to 127.0.1.1, so it is the route that is asked, never the name.
"""

import socket

import psutil

from epochbench.errors import InputError

LOOPBACK = "127.0.0.1"


def address_towards(peer: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((peer, 9))  # connecting a UDP socket picks a route and sends nothing
        except OSError as error:
            raise InputError(
                f"{socket.gethostname()} finds no IPv4 route to {peer}: {error.strerror}. "
                "Every node's name must resolve on the others, through DNS or /etc/hosts."
            ) from error
        return str(probe.getsockname()[0])


def interface_towards(peer: str) -> str:
    own = address_towards(peer)
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, links in interfaces if any(link.address == own for link in links))
