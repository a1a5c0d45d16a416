"""The file that `apply` reads, and the steps that it works out, without a server."""

import pytest

from serving.access.callers import Caller
from serving.cli.apply.plan import ServerState, disagreements, plan_server
from serving.cli.apply.targets import Source, Target
from settings.apply_file import WantedBackend, read_apply_file
from settings.backend import BackendSettings
from settings.checking import SettingsError
from settings.policy import Policy


def digest(content):
    return "sha256:" + content * 64


def version(label, content, **more):
    described = {"name": "m", "version": label, "digest": digest(content), "threshold": None}
    return described | {"implhash": "hash", "legacy_implhash": None} | more


ONE, TWO = version("1", "a"), version("2", "b")


def status(id, model=ONE, state="Running", rollout="none", candidate=None, **given):
    return {
        "id": id,
        "state": state,
        "ready": state == "Running",
        "model": model,
        "candidate": candidate,
        "previous": None,
        "rollout": {"status": rollout, "reason": "m:2 (switch)"},
        "settings": BackendSettings.parse(given).model_dump(),
        "given_settings": given,
        "policy": Policy().model_dump(),
    }


def plan(wanted, statuses=(), *, sources=None, versions=(ONE, TWO), caller=None, prune=False):
    backends = [
        WantedBackend.parse({"id": id} | (keys if "source" in keys else {"model": "m:1"} | keys))
        for id, keys in wanted.items()
    ]
    server = ServerState({status["id"]: status for status in statuses}, versions, caller)
    return plan_server(backends, sources or {}, server, prune=prune)


def steps(*arguments, **more):
    made = plan(*arguments, **more)
    assert made.problems == []
    return [(step.action, step.backend, step.changes) for step in made.steps]


def test_backends_are_started_switched_and_changed_and_stopped_only_by_prune():
    wanted = {"new": {"workers": 2}, "old": {"model": "m"}, "tuned": {"timeout": 9}, "same": {"lazy": True}}
    running = [
        status("extra"),
        status("old", workers=2),
        status("tuned", threads=2),
        status("same", lazy=True),
    ]
    expected = [
        ("start", "new", {"workers": 2}),
        ("switch", "old", {"workers": None}),
        ("change", "tuned", {"threads": None, "timeout": 9}),
    ]
    assert steps(wanted, running) == expected
    assert steps(wanted, running, prune=True) == [*expected, ("stop", "extra", {})]


def test_a_versions_own_default_is_no_difference():
    running = status("b")
    running["settings"]["workers"] = 4
    assert steps({"b": {}}, [running]) == []


@pytest.mark.parametrize("value", [True, 1.0])
def test_an_option_of_another_json_type_is_a_difference_and_the_order_of_keys_is_none(value):
    running = [status("b", options={"a": [1], "b": 2})]
    assert steps({"b": {"options": {"b": 2, "a": [1]}}}, running) == []
    [(action, _, changes)] = steps({"b": {"options": {"a": [value], "b": 2}}}, running)
    assert (action, type(changes["options"]["a"][0])) == ("change", type(value))


def test_an_older_servers_settings_are_compared_with_the_defaults():
    running = status("b", threads=2, timeout=9, max_queue=4096)
    del running["given_settings"], running["policy"]
    assert steps({"b": {"workers": 1, "timeout": 9}}, [running]) == [("change", "b", {"threads": None})]


def test_a_source_is_imported_once_and_only_if_the_server_lacks_it():
    wanted = {"x": {"source": "m"}, "y": {"source": "m"}, "latest": {"model": "m"}}
    new = dict.fromkeys("xy", Source("m", digest("c"), "m"))
    made = plan(wanted, sources=new)
    assert [step.action for step in made.steps] == ["import", "start", "start", "start"]
    assert made.targets["latest"].digest == digest("c")
    twins = [ONE, version("2", "a")]
    stored = {"x": Source("m", digest("a"), "m", distro={"threshold": 0.5})}
    made = plan({"x": {"source": "m"}}, [status("x")], sources=stored, versions=twins)
    assert made.steps == []
    assert "keeps its threshold" in made.notes[0]


