from pathlib import Path

import pytest

from backends.messages import MediaLimits
from serving.api.app import ROUTES
from serving.api.manage import console
from settings.backend import BackendSettings
from settings.checking import SettingsError
from settings.loading import load_settings
from settings.server import ServerSettings

FLAGS = ("public_metrics", "build_environments")


@pytest.fixture
def load(tmp_path):
    def read(content=b"", environ=None, **flags):
        (tmp_path / "modelbay.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(tmp_path / "modelbay.yaml", environ or {}, flags)

    return read


def test_flags_beat_variables_which_beat_the_file(load):
    file, variables = (
        "port: 1\nmax_requests: 1\nmax_json_depth: 5",
        {"MODELBAY_PORT": "2", "MODELBAY_MAX_REQUESTS": "2"},
    )
    settings = load(file, variables, port=3, host=None)
    assert (settings.port, settings.max_requests, settings.max_json_depth, settings.host) == (
        3,
        2,
        5,
        "127.0.0.1",
    )


def test_where_the_storage_folder_is(load, tmp_path):
    assert load("storage: data").storage == tmp_path / "data"
    assert load(environ={"AISRV_STORAGE": "/a"}).storage == Path("/a")
    assert load(environ={"AISRV_STORAGE": "/a", "MODELBAY_STORAGE": "/b"}).storage == Path("/b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_its_writer_meant(load, encoding):
    text = "token: 0123\r\nmax_body_size: 2MiB\r\nbackends:\r\n- {id: no, model: 'm:1.10', timeout: 1e3}\r\n"
    settings = load(text.encode(encoding))
    assert (settings.token, settings.max_body_size) == ("0123", 2 << 20)
    assert (settings.backends[0].id, settings.backends[0].given()) == ("no", {"timeout": 1000})


@pytest.mark.parametrize("key", [key for key in ServerSettings.model_fields if key not in FLAGS])
def test_only_a_flag_takes_true(load, key):
    with pytest.raises(SettingsError, match=key):
        load(**{key: True})


def test_numbers_may_be_quoted(load):
    settings = load("backends: [{id: a, model: m, workers: '2', cpus: '0.5', resources: {ssd: '1'}}]")
    assert settings.backends[0].given() == {"workers": 2, "cpus": 0.5, "resources": {"ssd": 1}}


def test_kubernetes_service_links_are_not_settings(load):
    links = {
        "MODELBAY_PORT": "tcp://10.0.0.1:80",
        "MODELBAY_SERVICE_HOST": "10.0.0.1",
        "MODELBAY_PORT_80_TCP": "x",
    }
    assert load(environ=links).port == 8080


@pytest.mark.parametrize(
    ("content", "environ", "cause"),
    [
        ("prot: 1", {}, 'did you mean "port"'),
        ("", {"MODELBAY_PROT": "1"}, 'did you mean "MODELBAY_PORT"'),
        ("port: 1\nport: 2", {}, "line 2"),
        ("port: many", {}, "port: "),
        ("max_image_pixels: 0", {}, "max_image_pixels: "),
        ("max_image_pixels: yes", {}, "max_image_pixels: give a number"),
        ("", {"MODELBAY_MAX_AUDIO_SECONDS": "inf"}, "max_audio_seconds: "),
        ("- a", {}, "key: value"),
        ("port: [", {}, "not valid YAML"),
        ("host: 0.0.0.0", {}, "needs a token"),
        ("predict_token: a", {}, "admin token"),
        ("backends: [{id: a, model: m, lasy: true}]", {}, 'unknown key "lasy"'),
        ("backends: [{id: a, model: m, memory_limit: 0.5}]", {}, "such as 8GiB"),
        ("backends: [{id: a, model: m, idle_timeout: yes}]", {}, "idle_timeout"),
        ("", {"MODELBAY_ENVIRONMENTS": "{a"}, "MODELBAY_ENVIRONMENTS is not valid YAML"),
        ("backends: [{id: a, model: m, workers: yes}]", {}, "workers"),
        ("backends: [{id: a, model: m, resources: {ssd: yes}}]", {}, "ssd.*true is not"),
        ("backends: [{id: a}]", {}, 'either "model"'),
        ("backends: [{id: a, model: m}, {id: a, model: n}]", {}, "twice"),
        ("backends: [{id: a, model: m, timeout: 5, worker_timeout: 5}]", {}, "shorter than timeout"),
    ],
)
def test_a_mistake_is_named(load, content, environ, cause):
    with pytest.raises(SettingsError, match=cause):
        load(content, environ)


def test_the_server_and_the_workers_have_the_same_default_media_limits(load):
    settings = load()
    assert (settings.max_image_pixels, settings.max_audio_seconds) == (210_000_000, 4 * 3600)
    assert (settings.max_video_seconds, settings.max_video_frames) == (3600, 256)
    assert MediaLimits() == MediaLimits(210_000_000, 4 * 3600, 3600, 256)


def test_worker_timeout_follows_timeout():
    assert [BackendSettings().changed(each).stall_limit for each in ({}, {"timeout": 400})] == [45, 150]


@pytest.mark.parametrize(
    ("typed", "meant"), [("ml/", "/ml"), ("/a/b.c/", "/a/b.c"), ("/", ""), ("/api/ml", "/api/ml")]
)
def test_a_path_prefix_may_be_written_with_or_without_its_slashes(load, typed, meant):
    assert load(path_prefix=typed).path_prefix == meant


def test_a_path_prefix_cannot_hide_a_route_or_leave_the_host(load):
    paths = [route.path.split("/") for route in (*ROUTES, *console.routes) if route.path != "/"]
    starts = {"/".join(parts[:end]) for parts in paths for end in range(2, len(parts) + 1)}
    # These were valid before the routes came.
    for released in ("/decide", "/decide/shared", "/invocations", "/ping", "/predictions"):
        starts.remove(released)
        assert load(path_prefix=released).path_prefix == released
    for prefix in (*starts, "/openapi.json", "/a//b", "/..", "http://host/a", "/a b", "/a\r\nb"):
        with pytest.raises(SettingsError, match="path_prefix"):
            load(path_prefix=prefix)


def test_a_source_under_an_unknown_users_home_stays_a_path(tmp_path):
    (file := tmp_path / "settings.yaml").write_text("backends: [{id: a, source: ~nosuchuser/a}]")
    assert load_settings(file, {}, {}).backends[0].source == str(tmp_path / "~nosuchuser/a")
