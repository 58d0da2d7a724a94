import runpy
import site

from tecajax.methods.source_files import find_source_files


def test_package_installed_as_a_symbolic_link_is_not_followed(tmp_path, monkeypatch):
    for name in ("store/library", "site"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "store/library/__init__.py").touch()
    (tmp_path / "site/library").symlink_to(tmp_path / "store/library")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path / "site")])
    path = tmp_path / "method.py"
    path.write_text("def build_method():\n    import library\n")
    assert find_source_files(runpy.run_path(str(path))["build_method"]) == {path.resolve()}
