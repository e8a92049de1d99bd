"""The `ranks` mark and `--real-ranks`, as another project sees them. One session answers many questions."""

import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from real_ranks import ROOT, run_launcher

PRELUDE = """
import os, pathlib, warnings, pytest, torch, torch.distributed as dist

def note(name):
    pathlib.Path(f"{name}.{dist.get_rank()}.pid").write_text(str(os.getpid()))
"""

BOTH = """
DRAWN, SEEN = torch.randn(3), []
pytestmark = pytest.mark.ranks(2)

@pytest.fixture
def ones(monkeypatch):
    monkeypatch.setenv("FROM_FIXTURE", "yes")
    return torch.ones(2)

@pytest.fixture
def absent():
    pytest.skip("no such thing")

@pytest.mark.parametrize("scale", [1, 3])
def test_fixtures(ones, scale, tmp_path, request):
    note("first")
    dist.all_reduce(ones.mul_(scale))
    assert ones.tolist() == [2 * scale] * 2
    assert os.environ["FROM_FIXTURE"] == "yes" and request.node.name.startswith("test_fixtures")
    (tmp_path / os.environ["RANK"]).touch()
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]
    os.environ["LEFT_OVER"] = "yes"
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.manual_seed(dist.get_rank())

def test_skip_on_all():
    pytest.skip("not today")

def test_skip_in_fixture(absent):
    assert False

class TestInAClass:
    def test_starts_afresh(self):
        note("later")
        assert "LEFT_OVER" not in os.environ and torch.is_grad_enabled()
        mine = DRAWN + torch.randn(3)
        theirs = mine.clone()
        dist.broadcast(theirs, 0)
        assert mine.dtype == torch.float32 and mine.equal(theirs)

    @pytest.mark.skip(reason="by a mark")
    def test_never_reaches_the_ranks(self):
        assert False

@pytest.mark.ranks(2)
@pytest.mark.ranks(1, 2)
def test_stacked(request):
    assert request.node.name == f"test_stacked[{dist.get_world_size()}ranks]"

def test_returns():
    return False if dist.get_rank() == 1 else None

def test_warns():
    class Unheard(UserWarning):
        pass
    warnings.warn("from all ranks", FutureWarning)
    if dist.get_rank() == 1:
        warnings.warn("from one rank", Unheard)

@pytest.mark.filterwarnings("ignore:hushed", "error:raised")
def test_filters():
    warnings.warn("hushed")
    with pytest.raises(UserWarning):
        warnings.warn("raised")

def test_vcollect_warns():
    from vcollect._warnings import ShardingWarning, warn_once
    with warnings.catch_warnings(record=True) as caught:
        warn_once("caught by the body", ShardingWarning)
    pathlib.Path(f"caught.{dist.get_rank()}").write_text(str(len(caught)))
    for _ in range(2):
        warn_once("left to pytest", ShardingWarning)

@pytest.fixture
def logged(request):
    def log(event):
        with open(f"{request.node.originalname}.log", "a") as file:
            print(event, dist.get_rank() if dist.is_initialized() else "outside", file=file)
    log("setup")
    yield
    log("teardown")

class TestSharing:
    def test_state(self, logged):
        SEEN.append(dist.get_rank())
        vars(self).setdefault("seen", []).append(dist.get_rank())
        dist.barrier()
        pathlib.Path(f"seen.{dist.get_rank()}").write_text(f"{sorted(SEEN)} {sorted(self.seen)}")

def test_skip_on_one(logged):
    note("skipper")
    if dist.get_rank() == 1:
        pytest.skip("only here")
    dist.barrier()

def test_one_rank_fails():
    note("failer")
    print("said by", dist.get_rank())
    assert dist.get_rank() + 40 == 40
    dist.barrier()

@pytest.mark.parametrize("leave", ["skip", "xfail"])
def test_fails_beside(leave):
    if dist.get_rank() == 0:
        getattr(pytest, leave)("only rank 1 checks")
    assert dist.get_rank() + 50 == 50

@pytest.mark.xfail(raises=AssertionError, reason="known", strict=True)
def test_xfail():
    note("after")
    assert dist.get_rank() == 0

@pytest.mark.xfail(strict=True)
def test_xpass():
    note("last")

def test_one_rank_returns_early():
    if dist.get_rank() == 0:
        dist.barrier()

def test_mismatch():
    dist.all_reduce(torch.ones(1 + dist.get_rank()))

@pytest.mark.ranks(1)
def test_xfail_in_the_body():
    pytest.xfail("later")
"""

