"""Which packages are isolated, and each rank's own import of them."""

import importlib
import importlib.util
import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from vcollect._cli import main
from vcollect.virtual import run

OWN, SHARED = [[0], [1]], [[0, 1], [0, 1]]


def note_ranks(name):
    ranks = importlib.import_module(name).ranks
    ranks.append(dist.get_rank())
    dist.barrier()
    return list(ranks)


@pytest.fixture
def script(capsys):
    """Runs some lines under `vcollect run`. Returns the exit code, and the output or the error."""

    def start(body, *options):
        start = "import torch.distributed as dist; dist.init_process_group('gloo'); rank = dist.get_rank()\n"
        Path("job.py").write_text(start + textwrap.dedent(body))
        code = main(["run", "-n", "2", *options, "job.py"])
        output = capsys.readouterr()
        return code, output.err if code else [json.loads(line) for line in output.out.splitlines()]

    return start


@pytest.fixture(params=["vcollect run", "run", "run after an import"])
def ranks_noted_in(request, script):
    """What each rank finds in the list `ranks` of a package, once both have added themselves."""

    def noted(name, **options):
        if request.param == "vcollect run":
            flags = [f"--{option}={package}" for option, names in options.items() for package in names]
            body = f"from {name} import ranks; ranks.append(rank); dist.barrier(); print(ranks)"
            code, printed = script(body, *flags)
            assert code == 0, printed
            return printed
        if request.param == "run after an import":
            importlib.import_module(name)
        return run(note_ranks, 2, args=(name,), **options)

    return noted


@pytest.mark.parametrize(
    ("requires", "source", "expected"),
    [
        (["torch>=2"], "", OWN),
        (["toy_base"], "", OWN),
        (["torch; extra == 'all'"], "def f(): import torch; return torch.distributed.get_rank()", OWN),
        ([], "def f(): import torch; return torch.distributed.get_rank()", OWN),
        ([], "def f(): import os; return os.environ['RANK']", OWN),
        (["torch; extra == 'all'"], "def f(): import torch", SHARED),
        ([], "KEYWORDS = ['RANK']", SHARED),
        ([], "def f(matrix): return matrix.rank", SHARED),
    ],
)
def test_the_rule(site, ranks_noted_in, requires, source, expected):
    site.install("toy_base")
    site.install("toy", f"ranks = []\n{source}", requires=requires, prelude="")
    assert ranks_noted_in("toy") == expected


def test_a_package_that_keeps_the_rank_for_a_library_is_isolated(site, ranks_noted_in):
    site.install("toy_library", requires=["torch", "toy"])
    site.install("toy", "ranks = []\ndef is_first(): return is_first.rank == 0", requires=[], prelude="")
    assert ranks_noted_in("toy") == OWN


def test_a_checkout_that_asks_for_the_rank_is_isolated(site, ranks_noted_in, monkeypatch):
    site.install("toy", "ranks = []\ndef f(): return dist.get_rank()")
    shutil.rmtree(site.folder / "toy-1.0.dist-info")
    monkeypatch.syspath_prepend(site.folder.rename(site.folder.with_name("src")))
    assert ranks_noted_in("toy") == OWN


