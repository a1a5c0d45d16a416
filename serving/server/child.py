"""The process that holds the app. `serving.server.run` says how it relates to its parent."""

import gc
import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from serving import logs
from serving.api.app import App
from serving.errors import ModelbayError
from serving.server import banner
from serving.server.startup import start_up
from serving.service import Service
from serving.translation import translate
from settings.server import ServerSettings

log = logging.getLogger("modelbay")


def load_app(
    settings: ServerSettings, sources: Sequence[str], parent_end: Connection, pipe: Connection
) -> Any:
    parent_end.close()
    os.setsid()  # Ctrl-C then reaches the parent alone.
    logs.configure(settings.log_format, settings.log_level, background=True)
    try:
        service = Service(settings)
    except Exception as error:
        if isinstance(error, OSError):
            error = ModelbayError("invalid_input", f"cannot use {settings.storage}: {error.strerror}")
        pipe.send(translate(error))
        time.sleep(5)  # The parent ends this process once it has read that.
        os._exit(1)
    threading.Thread(target=_follow_parent, args=(service, pipe), daemon=True).start()
    threading.Thread(target=_start, args=(service, sources, pipe), daemon=True).start()
    app = App(service)
    gc.freeze()  # A full collection would walk every imported module, and stall all requests meanwhile.
    return app


def _start(service: Service, sources: Sequence[str], pipe: Connection) -> None:
    settings = service.settings
    log.info("listening on %s, with storage in %s", banner.url(settings), settings.storage)
    try:
        start_up(service, sources)
    except Exception as error:
        service.close()
        pipe.send(translate(error))
        return
    if not service.draining:
        banner.greet(service)


def _follow_parent(service: Service, pipe: Connection) -> None:
    def drain() -> None:
        log.info("draining; a second signal stops at once")
        service.close()
        pipe.send(None)

    with suppress(EOFError, OSError):
        while pipe.recv():
            threading.Thread(target=drain, daemon=True).start()
    os._exit(1)  # Each worker notices that, and ends too.
