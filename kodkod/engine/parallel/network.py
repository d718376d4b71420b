"""Addresses: where ranks on other machines join, and which interface the collectives may use."""

import ctypes
import errno
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Collection

from kodkod.errors import KodkodError

LOOPBACK = "127.0.0.1"
_GET_ADDRESS = 0x8915  # SIOCGIFADDR
_ATTACH_FILTER = 26  # SO_ATTACH_FILTER
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06  # classic BPF
_SOURCE = 2**32 - 0x100000 + 12  # SKF_NET_OFF, and the place of the sender's address in an IPv4 header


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


def listen(host: str, port: int, only: Collection[str] = ()) -> socket.socket:
    """A listening socket. With `only`, it is deaf to every other address, whichever library accepts its connections."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        fix = (
            "Choose another port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "Give this machine's address"
        )
        raise KodkodError(f"Ranks cannot join at {host}:{port}: {error.strerror}. {fix}.") from error
    if only:
        _filter_senders(listener, only)
    return listener


def _filter_senders(listener: socket.socket, addresses: Collection[str]) -> None:
    """Attach a BPF filter. Each instruction is a code, how many to skip if true and if false, and a constant."""
    program = [(_LOAD_WORD, 0, 0, _SOURCE)]
    for address in addresses:
        program += [(_JUMP_IF_EQUAL, 0, 1, int(ipaddress.IPv4Address(address))), (_RETURN, 0, 0, 2**32 - 1)]
    program.append((_RETURN, 0, 0, 0))  # the bytes of the packet that are kept
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    try:
        listener.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
    except OSError as error:
        listener.close()
        raise KodkodError(
            f"This system cannot keep other machines from the ranks' rendezvous: {error.strerror}. "
            "Use a Linux that allows socket filters, or set tensor_parallel_remote_ranks to 0."
        ) from error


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
