"""Runs `distillkit` in real child processes and kills each at a seeded moment, until one finishes.

The children are forked after the imports, which would otherwise take most of the test's time.
"""

import json
import os
import random
import signal
import sys

import distillkit.experiments.run  # noqa: F401
from distillkit.cli import main

EVENTS = ("open", "os.rename", "os.remove", "os.mkdir")


def die_at(countdown):
    """At a file operation of any thread: in a checkpoint, a log line, a cache entry, or while a step computes."""

    def hook(event, arguments):
        nonlocal countdown
        if event in EVENTS and any(str(arguments[0]).startswith(folder) for folder in watched):
            countdown -= 1
            if countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


watched, arguments = sys.argv[1].split(os.pathsep), sys.argv[2:]
rng, kills = random.Random(0), 0
while True:
    countdown, workers = rng.randint(1, 25 + 2 * kills), rng.choice([0, 1, 3])
    if not (child := os.fork()):
        die_at(countdown)
        main([*arguments, f"runtime.workers={workers}"])
    status = os.waitpid(child, 0)[1]
    if not os.WIFSIGNALED(status):
        break
    kills += 1
print(json.dumps({"kills": kills, "exit": os.waitstatus_to_exitcode(status)}))
