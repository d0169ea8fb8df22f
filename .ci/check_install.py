"""Fails unless what is installed is the tracked files of the clone given, with no dependency."""

import importlib.metadata
import subprocess
import sys

listing = subprocess.check_output(["git", "-C", sys.argv[1], "ls-files", "crewai_py"], text=True)
package = importlib.metadata.distribution("crewai_py")
names = (file.as_posix() for file in package.files)
installed = {name for name in names if ".dist-info/" not in name and "__pycache__/" not in name}

if wrong := installed ^ set(listing.splitlines()):
    sys.exit(f"Missing from the install, or stray in it: {', '.join(sorted(wrong))}")
if needs := [each for each in package.requires or () if "extra ==" not in each]:
    sys.exit(f"The install depends on {', '.join(needs)}")
