import pytest
from stand_in import GXX, ON_CPU, ON_CUDA, logged_compile, write_program, write_sources

from vcollect import _backend
from vcollect._build import MissingToolError, check_tools, sources
from vcollect._build.nvrtc import Nvrtc


@pytest.fixture
def cache_folder(tmp_path):
    return tmp_path / "the $cache [1]"


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, cache_folder):
    """Start as a new process would, with an empty cache. Its name is awkward, so every test covers that."""
    monkeypatch.setenv("VCOLLECT_CACHE_DIR", str(cache_folder))
    for variable in ("CXX", "MAX_JOBS", "VCOLLECT_BACKEND", "VCOLLECT_TRUST_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    _backend.forget()
    yield
    _backend.forget()


@pytest.fixture
def source_folder(monkeypatch, tmp_path):
    """Stand-in sources, in the place of kernels/."""
    write_sources(folder := tmp_path / "the sources")
    monkeypatch.setattr(sources, "source_folder", lambda: folder)
    return folder


@pytest.fixture
def needs_nvrtc():
    try:
        check_tools(ON_CUDA.target)
    except MissingToolError as error:
        pytest.skip(str(error))


@pytest.fixture
def cpu(source_folder):
    if not GXX:
        pytest.skip("needs g++")
    return ON_CPU


@pytest.fixture
def cuda(source_folder, needs_nvrtc):
    return ON_CUDA


@pytest.fixture(params=["cpu", "cuda"])
def kind(request):
    """Stand-in units for the C++ compiler, and for NVRTC. Neither needs a GPU."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def compilation_log(tmp_path):
    (log := tmp_path / "compilations").touch()
    return log


@pytest.fixture
def compilations(tmp_path, monkeypatch, compilation_log):
    """Make g++ and NVRTC keep a log, and give a function that counts the units that they have compiled."""
    body = f'case "$*" in *-shared*) echo >> "{compilation_log}";; esac\nexec "{GXX}" "$@"'
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "my tools" / "c++", body)))
    monkeypatch.setattr(Nvrtc, "compile", logged_compile(compilation_log))
    return lambda: len(compilation_log.read_text())