def test_a_package_can_be_added_or_exempted(site, ranks_noted_in):
    site.install("toy_plain", "ranks = []", requires=[], prelude="")
    site.install("toy_library", "ranks = []")
    assert ranks_noted_in("toy_plain", isolate=["toy_plain"]) == OWN
    assert ranks_noted_in("toy_library", share=["toy_library"]) == SHARED


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"isolate": "toy"}, TypeError, "expected a list of names"),
        ({"share": ["toy.inner"]}, ValueError, "top-level package"),
        ({"share": [sys]}, ValueError, "top-level package"),
        ({"isolate": ["torch"]}, ValueError, "always share"),
        ({"isolate": ["toy_absent"]}, ValueError, "cannot be imported"),
        ({"isolate": ["toy"], "share": ["toy"]}, ValueError, "both name"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        run(dist.get_rank, 2, **options)


def test_the_command_refuses_a_bad_package(site, script):
    code, error = script("", "--isolate=torch")
    assert (code, "--isolate names 'torch'" in error) == (2, True)


@pytest.fixture
def opposites(site):
    site.load("toy_plain", "ranks = []", requires=[], prelude="")
    site.load("toy", "ranks = []")


@pytest.mark.ranks(2, isolate=["toy_plain"], share=["toy"])
def test_the_mark_takes_the_options(opposites, pytestconfig):
    own = [dist.get_rank()]
    assert note_ranks("toy_plain") == own
    assert note_ranks("toy") == (own if pytestconfig.getoption("real_ranks") else [0, 1])


def test_only_what_a_rank_imports_is_copied(site, script):
    record = "open('imports', 'a').write(f'{__name__} {os.environ[\"RANK\"]},')"
    site.install("toy", record, used=record, unused=record)
    assert script("if rank == 1: import toy.used") == (0, [])
    assert Path("imports").read_text() == "toy 1,toy.used 1,"


def test_a_rank_imports_with_its_own_environment_and_objects_cross_as_its_own_classes(site):
    site.install("toy", "RANK = int(os.environ['RANK'])\nclass Note: pass")

    def fn():
        import toy

        notes = [None, None]
        dist.all_gather_object(notes, toy.Note())
        return toy.RANK, [type(note) is toy.Note for note in notes]

    assert run(fn, 2) == [(0, [True, True]), (1, [True, True])]
    assert "toy" not in sys.modules


def test_a_package_that_uses_an_isolated_one_is_copied_with_it(site, script):
    site.install("toy", "ranks = []\ndef note(rank): ranks.append(rank)")
    site.install("toy_plugin", "from toy import note", requires=[], prelude="")
    body = "import toy, toy_plugin; toy_plugin.note(rank); dist.barrier(); print(toy.ranks)"
    assert script(body) == (0, OWN)


def test_the_callers_import_does_not_reach_ranks_through_a_shared_package(site):
    toy = site.load("toy", "ranks = []")
    loader = site.load("toy_loader", "def load(): import toy; return toy", requires=[], prelude="")

    def fn():
        loader.load().ranks.append(dist.get_rank())
        dist.barrier()
        return loader.load().ranks

    assert run(fn, 2) == OWN
    assert (sys.modules["toy"], toy.ranks) == (toy, [])


def test_a_native_module_is_loaded_once(site, script):
    site.install("toy", "from . import _speedups")
    shutil.copy(importlib.util.find_spec("markupsafe._speedups").origin, site.folder / "toy")
    code, (first, second) = script("import toy; dist.barrier(); print([id(toy), id(toy._speedups)])")
    assert (code, first[0] != second[0], first[1] == second[1]) == (0, True, True)


def test_a_package_can_define_an_operator(site, script):
    source = """
        RANK = int(os.environ["RANK"])

        @torch.library.custom_op("toy_copies::add_rank", mutates_args=())
        def add_rank(x: torch.Tensor) -> torch.Tensor:
            return x + RANK
    """
    site.install("toy", source)
    body = "import torch, toy; dist.barrier(); print(toy.add_rank(torch.tensor(10)).item())"
    assert script(body) == (0, [10, 11])


def test_a_packages_exit_handler_runs_as_its_rank_ends(site, script):
    site.install("toy", "import atexit; atexit.register(lambda: print(dist.get_rank()))")
    assert script("import toy") == (0, [0, 1])


def test_a_package_can_register_a_decomposition(site, script):
    source = """
        library = torch.library.Library("toy_copies", "FRAGMENT")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CompositeImplicitAutograd")

        @torch._decomp.register_decomposition(torch.ops.toy_copies.twice)
        def twice(x):
            return 2 * x
    """
    site.install("toy", source)
    body = "import torch, toy; dist.barrier(); print(torch.ops.toy_copies.twice(torch.tensor(rank)).item())"
    assert script(body) == (0, [0, 2])
    assert not any("toy" in str(op) for op in torch._decomp.decomposition_table)


@pytest.mark.parametrize("body", ["import toy", "try: import toy\nexcept AssertionError: pass"])
def test_a_package_that_cannot_be_imported_twice_is_named_with_the_way_out(site, script, body):
    site.install("toy_registry", "names = set()", requires=[], prelude="")
    site.install("toy", "from toy_registry import names\nassert not names\nnames.add('toy')")
    code, error = script(body)
    assert (code, "--share toy" in error) == (1, True)
    sys.modules["toy_registry"].names.clear()
    assert script("import toy", "--share=toy") == (0, [])


def test_a_module_that_fails_on_every_rank_is_the_programs_own_business(site, script):
    site.install("toy", "try: from . import optional\nexcept ImportError: pass", optional="import toy_absent")
    assert script("import toy") == (0, [])
