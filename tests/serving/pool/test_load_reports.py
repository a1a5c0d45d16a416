"""What a worker says of a load that has not finished."""

import socket
from contextlib import closing

from serving.worker.__main__ import _report_failure
from serving.worker.protocol import Channel


def test_a_load_that_was_called_off_leaves_no_traceback_though_a_models_own_end_of_file_does(capsys):
    server_end, worker_end = socket.socketpair()
    with closing(Channel(worker_end)) as channel:
        with server_end:
            _report_failure(channel, EOFError("the weights are cut short"))
            assert b"the weights are cut short" in server_end.recv(1000)
        assert "EOFError: the weights are cut short" in capsys.readouterr().err
        _report_failure(channel, EOFError())
    assert capsys.readouterr().err == ""
