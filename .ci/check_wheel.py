"""Fails unless the wheel holds the package's tracked files, its metadata, and nothing else."""

import subprocess
import sys
import zipfile

listing = subprocess.check_output(["git", "ls-files", "crewai_py"], text=True)
with zipfile.ZipFile(sys.argv[1]) as wheel:
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}

if wrong := packed ^ set(listing.splitlines()):
    sys.exit(f"Missing from the wheel, or stray in it: {', '.join(sorted(wrong))}")