REAL_ONLY = """
@pytest.mark.ranks(1)
def test_seeded(tmp_path):
    assert torch.randn(3).equal(torch.randn(3, generator=torch.Generator().manual_seed(0)))
    assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    pathlib.Path("tmp_path").write_text(str(tmp_path))

@pytest.mark.ranks(1)
def test_dies():
    print("last words")
    os._exit(7)

@pytest.mark.ranks(2, timeout=1)
def test_hangs_outside_a_collective():
    if dist.get_rank() == 0:
        __import__("time").sleep(600)

def test_catches_a_fault():
    note("catcher")
    with pytest.raises(RuntimeError, match="disagree on root"):
        dist.broadcast(torch.ones(1), dist.get_rank(), async_op=True).wait()

def test_follows_a_caught_fault():
    note("follower")
    dist.barrier()

@pytest.mark.ranks(3)
def test_keeps_the_group_alive():
    note("keeper")
    SEEN.append(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
"""

RECORD_EXIT_CODES_AND_TIMEOUTS = """
import pathlib
from pytest_vcollect._fork_server import ForkServer
from pytest_vcollect._processes import Processes

def end(self, pid, end=ForkServer.end):
    code = end(self, pid)
    pathlib.Path(f"{pid}.exit").write_text(str(code))
    return code

def run(self, item, following, timeout, run=Processes.run):
    pathlib.Path(f"{item.originalname}.timeout").write_text(str(timeout))
    return run(self, item, following, timeout)

ForkServer.end, Processes.run = end, run
"""

VIRTUAL_ONLY = """
import json, types, unittest
from unittest import mock

@pytest.fixture
def not_a_leaf():
    return torch.ones(1, requires_grad=True) * 2

def test_shares(not_a_leaf, capsys, caplog, tmp_path_factory, pytestconfig, record_property):
    pass

@pytest.mark.filterwarnings("error::vcollect.VirtualRankWarning")
def test_sharing_as_an_error(not_a_leaf):
    pass

@pytest.mark.ranks(2, device="cuda")
def test_device_changes_nothing():
    assert dist.get_backend() == "gloo"

def test_patches(monkeypatch, ones):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.setenv("FROM_FIXTURE", "no")
    monkeypatch.setattr(json, "dumps", None)
    monkeypatch.setitem(vars(json), "loads", None)
    dist.barrier()

@pytest.fixture
def outside():
    return dict(os.environ)

def test_patches_are_gone(outside):
    assert not {"LOCAL_RANK", "WORLD_SIZE", "FROM_FIXTURE"} & outside.keys()
    assert json.loads(json.dumps(1)) == 1

@pytest.mark.ranks(1, 3)
def test_sizes(request):
    assert request.node.name == f"test_sizes[{dist.get_world_size()}ranks]"

@pytest.fixture
def a_module():
    return json

def test_modules_are_not_copied(a_module):
    assert a_module is json

PATCHED = types.SimpleNamespace(by_mock="original", by_context="original")

def test_patches_around_a_collective(monkeypatch):
    with mock.patch.object(PATCHED, "by_mock", "patched"), monkeypatch.context() as patch:
        patch.setattr(PATCHED, "by_context", "patched")
        dist.barrier()
        if dist.get_rank() == 1:  # rank 0 leaves first
            dist.recv(torch.ones(1), 0)
    if dist.get_rank() == 0:
        dist.send(torch.ones(1), 1)

def test_those_patches_are_gone():
    assert PATCHED.by_mock == PATCHED.by_context == "original"

@pytest.fixture
def records_the_timeout(monkeypatch):
    from vcollect import virtual
    def run(*arguments, timeout, run=virtual.run):
        with open("timeouts", "a") as file:
            print(timeout, file=file)
        return run(*arguments, timeout=timeout)
    monkeypatch.setattr(virtual, "run", run)

@pytest.mark.ranks(1)
@pytest.mark.ranks(2, timeout=60)
def test_timeouts(records_the_timeout):
    pass

class TestCase(unittest.TestCase):
    def test_unittest(self):
        pass
"""


