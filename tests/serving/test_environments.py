"""`environment: bundle`, with the real uv and a package index of the test's own."""

import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from tests import bundles
from tests.servers import failures, is_gone, refused, run, traffic, wait_until
from tests.wheels import REPORTER, Index, install, wheel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def index(tmp_path):
    running = Index(tmp_path / "index")
    running.publish("greeting", "1.0")
    yield running
    running.close()


@pytest.fixture
def own(launch, index):
    return launch(**index.variables)


@pytest.fixture
def version(folder):
    def add(server, requirements, files=(), **declared):
        files = {"handler.py": REPORTER, "model.yaml": json.dumps(declared), **dict(files)}
        return server.add(folder({"requirements.txt": requirements, **files}), "m")

    return add


def environments(server):
    return sorted(each for each in server.storage.glob("environments/*") if not each.name.startswith("."))


def answer(server, id="b"):
    return server.output(id, 0)


def test_versions_share_an_environment_by_content_and_need_no_index_again(launch, own, index, version):
    first = version(own, "greeting==1.0")
    status = own.client.start("b", first, environment="bundle", workers=2)
    (environment,) = environments(own)
    assert answer(own) == {"version": "1.0", "prefix": str(environment)}
    assert "greeting==1.0" in status["facts"]["packages"]
    assert not [pin for pin in status["facts"]["packages"] if pin.startswith(("flask", "torch", "modelbay"))]
    assert "warnings" not in status["facts"]
    assert [line["text"] for line in own.client.logs("b")].count(" + greeting==1.0") == 1

    own.client.switch("b", version(own, "", requires=["Greeting>=1,<2"]), workers=1)
    assert environments(own) == [environment]

    index.is_down = True
    index.requests.clear()
    own.client.switch("b", version(own, "# the same\r\ngreeting==1.0\r\n"))
    own.stop()
    again = launch(**index.variables)
    assert answer(again)["prefix"] == str(environment)
    assert index.requests == []


def test_a_rollback_gets_the_same_packages_even_if_they_must_be_installed_again(own, index, version):
    own.client.start("b", version(own, "greeting"), environment="bundle")
    first = answer(own)
    index.publish("greeting", "2.0")
    with traffic(own, "b", 4) as results:
        own.client.switch("b", version(own, "greeting>=2"))
        assert answer(own)["version"] == "2.0"
        shutil.rmtree(first["prefix"])
        own.client.rollback("b")
    assert failures(results) == []
    assert answer(own) == first


def test_a_failed_or_cancelled_build_leaves_the_old_version_and_nothing_else(own, index, version):
    own.client.start("b", version(own, "greeting"), environment="bundle")
    before, family = environments(own), own.family()
    with traffic(own, "b", 4) as results:
        with refused("load_failed", "could not be built", "nonesuch-java", "not found"):
            own.client.switch("b", version(own, "greeting\nnonesuch-java"))
        # "java" contains "av", a package that modelbay needs, which must not be blamed.
        assert "modelbay itself" not in own.client.backend("b")["last_error"]
        with refused("load_failed", "modelbay itself needs pillow>=10.1"):  # It could open no picture.
            own.client.switch("b", version(own, "pillow==9.5.0"))
        with refused("load_failed", 'requirements.txt: "numpy @ file:///conda/work"', "pip list"):
            own.client.switch("b", version(own, "numpy @ file:///conda/work"))

        index.publish("large", "1.0")
        index.is_open.clear()
        own.client.switch("b", version(own, "greeting\nlarge"), wait=False)
        wait_until(lambda: any("large-1.0" in path for path in index.requests))
        assert own.client.backend("b")["state"] == "Loading"
        builders = set(own.family()) - set(family)
        assert "uv" in [psutil.Process(pid).name() for pid in builders]
        own.client.cancel("b")
        wait_until(lambda: all(map(is_gone, builders)))
    assert failures(results) == []
    assert environments(own) == before
    wait_until(lambda: not [*own.storage.glob(".modelbay-tmp/**/pyvenv.cfg")])
    assert any("nonesuch" in line["text"] for line in own.client.logs("b"))


def test_an_environment_goes_with_the_last_version_that_ran_in_it(own, index, version):
    index.publish("greeting", "2.0")
    first, twin = (version(own, "greeting==1.0", {"mark": mark}) for mark in "ab")
    own.client.start("b", first, environment="bundle")
    own.client.switch("b", twin)
    old = Path(answer(own)["prefix"])
    own.client.stop("b")
    own.client.start("b", version(own, "greeting==2.0"), environment="bundle")

    own.client.delete_model(first)
    assert old.exists()
    own.client.delete_model(twin)
    assert environments(own) == [Path(answer(own)["prefix"])]
    assert not [*own.storage.glob("environments/**/greeting-1.0*")]
    own.client.restart("b")
    assert answer(own)["version"] == "2.0"


