"""A package that the caller of `run` has imported has its own state on each rank, or the run is refused."""

import importlib
import pickle
import re
import runpy
import sys
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from vcollect.virtual import run
from vcollect.virtual._packages import PackageRule, Reach
from vcollect.virtual._packages.fresh_start import holds_rank

RANK = "int(os.environ.get('RANK', 0))"

# Each package works out its rank at the first call of `rank`, and keeps it in another kind of place.
KEEPERS = {
    "global": """
        _first = None
        def rank():
            global _first
            if _first is None:
                _first = RANK
            return _first
    """,
    "class dictionary": """
        class State:
            shared = {}
            def __init__(self):
                self.__dict__ = self.shared
                if not self.shared:
                    self.process_index = RANK
        def rank(): return State().process_index
    """,
    "singleton": """
        class State:
            instance = None
            def __init__(self): self.rank = RANK
        def rank():
            State.instance = State.instance or State()
            return State.instance.rank
    """,
    "object": """
        class State:
            rank = None
        state = State()
        def rank():
            if state.rank is None:
                state.rank = RANK
            return state.rank
    """,
    "cache": """
        @functools.cache
        def rank(): return RANK
    """,
    "cache of a call into another module": """
        from .environment import position
        @functools.lru_cache(maxsize=1)
        def rank(): return position()
    """,
    "cached class method": """
        class State:
            @classmethod
            @functools.cache
            def rank(cls): return RANK
        def rank(): return State.rank()
    """,
    "global set from another module": """
        from . import environment
        _first = None
        def rank():
            global _first
            if _first is None:
                _first = environment.position()
            return _first
    """,
    "default argument": """
        def rank(_memo={}): return _memo.setdefault("first", RANK)
    """,
    "default argument of a static method": """
        class State:
            @staticmethod
            def rank(*, _memo=[None]):
                if _memo[0] is None:
                    _memo[0] = RANK
                return _memo[0]
        def rank(): return State.rank()
    """,
    "default argument of a constructor": """
        class State:
            def __init__(self, _memo=dict()): self.first = _memo.setdefault("first", RANK)
        def rank(): return State().first
    """,
    "cached property": """
        class State:
            @functools.cached_property
            def first(self): return RANK
            @functools.cached_property
            def second(self): return self.first
        state = State()
        def rank(): return state.second
    """,
    "attribute of a function, set at import": """
        def rank(): return rank.value
        rank.value = getattr(rank, "value", RANK)
    """,
}


def load(site, source, **submodules):
    environment = f"def position(): return {RANK}"
    return site.load("toy", re.sub(r"(?<!')RANK", RANK, source), environment=environment, **submodules)


def twice(fn):
    """Calls `fn` before and after a hand-over."""
    first = fn()
    dist.barrier()
    return first, fn()


@pytest.mark.parametrize("used_before", [False, True], ids=["unused", "used"])
@pytest.mark.parametrize("keeper", KEEPERS)
def test_each_rank_works_out_its_own_rank(site, keeper, used_before):
    toy = load(site, KEEPERS[keeper])
    function = toy.rank
    assert not used_before or toy.rank() == 0
    for size in (2, 3):
        assert run(lambda: twice(toy.rank), size) == [(rank, rank) for rank in range(size)]
    assert (toy.rank, toy.rank()) == (function, 0)


@pytest.mark.parametrize(
    ("declaration", "place"),
    [
        ("values = []", "values"),
        ("import collections; values = collections.deque()", "values"),
        ("values = {'nested': ([],)}", "values['nested'][0]"),
        ("values = {f'name{n}': [] for n in range(1000)}", "values['name7']"),
        ("values = (lambda kept: lambda: kept)([])", "values()"),
        ("class Slots: __slots__ = ['kept']\nvalues = Slots(); values.kept = []", "values.kept"),
        ("import types; values = types.SimpleNamespace(kept=[])", "values.kept"),
        ("values = functools.cache(lambda: [])", "values()"),
        ("values = functools.cache(lambda: []); values()", "values()"),
        ("values = functools.lru_cache(2)(lambda: {'kept': []}); values()", "values()['kept']"),
    ],
)
def test_what_a_rank_stores_is_its_own(site, declaration, place):
    toy = site.load("toy", f"{declaration}\ndef place(): return {place}")

    def fn():
        toy.place().append(dist.get_rank())
        dist.barrier()
        return list(toy.place())

    assert run(fn, 2) == [[0], [1]]
    assert not toy.place()


