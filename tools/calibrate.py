#!/usr/bin/env python3
"""`ampcheck calibrate`: measures healthy errors, proposes tolerances and counts false alarms."""

import sys

from ampcheck.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["calibrate", *sys.argv[1:]]))