def test_wheels_in_the_bundle_need_no_index_and_count_by_content(own, index, version):
    def with_wheels(code):
        greeting, helper = wheel("greeting", "7", "helper", code=code), wheel("helper", "1", "modelbay")
        files = {f"wheels/{file}": content for file, content in (greeting, helper)}
        return version(own, f"--no-index\n-f wheels\n./wheels/{greeting[0]}\nmodelbay\n", files)

    own.client.start("b", with_wheels("import helper, modelbay"), environment="bundle")
    assert answer(own)["version"] == "7"
    own.client.switch("b", with_wheels("VERSION = 'mended'"))
    assert answer(own)["version"] == "mended"
    assert index.requests == []


def test_the_servers_own_packages_are_linked_whole_unless_the_bundle_brings_its_own(
    launch, index, version, tmp_path
):
    site = tmp_path / "prefix/lib/python/site-packages"
    install(site, "odd", "1.0_old")
    install(site, "greeting", "3")
    install(site, "tool", "1", {"../../../bin/tool": "#!/gone/python\nimport sys; print(sys.prefix)"})
    (tmp_path / "prefix/bin/tool").chmod(0o755)
    server = launch(PYTHONPATH=str(site), UV_VENV_SEED="1", **index.variables)

    code = "import subprocess; VERSION = subprocess.check_output('tool', text=True).strip()"
    file, content = wheel("greeting", "3", code=code)
    files = {f"wheels/{file}": content}
    server.client.start("b", version(server, "-f wheels\ngreeting==3\ntool", files), environment="bundle")
    assert answer(server)["version"] == answer(server)["prefix"]


def test_a_plugins_runtime_follows_the_servers_and_the_other_packages_stay(launch, index, folder, tmp_path):
    def serve(release):
        plugin = (ROOT / "examples/modelbay-lookup/modelbay_lookup.py").read_text()
        entries = {f"lookups-{release}.dist-info/entry_points.txt": "[modelbay]\nlookup = lookups"}
        install(tmp_path / release, "lookups", release, {"lookups.py": plugin, **entries})
        return launch(PYTHONPATH=str(tmp_path / release), **index.variables)

    server = serve("1")
    table = folder({"capitals.lookup": "Peru,Lima", "requirements.txt": "greeting"})
    server.client.start("b", server.add(table), environment="bundle")
    server.stop()
    index.publish("greeting", "2.0")
    server = serve("2")
    assert server.output("b", "Peru") == "Lima"
    assert {"lookups==2", "greeting==1.0"} <= set(server.client.backend("b")["facts"]["packages"])


def test_without_the_setting_nothing_is_installed_and_the_load_says_to_use_it(own, index, version, puppet):
    with refused("load_failed", '"greeting" is not installed', "environment: bundle"):
        own.client.start("b", version(own, "greeting"))
    with refused("load_failed", "requires greeting", "environment: bundle"):
        own.client.start("b", version(own, "", requires=["greeting"]))

    own.client.start("b", own.add(puppet()))
    assert "warnings" not in own.client.backend("b")["facts"]
    other = bundles.write(puppet(), {"requirements.txt": "numpy==1.0\nmsgspec\n-e .\n"})
    switched = own.cli("switch", "b", other)
    status = own.client.backend("b")
    (warning,) = status["facts"]["warnings"]
    assert "requirements.txt names numpy==1.0, but version " in warning
    assert "`environment: bundle`" in warning
    assert warning in status["rollout"]["replay"]["warnings"]
    assert switched.stderr.count("numpy==1.0") == 1
    assert environments(own) == index.requests == []


def test_a_server_may_forbid_builds_or_have_its_own_environment_of_that_name(launch, version, puppet):
    forbidding = launch(MODELBAY_BUILD_ENVIRONMENTS="false")
    for lazy in (False, True):
        with refused("invalid_input", "build_environments: false"):
            forbidding.client.start("b", version(forbidding, "greeting"), environment="bundle", lazy=lazy)

    named = json.dumps({"bundle": sys.executable})
    naming = launch(folder="naming", MODELBAY_ENVIRONMENTS=named)
    naming.client.start("b", naming.add(puppet()), environment="bundle")
    assert environments(naming) == []


def test_a_sealed_bundles_requirements_are_neither_built_nor_quoted(launch, puppet, tmp_path):
    identity = tmp_path / "identity.txt"
    key = run("keygen", "--identity", identity).stdout.strip()
    server = launch("--identity", identity)
    plain = server.add(bundles.write(puppet(), {"requirements.txt": "secret-sauce"}))
    server.client.export_model(plain, tmp_path / "m.age", encrypt_to=key)
    sealed = server.add(tmp_path / "m.age", "sealed")
    with refused("invalid_input", "sealed"):
        server.client.start("b", sealed, environment="bundle")
    assert "secret-sauce" not in json.dumps(server.client.start("b", sealed))
