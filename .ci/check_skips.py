"""Fail if pytest skipped a test for want of something that CI should have installed.

usage: check_skips.py JUNIT_XML
"""

import re
import sys
from xml.etree import ElementTree

# What no install can change, and the libraries that have a step of their own.
EXCUSES = (
    "needs a CUDA GPU",
    r"needs \d+ GiB of memory",
    "is not below this CPU's",
    "names x86 levels",
    "only root can",
    "only the main thread receives signals",
    "this torch has no",
    "virtual ranks do not compile",  # test_real_ranks.py runs these
    "needs (liger_kernel|triton)",  # these need a CUDA build of torch, so the step `newest` requires them
)

unexcused = [
    f"{case.get('classname')}::{case.get('name')}: {skip.get('message')}"
    for case in ElementTree.parse(sys.argv[1]).iter("testcase")
    for skip in case.iter("skipped")
    if skip.get("type") != "pytest.xfail" and not re.search("|".join(EXCUSES), skip.get("message", ""))
]
if unexcused:
    sys.exit("\n".join([f"These tests were skipped for a reason that {__file__} does not list:", *unexcused]))
