import pytest
from support import save_folder

from specforce.bench import runs


@pytest.fixture
def workplace(model, tmp_path, monkeypatch):
    """Work in a new folder that holds the tiny model as `wan`."""
    monkeypatch.chdir(tmp_path)
    save_folder(model, tmp_path / "wan")


@pytest.fixture
def change_plain(monkeypatch):
    """Return a function that installs a hook, which each chunk of the plain sampler then goes through."""
    start = runs.Run.start

    def install(change):
        def changed(run):
            return ((change(latents) if run.plain else latents, depths) for latents, depths in start(run))

        monkeypatch.setattr(runs.Run, "start", changed)

    return install
