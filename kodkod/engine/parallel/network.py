"""Addresses: where ranks on other machines join, and which interface the collectives may use."""

import errno
import fcntl
import ipaddress
import socket
import struct

from kodkod.errors import KodkodError

LOOPBACK = "127.0.0.1"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def resolve(address: str) -> tuple[str, int]:
    """The IPv4 address and the port of HOST:PORT."""
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise KodkodError(f"'{address}' is not an address with a port. Write it as 192.168.1.10:29500.")
    try:
        found = socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise KodkodError(f"'{host}' has no IPv4 address. Check its spelling, or give the address itself.") from error
    if ipaddress.ip_address(found).is_unspecified:
        raise KodkodError(f"{found} names no one network. Give the server's address on the one that the ranks share.")
    return found, int(port)


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except OSError as error:
        fix = (
            "Choose another port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "Give this machine's address"
        )
        raise KodkodError(f"Ranks cannot join at {host}:{port}: {error.strerror}. {fix}.") from error


def interface_of(address: str) -> str | None:
    """The network interface whose first address this is."""
    if ipaddress.ip_address(address).is_loopback:
        return "lo"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
            except OSError:  # it has no address
                continue
            if socket.inet_ntoa(answer[20:24]) == address:
                return name
    return None
