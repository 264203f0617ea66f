"""Runs the user's notify command, for a limited time, and logs how it failed.

This is a script, and imports nothing of Foundry's: `notifier.py RUN SECONDS COMMAND`.
"""

import os
import signal
import subprocess
import sys
import time


def main(run_id: str, timeout_s: str, command: str) -> None:
    with subprocess.Popen(command, shell=True, process_group=0) as process:
        try:
            failure = f"exit status {process.returncode}" if process.wait(float(timeout_s)) else ""
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            failure = f"it was stopped after {timeout_s} s"
    if failure:
        print(f"{time.strftime('%F %T')} foundry.notify failed for run {run_id}: {failure}")


if __name__ == "__main__":
    main(*sys.argv[1:])
