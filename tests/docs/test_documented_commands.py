"""Runs the commands of the README and the tutorial, as written there, against a real sandbox.

Every command of an `sh` or `console` block must succeed. In a `console` block, the lines below a
command must also appear in its output, in order. Spacing is ignored, and `...` matches any text.
"""

import os
import re
import select
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.service import PROGRAM

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"

SKIPPED = {
    "make test": "would run this test again",
    "pip install .": "would change the environment under test",
}
DEMO = "make demo"  # It runs until Ctrl-C, so it has a test of its own.
# These only read, and the ledger is a few seconds behind, so they are repeated until they pass.
REPEATABLE = re.compile(r"queueledger (queues|why|usage|statement|close .* --dry-run)")
COMMAND_SECONDS = 300
REPEAT_SECONDS = 120


@dataclass
class Command:
    text: str
    expected: list[str] = field(default_factory=list)

    def matches(self, output):
        lines = (" ".join(line.split()) for line in output.splitlines())
        patterns = (re.escape(" ".join(line.split())) for line in self.expected)
        # Each search continues where the last one stopped.
        return all(
            any(re.fullmatch(pattern.replace(r"\.\.\.", ".*"), line) for line in lines)
            for pattern in patterns
        )


def commands_in(page):
    commands = []
    for language, block in re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", page.read_text()):
        if language == "sh":
            for text in re.findall(r"(?m)^(.*<<END\n(?:.*\n)*?END$|.+)", block):
                commands.append(Command(text if "\n" in text else re.sub(r" +# .*", "", text)))
            continue
        for line in filter(None, block.splitlines()):
            if line.startswith("$ "):
                commands.append(Command(line.removeprefix("$ ")))
            else:
                commands[-1].expected.append(line)
    return commands


class Shell:
    """One bash process, so that variables and background jobs last from command to command."""

    def __init__(self, folder):
        self._folder = folder
        self._count = 0
        ignored = ("QUEUELEDGER_", "VOLCANO_BIN_DIR")
        environment = {
            name: value
            for name, value in os.environ.items()
            if name == "QUEUELEDGER_CACHE_DIR" or not name.startswith(ignored)
        }
        environment |= {
            "PATH": f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}",
            "KUBECONFIG": str(folder / "no-kubeconfig"),
            "KUBECACHEDIR": str(folder / "kubectl"),
            "BROWSER": "true",
            "TMPDIR": str(folder),
        }
        self._bash = subprocess.Popen(
            ["bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=environment,
            text=True,
            start_new_session=True,
        )

    def check(self, command):
        """Run the command, require the documented result, and return its output."""
        deadline = time.monotonic() + (REPEAT_SECONDS if REPEATABLE.match(command.text) else 0)
        while True:
            status, output = self._run(command.text)
            if status == 0 and command.matches(output):
                return output
            if time.monotonic() >= deadline:
                expected = "\n".join(command.expected)
                pytest.fail(f"$ {command.text}\n{output}\nexit {status}; expected:\n{expected}")
            time.sleep(1)

    def follow(self, page):
        """Check each command of the page, and return the outputs by command."""
        commands = [each for each in commands_in(page) if each.text not in (*SKIPPED, DEMO)]
        return {command.text: self.check(command) for command in commands}

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)  # The servers end with their parents.
        self._bash.communicate()

    def _run(self, text):
        self._count += 1
        output = self._folder / f"output-{self._count}"
        self._bash.stdin.write(f"{{ {text}\n}} </dev/null >{output.name} 2>&1; echo $?\n")
        self._bash.stdin.flush()
        if not select.select([self._bash.stdout], [], [], COMMAND_SECONDS)[0]:
            pytest.fail(f"`{text}` did not finish; see the logs in {self._folder}")
        return int(self._bash.stdout.readline()), output.read_text()


@pytest.fixture
def shell(tmp_path):
    opened = Shell(tmp_path)
    yield opened
    opened.close()


def test_every_special_command_is_still_documented():
    documented = {command.text for page in (README, TUTORIAL) for command in commands_in(page)}
    assert {*SKIPPED, DEMO} <= documented


def test_a_wrong_figure_or_order_does_not_match():
    command = Command("", ["TENANT  COST", "vision ... 80.00"])
    assert command.matches("TENANT COST\nother 1.00\nvision 40.00 80.00\n")
    assert not command.matches("TENANT COST\nvision 40.00 80.01\n")
    assert not command.matches("vision 40.00 80.00\nTENANT COST\n")


def test_the_tutorial(shell):
    assert "queueledger close $MONTH --yes" in shell.follow(TUTORIAL)


def test_the_readme(shell):
    """The sandbox plays "your own cluster": it has a running pod, and no database is given."""
    for text in (
        "queueledger sandbox --dir box &",
        "until [ -f box/env ]; do kill -0 $! || break; sleep 1; done; . box/env",
        "unset QUEUELEDGER_DATABASE_URL QUEUELEDGER_TOKEN",
        "kubectl create namespace lab",
        "kubectl -n lab run job --image=none --override-type=strategic --overrides='"
        '{"spec": {"nodeName": "a", "containers": '
        '[{"name": "job", "resources": {"requests": {"cpu": 1}}}]}}\'',
    ):
        shell.check(Command(text))
    outputs = shell.follow(README)
    assert re.match(r"http://127\.0\.0\.1:\d+/console/", outputs["queueledger console"])
    usage = next(text for text in outputs if text.startswith("queueledger usage"))
    shell.check(Command(usage, ["TENANT QUEUE CPU-hours ...", "lab (none) ..."]))
    shell.check(Command("kill $(jobs -p); wait"))


@pytest.mark.slow
def test_the_readmes_demo(shell):
    """The options stop make from installing packages, and point it at the program under test."""
    options = shlex.join(["-C", str(ROOT), "-o", ".venv/installed", f"BIN={Path(PROGRAM).parent}"])
    shell.check(Command(f"{DEMO} {options} >demo.log 2>&1 &"))
    printed = ["TENANT ... COST (USD)...", "vision ...", "Closed ...", "Jobs keep arriving..."]
    wait = "until grep -q 'Jobs keep' demo.log; do kill -0 $! || break; sleep 1; done; cat demo.log"
    guide = shell.check(Command(wait, printed))
    shell.check(Command(re.search(r"(?m)^  (\. .*)", guide)[1]))
    shell.check(Command("queueledger why vision/ablation", ["vision/ablation-... is Inqueue ..."]))
    for command in re.findall(r"(?m)^  (queueledger (?!console).*?)(?: +#.*)?$", guide):
        assert shell.check(Command(command)).strip()
    shell.check(Command("kill $!; wait"))
