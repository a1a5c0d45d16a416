"""What a worker's libraries find when they start."""

import pytest

from serving.launchers.process import worker_variables


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "300"), ({"GOMP_SPINCOUNT": "9000"}, "9000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_idle_threads_soon_sleep_unless_the_operator_says_otherwise(monkeypatch, given, spins):
    for variable in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(variable, raising=False)
    for variable, value in given.items():
        monkeypatch.setenv(variable, value)
    assert worker_variables(2, None).get("GOMP_SPINCOUNT") == spins


def test_a_handler_cannot_import_openvinos_telemetry(server, folder, name):
    handler = """
        class Model:
            def predict(self, items, contexts):
                try:
                    import openvino_telemetry
                except ImportError as error:
                    return [str(error)]
    """
    server.client.start(name, server.add(folder({"handler.py": handler}), name))
    assert "None in sys.modules" in server.output(name, 1)
