"""`make bench`: runs the commands in docs/{results,papers,security}.md, and puts what each prints beneath it.

    CIFAR=DIR SITES=DIR python benchmarks/page.py [WORD...]

With words, only the commands that hold one of them are run. Its page is saved after each, so
two of these can run side by side.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "results.md", ROOT / "docs" / "papers.md", ROOT / "docs" / "security.md"]
BLOCK = re.compile(r"(```console\n\$ (?P<command>.*)\n```\n\n<!-- printed -->\n)(?s:.*?)(<!-- end -->)")


def put(page, command, printed):
    """Markdown tables stay as they are, and anything else keeps its lines."""
    body = printed.strip() if "|---" in printed else f"```text\n{printed.strip()}\n```"

    def replace(block):
        return f"{block[1]}{body}\n{block[3]}" if block["command"] == command else block[0]

    page.write_text(BLOCK.sub(replace, page.read_text(encoding="utf-8")), encoding="utf-8")


def main(words):
    pages = {block["command"]: page for page in PAGES for block in BLOCK.finditer(page.read_text(encoding="utf-8"))}
    commands = [command for command in pages if not words or any(word in command for word in words)]
    if unset := sorted({name for command in commands for name in re.findall(r"\$(\w+)", command)} - os.environ.keys()):
        sys.exit(f"Set {' and '.join(unset)}: the top of {PAGES[0].name} says to what.")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    failed = []
    for command in commands:
        print(command, file=sys.stderr)
        done = subprocess.run(command, shell=True, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            failed.append(command)
        else:
            put(pages[command], command, done.stdout)
    if failed:
        sys.exit("These failed, and keep their earlier figures:\n" + "\n".join(failed))


if __name__ == "__main__":
    main(sys.argv[1:])