class Session:
    """Runs pytest on `source` in a project of its own, which has the plugin from the checkout."""

    def __init__(self, folder, source, *options, env=None):
        self.folder = folder
        (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers")
        (folder / "test_it.py").write_text(source)
        command = ["env", "-C", folder, sys.executable, "-m", "pytest", "--junitxml=out.xml", *options]
        result = run_launcher(command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **(env or {})})
        self.output = result.stdout + result.stderr
        assert (folder / "out.xml").exists(), self.output
        self._cases = {
            case.get("name"): case for case in ElementTree.parse(folder / "out.xml").iter("testcase")
        }

    def __getitem__(self, name):
        """How the test went: "passed", or the kind of outcome and its text."""
        for entry in self._cases[name]:
            return f"{entry.get('type', entry.tag)}: {entry.get('message')}\n{entry.text}"
        return "passed"

    def warnings(self, test):
        """What pytest's summary lists under a test."""
        summary = self.output.partition("warnings summary")[2].partition("-- Docs:")[0]
        return "".join(re.findall(rf"^test_it.py::{test}\[2ranks\]\n((?:  .*\n)+)", summary, re.MULTILINE))

    def names(self):
        """The tests, in the order in which they ran."""
        return list(self._cases)

    def lines(self, file):
        return sorted((self.folder / file).read_text().splitlines())

    def pids(self, name):
        return {int(path.read_text()) for path in self.folder.glob(f"{name}.*.pid")}


@pytest.fixture(scope="module")
def virtual(tmp_path_factory):
    source = PRELUDE + BOTH + VIRTUAL_ONLY
    return Session(tmp_path_factory.mktemp("virtual"), source, "-p", "pytest_vcollect")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    options = ["-p", "pytest_vcollect", "--real-ranks", "-p", "xdist.plugin", "-n", "1"]
    folder = tmp_path_factory.mktemp("real")
    (folder / "conftest.py").write_text(RECORD_EXIT_CODES_AND_TIMEOUTS)
    (folder / "test_unmarked.py").write_text("def test_unmarked(): pass")
    return Session(folder, PRELUDE + BOTH + REAL_ONLY, *options)


def check_what_both_kinds_share(session):
    for name in ("test_fixtures[1-2ranks]", "test_fixtures[3-2ranks]", "test_starts_afresh[2ranks]"):
        assert session[name] == "passed"
    assert session["test_skip_on_all[2ranks]"].startswith("pytest.skip: not today")
    assert "test_it.py:" in session["test_skip_on_all[2ranks]"]
    assert session["test_skip_on_one[2ranks]"].startswith("pytest.skip: only here")
    assert session["test_skip_in_fixture[2ranks]"].startswith("pytest.skip: no such thing")
    assert session["test_never_reaches_the_ranks[2ranks]"].startswith("pytest.skip: by a mark")
    assert session["test_xfail[2ranks]"].startswith("pytest.xfail: known")
    assert session["test_xfail_in_the_body[1ranks]"].startswith("pytest.xfail: later")
    assert session["test_xpass[2ranks]"].startswith("failure: [XPASS(strict)]")
    assert "assert (1 + 40) == 40" in session["test_one_rank_fails[2ranks]"]
    assert "Deadlock: no rank can continue" in session["test_one_rank_returns_early[2ranks]"]
    assert "rank 1: returned" in session["test_one_rank_returns_early[2ranks]"]
    assert re.search(
        r"rank 1: all_reduce\(shape=\[2\].* at .*test_it.py:\d+", session["test_mismatch[2ranks]"]
    )
    for leave in ("skip", "xfail"):
        assert session[f"test_fails_beside[{leave}-2ranks]"].startswith("failure: assert (1 + 50) == 50")


def test_on_virtual_ranks(virtual):
    check_what_both_kinds_share(virtual)
    assert virtual["test_sizes[1ranks]"] == virtual["test_sizes[3ranks]"] == "passed"
    assert len(virtual.pids("*")) == 1
    assert "raised on virtual rank 1 of 2" in virtual["test_one_rank_fails[2ranks]"]
    assert "_scheduler.py" not in virtual.output
    assert "raised on" not in virtual["test_skip_on_one[2ranks]"]
    assert virtual["test_device_changes_nothing[2ranks]"] == "passed"
    assert "not on unittest's" in virtual["test_unittest"]


@pytest.fixture(params=["virtual", "real"])
def session(request):
    return request.getfixturevalue(request.param)


def test_stacked_marks_all_run(session):
    assert session["test_stacked[1ranks]"] == session["test_stacked[2ranks]"] == "passed"


def test_a_returned_value_gets_pytests_warning(session):
    assert session["test_returns[2ranks]"] == "passed"
    assert session.warnings("test_returns").count("PytestReturnNotNoneWarning") == 1
    assert "returned <class 'bool'>" in session.warnings("test_returns")


