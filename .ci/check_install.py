"""Check that the copy of vcollect installed in SITE is whole, and is the one that Python imports.

usage: check_install.py CHECKOUT SITE
"""

import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from vcollect._build import source_folder

checkout, site = (Path(argument).resolve() for argument in sys.argv[1:])
tracked = subprocess.check_output(["git", "ls-files", "vcollect", "kernels"], cwd=checkout, text=True)
expected = [site / "vcollect" / name.removeprefix("vcollect/") for name in tracked.splitlines()]
expected += [site / path.relative_to(checkout) for path in checkout.glob("pytest_vcollect/*.py")]
own = {"bin", "vcollect", "pytest_vcollect"}

if missing := [str(path.relative_to(site)) for path in expected if not path.is_file()]:
    sys.exit(f"left out of the package: {', '.join(missing)}")
if strays := {path.name for path in site.iterdir() if path.suffix != ".dist-info"} - own:
    sys.exit(f"the package takes import names that are not its own: {', '.join(sorted(strays))}")
if compiled := [str(path.relative_to(site)) for path in site.rglob("*.so")]:
    sys.exit(f"installing must compile nothing, but the package holds {', '.join(compiled)}")
if source_folder() != site / "vcollect" / "kernels":
    sys.exit(f"the kernels come from {source_folder()}, not from the installed copy")
(installed,) = distributions(path=[str(site)])
if [point.value for point in installed.entry_points.select(group="pytest11")] != ["pytest_vcollect"]:
    sys.exit("the package does not announce its pytest plugin")
print(f"all {len(expected)} files are installed in {site}")