def test_an_entry_that_a_rank_adds_to_a_long_table_is_its_own(site):
    toy = site.load("toy", "names = {f'name{n}': 'model' for n in range(1000)}")

    def fn():
        toy.names[f"of rank {dist.get_rank()}"] = "model"
        dist.barrier()
        return list(toy.names)[1000:]

    assert run(fn, 2) == [["of rank 0"], ["of rank 1"]]
    assert len(toy.names) == 1000


def test_a_cached_function_can_be_among_the_callers_globals(site):
    load(site, KEEPERS["cache"])
    Path(site.folder.parent, "program.py").write_text("from toy import rank\ndef fn(): return rank()")
    assert run(runpy.run_path("program.py")["fn"], 2) == [0, 1]


def test_a_thread_of_a_rank_has_that_ranks_state(site):
    toy = load(site, KEEPERS["cache"])

    def fn():
        with ThreadPoolExecutor(1) as pool:
            return twice(lambda: pool.submit(toy.rank).result())

    assert run(fn, 2) == [(0, 0), (1, 1)]


def test_the_callers_classes_and_patches_hold_and_a_ranks_patch_is_its_own(site, monkeypatch):
    toy = site.load("toy", "class Model: pass\nsize = 1")
    monkeypatch.setattr(toy, "size", 2)

    def fn():
        from toy import Model, size

        with mock.patch("toy.size", size * 10 + dist.get_rank()):
            patched = twice(lambda: toy.size)
        return pickle.loads(pickle.dumps(Model())), patched, toy.size

    for rank, (model, patched, size) in enumerate(run(fn, 2)):
        assert (type(model), patched, size) == (toy.Model, (20 + rank, 20 + rank), 2)


def test_a_module_that_is_first_imported_in_the_run_registers_for_all_and_has_state_for_each(site):
    late = "from . import registry; registry.append('late')\n" + textwrap.dedent(KEEPERS["global"])
    toy = site.load("toy", "registry = []", late=late.replace("RANK", RANK))

    def fn():
        import toy.late

        return twice(toy.late.rank), list(toy.registry)

    assert run(fn, 2) == [((0, 0), ["late"]), ((1, 1), ["late"])]
    assert (toy.registry, toy.late.rank()) == (["late"], 0)


def test_a_script_that_a_rank_runs_has_the_ranks_state(site, monkeypatch):
    load(site, KEEPERS["global"])
    monkeypatch.syspath_prepend(site.folder.parent)
    Path("toy_helper.py").write_text("from toy import rank")
    importlib.import_module("toy_helper")
    Path("program.py").write_text("import toy_helper; result = toy_helper.rank()")
    assert run(lambda: runpy.run_path("program.py")["result"], 2) == [0, 1]


def test_the_caller_has_its_state_back_after_a_failure(site):
    toy = site.load("toy", "value = None\n@functools.cache\ndef cached(): pass")
    cached, finders = toy.cached, list(sys.meta_path)

    def fn():
        toy.value = dist.get_rank()
        dist.barrier()
        raise KeyError

    with pytest.raises(KeyError):
        run(fn, 2)
    assert (toy.value, toy.cached, sys.meta_path) == (None, cached, finders)


def test_the_functions_own_source_file_keeps_its_globals_shared(site, monkeypatch):
    site.install(
        "toy", "own = []", job="import toy\nshared = []\ndef fn(): shared.append(1); toy.own.append(1)"
    )
    monkeypatch.syspath_prepend(site.folder.rename(site.folder.with_name("src")))
    Path("src/toy-1.0.dist-info").rename("src/toy.egg-info")  # as after an editable install
    Path("src/toy.egg-info/requires.txt").write_text("torch>=2\n\n[test]\npytest\n")
    Path("src/toy.egg-info/METADATA").unlink()
    job = importlib.import_module("toy.job")
    run(job.fn, 2)
    assert (job.shared, job.toy.own) == ([1, 1], [])


def refused(reason):
    return pytest.raises(RuntimeError, match=rf"own state of toy: .*{reason}.*share=\['toy'\]")


