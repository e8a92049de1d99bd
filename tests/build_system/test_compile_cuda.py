"""CI's step `cuda` leaves out no source file, and fails on a spill that is not listed."""

import compile_cuda
import pytest
from compile_cuda import IN_FULL, covering_set, features
from stand_in import CPU, CUDA_SOURCE, SPILLING_SOURCE

from vcollect._backend import all_units, probe_unit
from vcollect._build import Target, Unit, load_cubin, source_folder
from vcollect._build.sources import included_files


def test_every_source_file_is_part_of_some_unit():
    folder = source_folder()
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    units = [*all_units(IN_FULL), *all_units(Target.of(CPU))]
    assert files == set().union(*map(included_files, units))


def test_names_tell_the_units_apart():
    names = [unit.name for unit in all_units(IN_FULL)]
    assert len(set(names)) == len(names)


def test_a_real_kernel_compiles_and_is_one_of_those_built_ahead(needs_nvrtc):
    assert load_cubin(probe_unit(IN_FULL), IN_FULL).startswith(b"\x7fELF")
    for target in (IN_FULL, Target.of(CPU)):  # or `doctor` would reject a complete cache
        assert probe_unit(target) in all_units(target)


def test_covering_set_is_small_and_has_every_feature():
    units = all_units(IN_FULL)
    chosen = covering_set(units)
    covered = set().union(*map(features, chosen))
    assert covered == set().union(*map(features, units))
    assert {"f32 rows", "bf16 tiles", "f16 columns", "tiles-packed", "merge", "jsd_gradient"} <= covered
    assert len(chosen) < len(units) / 10


@pytest.mark.parametrize(
    ("allowed", "code", "message"),
    [
        ({}, 1, "cramped spills"),
        ({"cramped": ""}, 1, "cramped spills"),
        ({"cramped": "it is faster so"}, 0, "No kernel spills"),
        ({"cramped": "it is faster so", "small": "it once did"}, 1, "small does not spill"),
        ({"cramped": "it is faster so", "renamed": "it once did"}, 1, "renamed does not spill"),
    ],
)
def test_spills_must_match_the_list(cuda, monkeypatch, capsys, allowed, code, message):
    units = [Unit("small", CUDA_SOURCE), Unit("cramped", SPILLING_SOURCE)]
    monkeypatch.setattr(compile_cuda, "all_units", lambda target: units)
    monkeypatch.setattr(compile_cuda, "first_use_units", lambda target: [])
    monkeypatch.setattr(compile_cuda, "IN_PART", [Target("sm_80")])
    monkeypatch.setattr(compile_cuda, "ALLOWED_SPILLS", allowed)
    assert compile_cuda.main([]) == code
    assert message in capsys.readouterr().out
