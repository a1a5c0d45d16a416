import pytest
from packaging.requirements import Requirement

from backends.environments import checking, needs, requirements
from backends.plugins.catalog import Catalog
from modelbay import Bundle, Runtime
from tests import bundles

CLEAN = "numpy==1.26.4\nscikit-learn>=1.5\n"


def bundle(folder, files):
    return Bundle(path=bundles.write(folder, files), files=sorted(files), options={})


def read(folder, text, **files):
    return requirements.read(bundle(folder, {"requirements.txt": text, **files}))


def named(found):
    return [str(requirement) for requirement, _ in found.named]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        f"# für das Modell\n{CLEAN}".encode("cp1252"),
        b"\n  numpy == 1.26.4  # pinned\n\n\tscikit-learn>=1.5",
        b"numpy==1.26.4 \\\r\n    --hash=sha256:00 \\\r\n    --hash=sha256:11\r\nscikit-learn>=1.5\r\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, content):
    found = read(tmp_path, content)
    assert named(found) == CLEAN.split()
    assert found.problems == found.sources == []


def test_hashes_stay_with_their_package(tmp_path):
    assert read(tmp_path, "a==1 \\\n  --hash=sha256:00").named[0][1] == "a==1 --hash=sha256:00"


def test_what_pip_freeze_says_of_modelbay_and_of_other_machines_is_no_obstacle(tmp_path):
    lines = ["modelbay @ file:///tmp/modelbay.whl", "-e git+https://example.test/m@1#egg=modelbay"]
    lines += ["--require-hashes", 'w @ file:///C:/w.whl ; os_name == "nt"']
    found = read(tmp_path, "\n".join(lines))
    assert found.problems == found.sources == []


def test_a_url_in_requires_is_a_source_too(tmp_path):
    requires = ["a @ https://example.test/a.whl", "b>1", "c @ file:///elsewhere/c.whl"]
    found = requirements.read(bundle(tmp_path, {}), requires)
    assert (found.sources, named(found)) == (requires[:1], ["b>1"])
    assert found.problems[0].startswith(f'model.yaml: "{requires[2]}" names a path outside')


def test_a_line_too_long_for_a_file_name_is_only_a_problem(tmp_path):
    assert "neither a requirement" in read(tmp_path, "a b" * 200).problems[0]


def test_includes_are_followed_once_and_from_their_own_folder(tmp_path):
    more = {"more/base.txt": "b\n-c limits.txt\n-r ../requirements.txt", "more/limits.txt": "c<2"}
    found = read(tmp_path, "a\n--requirement=more/base.txt", **more)
    assert (named(found), found.constraints, found.problems) == (["a", "b"], ["c<2"], [])


def test_indexes_urls_and_the_bundles_wheels_are_sources(tmp_path):
    lines = ["--extra-index-url https://example.test/simple", "x @ git+https://example.test/x@v1#egg=x"]
    lines += ["a-1-py3-none-any.whl", "b[more] @ file:lib/b-1.tar.gz", "--find-links wheels"]
    archives = ["a-1-py3-none-any.whl", "lib/b-1.tar.gz", "wheels/c-1-py3-none-any.whl"]
    found = read(tmp_path, "\n".join(lines), **dict.fromkeys([*archives, "other/d.whl"], ""))
    assert (found.sources, found.files, found.named, found.problems) == (lines, set(archives), [], [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("numpy @ file:///croot/numpy/work", "outside the bundle"),
        ("-e .", "names a folder"),
        ('six; python_version ~= "abc"', "marker that cannot be evaluated"),
        ("-r ../elsewhere.txt", "not in the bundle"),
        ("-f wheels", "no folder of the bundle"),
        ("numpy=1.26=py311", "neither a requirement"),
        ("./gone-1-py3-none-any.whl", "nor a wheel in the bundle"),
    ],
)
def test_a_line_that_cannot_be_installed_is_quoted_with_the_cause(tmp_path, line, cause):
    found = read(tmp_path, f"{line}\nsix")
    (problem,) = found.problems
    assert problem.startswith(f'requirements.txt: "{line}" ')
    assert cause in problem
    assert named(found) == ["six"]


def test_only_real_differences_from_this_python_are_reported(tmp_path):
    def mismatch(text):
        return checking.mismatch(bundles.write(tmp_path, {"requirements.txt": text}), ["requirements.txt"])

    assert mismatch("msgspec>=0.1\nxgboost\nmlflow\nmodelbay==0\nabsent; python_version < '3'") is None
    assert "names msgspec<0.1, but version " in mismatch("msgspec<0.1")
    many = mismatch("\n".join(f"absent{number}" for number in range(8)))
    assert "absent4, but it is not installed; and 3 more differ" in many


def needed_by(tmp_path, packages, *own):
    class Example(Runtime):
        load = None

        def requirements(self, bundle):
            return packages

    return needs.needs(Example(), bundle(tmp_path, {}), [*map(Requirement, own)])


def test_an_extra_of_modelbay_stands_for_its_packages_and_not_for_the_servers(tmp_path):
    names = {Requirement(each).name for each in needed_by(tmp_path, ["modelbay[onnx]"], "modelbay[mlflow]")}
    assert {"onnxruntime", "tokenizers", "mlflow-skinny", "msgspec"} <= names
    assert not names & {"modelbay", "flask", "pydantic", "torch"}


def test_onnx_runtime_for_gpus_keeps_the_cuda_libraries_that_this_python_has(tmp_path, monkeypatch):
    def pretend(name, *lines):
        metadata = "\n".join(["Metadata-Version: 2.1", f"Name: {name}", "Version: 1", *lines])
        bundles.write(tmp_path, {f"{name.replace('-', '_')}-1.dist-info/METADATA": metadata})

    extras = [f'Requires-Dist: stand-in-{extra}; extra == "{extra}"' for extra in ("cuda", "cudnn")]
    pretend("onnxruntime-gpu", *extras)
    pretend("stand-in-cudnn")
    monkeypatch.syspath_prepend(tmp_path)
    assert "onnxruntime-gpu[cudnn]" in needed_by(tmp_path, ["onnxruntime"], "onnxruntime-gpu")


@pytest.mark.parametrize(
    ("impl", "files", "old"),
    [
        ("onnx", {}, "onnxruntime==1.17.3"),
        ("onnx", {"tokenizer.json": "{}"}, "tokenizers==0.19.1"),
        ("tensorflow", {}, "tensorflow==2.15.0"),
        ("mlflow", {}, "mlflow==2.8.1"),
        ("transformers", {"config.json": "{}"}, "transformers==5.17.0"),
        ("transformers", {"config.json": "{}"}, "peft==0.19.0"),
    ],
)
def test_a_runtime_allows_the_older_library_that_a_model_comes_with(tmp_path, impl, files, old):
    needed = needed_by(tmp_path, Catalog().runtime(impl).requirements(bundle(tmp_path, files)), old)
    name, version = old.split("==")
    (requirement,) = [each for each in map(Requirement, needed) if each.name.startswith(name)]
    assert requirement.name == name
    assert version in requirement.specifier


def test_one_build_of_a_library_is_chosen_the_bundles_or_else_the_installed_one(tmp_path):
    assert "onnxruntime-gpu>=1" in needed_by(tmp_path, ["onnxruntime>=1"], "onnxruntime-gpu==1.20")
    boosting = Catalog().runtime("xgboost").requirements(bundle(tmp_path, {}))
    assert [each for each in needed_by(tmp_path, boosting, "xgboost==2.1.4") if "xgboost-cpu" in each] == []
    assert "mlflow-skinny>=2" in needed_by(tmp_path, ["mlflow>=2"])