@pytest.mark.parametrize(
    "source",
    [
        "first = RANK == 0",
        "from .environment import position\nfirst = position() == 0",
        "from . import environment\nfirst = environment.position() == 0",
        "class Log:\n    def __init__(self): self.quiet = RANK > 0\nfirst = not Log().quiet",
        "def f(rank=RANK): return rank == 0\nfirst = f()",
        "NAMES = ('PMI_ID', 'RANK')\n"
        "def f(): return any(int(os.getenv(n, 0)) for n in NAMES)\nfirst = not f()",
        "first = not dist.is_initialized() or dist.get_rank() == 0",
    ],
)
def test_a_package_that_reads_the_rank_at_import_is_refused_and_both_ways_out_work(site, source):
    held = load(site, source)
    with refused(r"reads the rank when it is imported, at .*__init__.py:\d"):
        run(lambda: held.first, 2)

    def importing():
        import toy

        return toy.first

    assert run(importing, 2) == [True, False]
    assert run(lambda: held.first, 2, share=["toy"]) == [True, True]
    assert sys.modules["toy"] is held


def test_a_function_that_is_only_named_at_import_is_no_obstacle(site):
    toy = load(site, "def rank(): return RANK\ndef exported(): return [rank]\nfunctions = exported()")
    assert run(lambda: toy.functions[0](), 2) == [0, 1]


def test_such_a_package_matters_only_if_the_function_can_get_to_it(site):
    load(site, "first = RANK == 0")
    other = site.load("toy_other", "def size(): return dist.get_world_size()")
    user = site.load("toy_user", "def is_first():\n    import toy\n    return toy.first")
    assert run(other.size, 2) == [2, 2]
    with refused("reads the rank"):
        run(user.is_first, 2)


def test_a_refusal_during_the_run_cannot_be_caught(site):
    toy = site.load(
        "toy", "def load():\n    try: from . import late\n    except Exception: pass", late=f"x = {RANK}"
    )
    with refused("toy.late reads the rank"):
        run(toy.load, 2)


def test_an_object_that_was_made_for_another_world_is_refused(site):
    toy = site.load("toy", "class Engine:\n    def __init__(self): self.rank, self.world_size = 0, 1")
    with refused("Engine that was made before the run, for a world of 1"):
        run(lambda engine: engine.rank, 2, args=(toy.Engine(),))


def test_an_overwritten_entry_of_a_long_table_is_refused_unless_an_import_does_it(site):
    source = "names = {f'name{n}': 'model' for n in range(1000)}\ndef load(): from . import late"
    toy = site.load("toy", source, late="from . import names; names['name1'] = 'late'")
    assert run(lambda: toy.load() or toy.names["name1"], 2) == ["late", "late"]
    with refused("changed the entry 'name7' of a long table"):
        run(lambda: toy.names.update(name7=str(dist.get_rank())), 2)
    assert (toy.names["name1"], toy.names["name7"]) == ("late", "model")


def test_a_cached_function_in_a_closure_is_refused(site):
    rank = load(site, KEEPERS["cache"]).rank
    with refused("holds rank, whose cache would serve all ranks"):
        run(lambda: rank(), 2)


@pytest.mark.parametrize(
    ("declaration", "change"),
    [
        ("torch.zeros(2)", "kept.add_(1)"),
        ("torch.nn.BatchNorm1d(1)", "kept(torch.rand(2, 1))"),
        ("torch.Generator()", "torch.rand(1, generator=kept)"),
        ("random.Random(0)", "kept.random()"),
        ("itertools.count()", "next(kept)"),
        ("numpy.zeros(2)", "kept.fill(1)"),
        ("numpy.random.default_rng(0)", "kept.random()"),
    ],
)
def test_a_change_to_an_object_that_cannot_be_swapped_is_reported(site, declaration, change):
    toy = site.load("toy", f"import itertools, numpy, random\nkept = {declaration}\ndef change(): {change}")
    assert run(lambda: toy.kept is not None, 2) == [True, True]
    with refused(r"a rank has changed a \w+ that toy keeps"):
        run(toy.change, 2)


def test_a_lazy_mapping_is_searched_for_a_rank_without_waking_it():
    class Lazy(dict):
        def items(self):
            raise AssertionError("the mapping was loaded")

    assert (holds_rank(Lazy(rank=1)), holds_rank(Lazy(size=1))) == (True, False)


def test_a_group_of_an_earlier_run_does_not_lead_to_the_packages_of_the_process(monkeypatch):
    package = types.ModuleType("unrelated")
    monkeypatch.setitem(sys.modules, "unrelated", package)
    monkeypatch.setattr(dist, "unrelated", package, raising=False)
    groups = run(lambda: dist.group.WORLD, 1)
    assert Reach(lambda: groups, (), PackageRule(["unrelated"], ())).held == set()
