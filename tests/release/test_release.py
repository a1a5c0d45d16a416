"""Whatever was released keeps working."""

from tests.release import surface


def test_the_released_surface_is_all_there(tmp_path):
    broken = surface.breaks(surface.released(), surface.read(tmp_path))
    assert not broken, "\n".join(broken)


def test_only_a_new_thing_may_require_more():
    old = {"python A: exists", "python A.f: exists", "python A.f.x: argument 1", "python A.f.x: required"}
    assert surface.breaks(old, old | {"python A.g: exists", "python A.g.y: required"}) == []
    assert surface.breaks(old, old - {"python A.f.x: required"}) == []
    assert surface.breaks(old, old - {"python A.f.x: argument 1"}) == ["gone: python A.f.x: argument 1"]
    for line in ("python A.f.y: required", "python A.g: required"):
        assert surface.breaks(old, old | {line}) == [f"new: {line}"]