def test_warnings_reach_the_summary_through_the_tests_filters(session):
    assert session.warnings("test_warns").count("FutureWarning: from all ranks") == 1
    assert re.search(r"test_it.py:\d+: .*Unheard: from one rank", session.warnings("test_warns"))
    assert session["test_filters[2ranks]"] == "passed"
    assert not session.warnings("test_filters")


def test_vcollects_warnings_are_listed_once(session):
    assert session.warnings("test_vcollect_warns").count("ShardingWarning: left to pytest") == 1


def test_only_one_virtual_rank_gets_a_warning_of_vcollect(virtual, real):
    assert sorted(virtual.lines("caught.0") + virtual.lines("caught.1")) == ["0", "1"]
    assert real.lines("caught.0") == real.lines("caught.1") == ["1"]


def test_only_virtual_ranks_share_globals_and_self(virtual, real):
    assert virtual.lines("seen.1") == ["[0, 1] [0, 1]"]
    assert real.lines("seen.1") == ["[1] [1]"]


def test_where_fixtures_are_set_up(virtual, real):
    assert virtual.lines("test_state.log") == ["setup outside", "teardown outside"]
    assert virtual["test_modules_are_not_copied[2ranks]"] == "passed"
    assert real.lines("test_state.log") == ["setup 0", "setup 1", "teardown 0", "teardown 1"]


def test_timeouts(virtual, real):
    assert virtual.lines("timeouts") == ["60", "None"]
    assert real.lines("test_fixtures.timeout") == ["300"]


def test_a_patch_that_is_open_across_a_collective_ends_with_its_block(virtual):
    assert virtual["test_those_patches_are_gone[2ranks]"] == "passed"


def test_monkeypatch_on_virtual_ranks_leaves_nothing_behind(virtual):
    assert virtual["test_patches[2ranks]"] == virtual["test_patches_are_gone[2ranks]"] == "passed"


def test_a_fixture_that_virtual_ranks_share_is_named(virtual):
    assert virtual["test_shares[2ranks]"] == "passed"
    warning = virtual.warnings("test_shares")
    assert re.findall(r"virtual ranks share the fixture '(\w+)'", warning) == ["not_a_leaf"]
    assert re.search(r"test_it.py:\d+: VirtualRankWarning: .*Make it in the test's body", warning)
    assert "VirtualRankWarning" in virtual["test_sharing_as_an_error[2ranks]"]


def test_on_real_ranks_under_xdist(real):
    check_what_both_kinds_share(real)
    assert "raised on real rank 1 of 2" in real["test_one_rank_fails[2ranks]"]
    assert "[rank 1] said by 1" in real.output
    assert "rank 0 still ran after 1 s" in real["test_hangs_outside_a_collective[2ranks]"]
    assert "in test_hangs_outside_a_collective" in real["test_hangs_outside_a_collective[2ranks]"]
    assert "rank 0 of 1 ended with exit code 7:\nlast words" in real["test_dies[1ranks]"]

    assert len(real.pids("first")) == 2
    assert real.pids("later") == real.pids("first"), "passes and skips keep the processes"
    assert real.pids("after").isdisjoint(real.pids("first")), "a failure replaces them"
    assert real.pids("failer").isdisjoint(real.pids("skipper")), "so does a skip on one rank"
    assert real.pids("last").isdisjoint(real.pids("after")), "and an xfail"
    assert real["test_catches_a_fault[2ranks]"] == real["test_follows_a_caught_fault[2ranks]"] == "passed"
    assert real.pids("follower").isdisjoint(real.pids("catcher")), "and a fault, even if the test catches it"
    assert not any(Path(f"/proc/{pid}").exists() for pid in real.pids("*"))


def test_a_real_rank_that_still_waits_is_killed_with_no_teardown(real):
    assert real.lines("test_skip_on_one.log") == ["setup 0", "setup 1", "teardown 1"]


def test_on_real_ranks_marked_tests_run_last_and_grouped(real):
    first, *marked = real.names()
    sizes = [re.search(r"(\d)ranks", name)[1] for name in marked]
    assert first == "test_unmarked"
    assert sizes == sorted(sizes)


def test_real_ranks_start_from_seed_0_and_do_not_keep_tmp_path(real):
    assert real["test_seeded[1ranks]"] == "passed"
    assert not Path((real.folder / "tmp_path").read_text()).exists()


def test_real_ranks_exit_cleanly_though_a_test_keeps_their_group_alive(real):
    assert real["test_keeps_the_group_alive[3ranks]"] == "passed"
    assert [(real.folder / f"{pid}.exit").read_text() for pid in real.pids("keeper")] == ["0"] * 3


