"""Threads, asyncio, signals and fork."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenmill

GREEDY = {"temperature": 0, "max_tokens": 20}
PROMPTS = [f"mill {number}" for number in range(8)]


def start(script, *arguments):
    command = [sys.executable, "-u", "-c", f"import os, sys, tokenmill\n{script}", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_threads_and_tasks_share_a_model(model):
    expected = [model.generate(prompt, **GREEDY).text for prompt in PROMPTS]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **GREEDY).text, PROMPTS)) == expected

    async def read(prompt):
        return "".join([token.text async for token in model.stream(prompt, **GREEDY)])

    async def read_all():
        return await asyncio.gather(*map(read, PROMPTS))

    assert asyncio.run(read_all()) == expected


def test_another_thread_runs_during_a_call_and_can_stop_it(endless):
    stream = tokenmill.Model(endless).stream("mill", ignore_eos=True)
    threading.Timer(0.1, stream.close).start()
    assert stream.finish().stop_reason == "cancelled"


def test_a_cancelled_task_frees_its_slot(endless):
    model = tokenmill.Model(endless, parallel=1)

    async def give_up_and_ask_again():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.generate_async("mill", ignore_eos=True), 0.1)
        return await asyncio.wait_for(model.generate_async("mill", **GREEDY), 60)

    assert asyncio.run(give_up_and_ask_again()).output_ids


@pytest.mark.parametrize(
    "call",
    [
        "model.generate('mill', ignore_eos=True)",
        "model.generate_batch(['mill'] * 9, ignore_eos=True, progress=False)",
        "model.logits([7, 8] * 200_000)",
        "model.score([7, 8] * 200_000)",
    ],
)
def test_ctrl_c_stops_a_call_and_the_model_goes_on(endless, call):
    script = f"""
model = tokenmill.Model(sys.argv[1], parallel=1, context=500_000)
try:
    print("started")
    {call}
except KeyboardInterrupt:
    print(len(model.generate("mill", max_tokens=3, ignore_eos=True).output_ids))
"""
    child = start(script, endless)
    assert child.stdout.readline() == "started\n"
    time.sleep(0.5)
    child.send_signal(signal.SIGINT)
    assert child.communicate(timeout=30) == ("3\n", "")


def test_a_forked_child_gets_an_error_and_can_exit(fixtures):
    script = """
model = tokenmill.Model(sys.argv[1])
stream, session = model.stream("mill", max_tokens=400, ignore_eos=True), model.session()
if os.fork() == 0:
    for call in [lambda: model.generate("mill"), lambda: next(stream), lambda: session.feed([1]), lambda: tokenmill.Model(sys.argv[1])]:
        try:
            call()
        except tokenmill.ForkError as error:
            print("spawn" in str(error))
    del model, stream, session, call
    sys.exit()
print(os.wait()[1], len(stream.finish().output_ids))
"""
    assert start(script, fixtures / "tiny/llama").communicate(timeout=60)[0].split() == ["True"] * 4 + ["0", "400"]


def test_a_child_that_is_forked_before_any_load_has_its_own_model(fixtures):
    script = "if os.fork() == 0: print(tokenmill.Model(sys.argv[1]).generate('mill', max_tokens=2).stop_reason)\nelse: os.wait()"
    assert start(script, fixtures / "tiny/llama").communicate(timeout=60)[0] == "length\n"


def test_the_interpreter_exits_while_replies_are_running(endless):
    script = """
import threading
model = tokenmill.Model(sys.argv[1])
stream = model.stream("mill", ignore_eos=True)
threading.Thread(target=lambda: model.generate("mill", ignore_eos=True), daemon=True).start()
next(stream)
"""
    child = start(script, endless)
    assert (child.communicate(timeout=60), child.returncode) == (("", ""), 0)


def test_the_program_in_the_wheel_stops_on_ctrl_c(endless):
    command = [Path(sys.executable).with_name("tokenmill"), "run", "-m", endless, "--ignore-eos", "--max-tokens", "900000", "mill"]
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    child.stdout.read(1)
    child.send_signal(signal.SIGINT)
    assert b"Traceback" not in child.communicate(timeout=30)[1]
    assert child.returncode == 130
