"""Cost as a count, which is the same on a busy machine."""

import os
import sys


def lines_run(package, function, *args):
    """How many lines of one of our packages the call runs on this thread."""
    count, earlier = 0, sys.gettrace()
    folder = f"crewai_py{os.sep}{package}{os.sep}"

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if folder in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(earlier)
    return count
