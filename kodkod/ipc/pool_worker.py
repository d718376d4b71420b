"""The program of a `Pool`'s child: it answers calls until its parent goes away."""

import faulthandler
import pkgutil
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from kodkod.errors import root_cause
from kodkod.ipc.spawn import inherited_channel


def serve(connection: Connection) -> None:
    while True:
        function, arguments, limit = connection.recv()
        faulthandler.dump_traceback_later(0.95 * limit)  # shows where it hung, before the parent gives up
        try:
            reply = True, pkgutil.resolve_name(function)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = False, root_cause(error)
        faulthandler.cancel_dump_traceback_later()
        connection.send(reply)


if __name__ == "__main__":
    faulthandler.enable()
    with suppress(EOFError, ConnectionError):
        serve(Connection(inherited_channel(ignored=(signal.SIGINT,))))
