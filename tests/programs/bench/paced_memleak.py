"""Runs bcc's memleak, unchanged, but has it report on each line of input instead of on a timer.

So no report competes with the timed work, and "waiting" shows that its probes are attached.
"""

import runpy
import sys
from unittest.mock import patch


def wait_for_input(_seconds: float) -> None:
    print("waiting", flush=True)
    sys.stdin.readline()


with patch("time.sleep", wait_for_input):
    runpy.run_path("/usr/sbin/memleak-bpfcc", run_name="__main__")