def test_a_digest_chooses_among_a_names_versions():
    assert plan({"b": {"model": "m", "digest": digest("a")}}).targets["b"].ref == "m:1"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": "other"}, "has no model other"),
        ({"model": "m:3"}, "its latest are m:1, m:2"),
        ({"digest": digest("b")}, "m:1 has the digest"),
        ({"source": "m"}, "versions never change"),
    ],
)
def test_a_version_that_cannot_be_had_is_a_problem(keys, words):
    sources = {"b": Source("m", digest("c"), "m", "1")} if "source" in keys else {}
    [problem] = plan({"b": keys}, sources=sources).problems
    assert words in problem


def test_a_name_must_mean_the_same_content_on_every_server():
    first, renumbered, other = (
        Target(digest("a"), "m:1"),
        Target(digest("a"), "m:7"),
        Target(digest("b"), "m:1"),
    )
    assert disagreements({"x": {"b": first}, "y": {"b": renumbered}, "down": {}}) == []
    assert "differs between the servers" in disagreements({"x": {"b": first}, "y": {"b": other}})[0]


def test_an_alias_moves_only_once_its_new_backend_runs():
    wanted = {"new": {"aliases": ["chat"]}, "old": {"model": "m:2"}}
    assert steps(wanted, [status("old", aliases=["chat"])]) == [
        ("start", "new", {}),
        ("switch", "old", {}),
        ("change", "old", {"aliases": None}),
        ("change", "new", {"aliases": ["chat"]}),
    ]


def test_a_name_of_an_undeclared_backend_needs_prune():
    wanted, running = {"new": {"aliases": ["old", "chat"]}}, [status("old", aliases=["chat"])]
    assert 'the name "chat" belongs to "old"' in plan(wanted, running).problems[0]
    assert [step[:2] for step in steps(wanted, running, prune=True)] == [
        ("start", "new"),
        ("stop", "old"),
        ("change", "new"),
    ]


def test_an_alias_that_becomes_an_id_is_given_up_first():
    assert steps({"chat": {}, "old": {"aliases": ["a"]}}, [status("old", aliases=["chat", "a"])]) == [
        ("change", "old", {"aliases": ["a"]}),
        ("start", "chat", {}),
    ]


def test_the_policy_is_set_before_the_switch_that_it_judges():
    keys = {"model": "m:2", "policy": {"probation": 5, "max_failures": 5}}
    assert steps({"b": keys}, [status("b")]) == [("policy", "b", {"probation": 5}), ("switch", "b", {})]


def test_the_policy_judges_the_repair_of_a_backend_that_has_run():
    wanted, failed = {"b": {"model": "m:2", "policy": {"min_score": 0.9}}}, status("b", state="Error")
    assert [step[0] for step in steps(wanted, [failed | {"evaluation": {"rows": 5}}])] == ["policy", "switch"]
    assert [step[0] for step in steps(wanted, [failed])] == ["switch", "policy"]


def test_a_change_does_not_inherit_the_strategy_of_an_earlier_switch():
    assert [step.strategy for step in plan({"b": {"workers": 2}}, [status("b")]).steps] == ["overlap"]


def test_the_strategy_replace_and_a_probation_are_a_problem_together():
    keys, guarded = {"model": "m:2", "strategy": "replace"}, status("b") | {"policy": {"probation": 5}}
    assert "use overlap" in plan({"b": keys | {"policy": {"probation": 5}}}, [status("b")]).problems[0]
    assert "use overlap" in plan({"b": keys}, [guarded]).problems[0]
    assert plan({"b": keys | {"policy": {"probation": 0}}}, [guarded]).problems == []
    assert plan({"b": {"workers": 2, "strategy": "replace"}}, [guarded]).problems == []


