"""The program that `RegexTool` starts: a job as JSON on its input, the result on its output."""

import faulthandler
import json
import re
import sys


def work(action: str, pattern: str, text: str, replacement: str, room: int) -> object:
    compiled = re.compile(pattern)
    if action in ("test", "match"):
        found = compiled.search(text)
        return bool(found) if action == "test" else found and describe(found)
    for found in compiled.finditer(text):  # Matches times groups could fill the memory in time.
        size = sum(end - start + 1 for start, end in found.regs)
        room -= len(found.expand(replacement)) if action == "replace" else size
        if room < 0:
            sys.exit("The result is too large. Give less text, or a narrower pattern.")
    if action == "find_all":
        return [describe(found) for found in compiled.finditer(text)]
    if action not in ("replace", "split"):
        sys.exit("The action must be find_all, match, test, replace or split.")
    return compiled.sub(replacement, text) if action == "replace" else compiled.split(text)


def describe(found: re.Match[str]) -> object:
    return {"match": found[0], "groups": found.groups()} if found.re.groups else found[0]


if __name__ == "__main__":
    action, pattern, text, replacement, seconds, room = json.load(sys.stdin)
    if seconds:  # Should the parent die, nobody else would end this process.
        faulthandler.dump_traceback_later(seconds + 5, exit=True)
    try:
        print(json.dumps(work(action, pattern, text, replacement, room)))
    except (re.error, IndexError, OverflowError, RecursionError, ValueError) as error:
        sys.exit(f"The pattern or replacement is not valid: {error}. Use Python's syntax.")
