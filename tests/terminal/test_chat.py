"""Types into `tokenmill chat` on a real terminal."""

import os
import pty
import re
import select
import signal
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = os.environ.get("TOKENMILL_PROGRAM", ROOT / "target/debug/tokenmill")
UP = "\x1b[A"

# The line editor turns bracketed paste on, and then shows its prompt.
READY = r"\x1b\[\?2004h.*(> |\[Y/n\] )"


@contextmanager
def chat(home):
    """Gives a function that types some keys, and returns what is shown until a pattern is found."""
    pid, terminal = pty.fork()
    if pid == 0:
        words = ["tokenmill", "chat", ROOT / "tests/fixtures/tiny/qwen3", "-c", "128", "-n", "2"]
        os.execve(PROGRAM, words, {"HOME": str(home), "TERM": "xterm", "NO_COLOR": "1"})

    def type_keys(keys, awaited=READY):
        os.write(terminal, keys.encode())
        shown = ""
        while not re.search(awaited, shown, re.DOTALL):
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 4096).decode(errors="replace")
        return shown

    try:
        type_keys("")
        yield type_keys
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(terminal)


def test_lines_are_recalled_in_a_later_chat_and_only_their_owner_may_read_them(tmp_path):
    with chat(tmp_path) as type_keys:
        type_keys("Remember me\r")
        type_keys(" Forget me\r")
    with chat(tmp_path) as type_keys:
        assert "Remember me" in type_keys(UP, " me")
    assert (tmp_path / ".local/state/tokenmill/history").stat().st_mode & 0o077 == 0


def test_a_full_context_brings_an_offer_and_the_dropped_turns_are_named(tmp_path):
    with chat(tmp_path) as type_keys:
        assert any("Drop the oldest turns" in type_keys(f"Question {turn}\r") for turn in range(20))
        assert "was not sent" in type_keys("n\r")
        assert "Drop the oldest turns" in type_keys("Question again\r")
        shown = type_keys("\r")
        assert '"Question 0"' in shown and "ended:" in shown