def test_a_bare_name_means_the_source_that_is_imported_last():
    first, last = Source("x", digest("c"), "m"), Source("y", digest("d"), "m")
    wanted = {"x": {"source": "x"}, "y": {"source": "y"}, "z": {"source": "x"}, "bare": {"model": "m"}}
    assert plan(wanted, sources={"x": first, "y": last, "z": first}).targets["bare"].digest == last.digest


def test_a_backend_in_error_is_loaded_again_and_a_probation_is_waited_for():
    running = [status("x", state="Error"), status("y", None, "Error"), status("z", rollout="probation")]
    assert [step[0] for step in steps({"x": {}, "y": {}, "z": {}}, running)] == ["restart", "switch", "wait"]


def test_a_trial_or_an_operation_is_never_overridden():
    canary = status("b", rollout="canary", candidate=TWO)
    assert plan({"b": {}}, [canary]).notes == ["b: its canary of m:2 is left running"]
    assert "m:2 is in a canary" in plan({"b": {"model": "m:2"}}, [canary]).problems[0]
    assert "in a probation" in plan({"b": {"workers": 2}}, [status("b", rollout="probation")]).problems[0]
    for busy in (
        status("b", rollout="in_progress"),
        status("b", state="Loading"),
        status("b", state="Exiting"),
    ):
        assert "it is busy" in plan({"b": {}}, [busy]).problems[0]


def test_what_the_key_may_not_do_is_a_problem():
    wanted = {"ours": {"policy": {"probation": 1}, "aliases": ["far"]}, "theirs": {}}
    assert plan(
        wanted, [status("ours-2")], caller=Caller("ci", "deploy", ["ours*"]), prune=True
    ).problems == [
        'the key "ci" is for the backends ours*, and not for "theirs"',
        'the key "ci" is for the backends ours*, and not for "far"',
        'setting the policy of "ours" needs the role admin, and the key "ci" has deploy',
        'stopping "ours-2" needs the role admin, and the key "ci" has deploy',
    ]
    assert "needs the role deploy" in plan({"b": {}}, caller=Caller("viewer", "read")).problems[0]


def test_a_settings_file_is_read_with_its_paths_relative_to_it(tmp_path):
    (tmp_path / "a.yaml").write_text("port: 1\nservers: [host:80/]\nbackends: [{id: no, source: models/a}]")
    content, ignored = read_apply_file(tmp_path / "a.yaml")
    assert (content.backends[0].id, content.backends[0].source) == ("no", str(tmp_path / "models/a"))
    assert (content.servers[0].url, ignored) == ("http://host:80", ["port"])


BACKEND = "backends: [{id: b, model: m}]\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "declares no backend"),
        ("backends: []", "declares no backend"),
        ("backend: [{id: b, model: m}]", 'did you mean "backends"'),
        ("backends: {id: b, model: m}", "must be a list"),
        ("backends: [{id: b, model: m, worker: 2}]", 'did you mean "workers"'),
        ("backends: [{id: b, model: m, force: true}]", 'unknown key "force"'),
        ("backends: [{id: b, model: m, digest: abc}]", "64 hexadecimal"),
        ("backends: [{id: b, model: m, policy: {min_score: null}}]", "min_score=default"),
        ("backends: [{id: b, model: m}, {id: b, model: m}]", "declared twice"),
        ("backends: [{id: b, model: m, aliases: [c]}, {id: c, model: m}]", "would name both"),
        (BACKEND + "servers:", "must be a list"),
        (BACKEND + "servers: [a, 'http://a/']", "listed twice"),
        (BACKEND + "servers: ['']", "give a server's address"),
        (BACKEND + "servers: [{url: a, token: secret}]", "keep the token out"),
        (BACKEND + "servers: [{url: a, token_variable: mbk_secret}]", "in capitals"),
        (BACKEND + "servers: [{url: a, token_variable: HOME}]", "ending in _TOKEN"),
        (BACKEND + "servers: ['https://me:secret@a']", "keep passwords out"),
    ],
)
def test_a_mistake_in_the_file_is_named_without_its_secrets(tmp_path, text, words):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(SettingsError, match=words) as refusal:
        read_apply_file(tmp_path / "a.yaml")
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")
