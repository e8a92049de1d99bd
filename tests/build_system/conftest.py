import pytest
from stand_in import GXX, forget, write_program, write_sources

from vcollect._backend import build, selection


@pytest.fixture
def cache_folder(tmp_path):
    return tmp_path / "the $cache [1]"


@pytest.fixture
def source_folder(tmp_path):
    return tmp_path / "the sources"


@pytest.fixture(autouse=True)
def stand_in_build(monkeypatch, cache_folder, source_folder):
    """Build stand-in sources into an empty cache. Both have awkward names, so every test covers those."""
    if not GXX:
        pytest.skip("needs g++")
    write_sources(source_folder)
    monkeypatch.setattr(build, "source_folder", lambda: source_folder)
    monkeypatch.setenv("VCOLLECT_CACHE_DIR", str(cache_folder))
    monkeypatch.setattr(selection, "_fell_back", set())
    for variable in ("CXX", "CUDAHOSTCXX", "VCOLLECT_BACKEND", "VCOLLECT_TRUST_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    forget()
    yield
    forget()


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Set CXX to a g++ that keeps a log, and give a function that counts the libraries it has compiled."""
    log = tmp_path / "compilations"
    log.touch()
    body = f'case "$*" in *VC_KERNEL*) echo >> "{log}";; esac\nexec "{GXX}" "$@"'
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "my tools" / "c++", body)))
    return lambda: len(log.read_text())