@pytest.mark.parametrize("options", [[], ["-p", "pytest_vcollect", "--real-ranks"]])
def test_an_installed_plugin_loads_once_and_without_torch(tmp_path, options):
    pyproject = (ROOT / "pyproject.toml").read_text()
    entry_point = pyproject.partition("[project.entry-points.pytest11]\n")[2].splitlines()[0].replace('"', "")
    (installed := tmp_path / "vcollect-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: vcollect\nVersion: 0")
    (installed / "entry_points.txt").write_text(f"[pytest11]\n{entry_point}")
    source = """
import sys

def test_it(pytestconfig):
    assert sum(line.startswith("ranks(") for line in pytestconfig.getini("markers")) == 1
    assert not {"torch", "vcollect"} & sys.modules.keys()
"""
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    assert Session(tmp_path, source, *options, env=env)["test_it"] == "passed"


def test_bad_marks_are_named(tmp_path):
    marks = {
        "ranks": "expected positive numbers of ranks",
        "ranks(0)": "got (0,)",
        "ranks(2, gpus=1)": "got the options ['gpus']",
        "ranks(2, device='tpu')": "got device='tpu'",
        "ranks(2, timeout=0)": "got timeout=0",
        "parametrize('x', [pytest.param(0, marks=pytest.mark.ranks(2, 4))])": "takes one number of ranks",
    }
    source = "import pytest\nclass TestAsync:\n @pytest.mark.ranks(2)\n async def test(self): pass\n"
    for index, mark in enumerate(marks):
        source += f"class Test{index}:\n @pytest.mark.{mark}\n def test(self, x): pass\n"
    output = Session(tmp_path, source, "-p", "pytest_vcollect", "--continue-on-collection-errors").output
    for words in [*marks.values(), "does not work on async tests"]:
        assert words in output


MARKS = """
import pytest
from pytest import param

ranks = pytest.mark.ranks
pytestmark = [ranks(7), ranks(8, timeout=80)]

def test_module(): pass

@ranks(2)
@ranks(3)
def test_stacked(): pass

@ranks(2, 2, timeout=5)
@ranks(2, 3)
@ranks(2, timeout=1)
def test_repeated(): pass

@ranks(2, 4, device="cuda")
@ranks(2)
def test_devices(): pass

@ranks(2)
@pytest.mark.parametrize("x", ["cuda:0", param("more", marks=ranks(3, timeout=30))])
def test_param(x): pass

@pytest.mark.parametrize("x", ["plain", param("own", marks=ranks(3))])
def test_param_alone(x): pass

def test_hooked(): pass

@ranks(4)
@ranks(5)
class TestClass:
    def test_class(self): pass

    @ranks(6)
    def test_method(self): pass
"""

PRINT_PLAN = """
import pytest
from pytest_vcollect import _mark

def pytest_itemcollected(item):
    if item.originalname == "test_hooked":
        item.add_marker(pytest.mark.ranks(7, timeout=70))

def pytest_collection_finish(session):
    for item in session.items:
        print("plan:", item.name, *_mark.world_of(item), _mark.timeout_of(item))
"""


def test_marks_of_one_level_add_up_and_replace_those_further_out(tmp_path):
    (tmp_path / "conftest.py").write_text(PRINT_PLAN)
    output = Session(tmp_path, MARKS, "-p", "pytest_vcollect", "--collect-only").output
    assert re.findall("plan: (.*)", output) == [
        "test_module[7ranks] 7 cpu None",
        "test_module[8ranks] 8 cpu 80",
        "test_stacked[3ranks] 3 cpu None",
        "test_stacked[2ranks] 2 cpu None",
        "test_repeated[2ranks] 2 cpu 5",
        "test_repeated[3ranks] 3 cpu None",
        "test_devices[2ranks] 2 cpu None",
        "test_devices[2ranks-cuda] 2 cuda None",
        "test_devices[4ranks] 4 cuda None",
        "test_param[cuda:0-2ranks] 2 cuda None",
        "test_param[more-2ranks] 2 cpu None",
        "test_param[more-3ranks] 3 cpu 30",
        "test_param_alone[plain-7ranks] 7 cpu None",
        "test_param_alone[plain-8ranks] 8 cpu 80",
        "test_param_alone[own-3ranks] 3 cpu None",
        "test_hooked[7ranks] 7 cpu 70",
        "test_hooked[8ranks] 8 cpu 70",
        "test_class[5ranks] 5 cpu None",
        "test_class[4ranks] 4 cpu None",
        "test_method[6ranks] 6 cpu None",
    ]
