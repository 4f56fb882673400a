"""action=chat, against transformers' greedy answers: piped, on a terminal, and over ssh."""

import contextlib
import io
import os
import pty
import signal

import psutil
import pytest

import stagewise
from stagewise import StagewiseError

from support.chats import generated, open_model, save_chat_model
from support.hosts import raised
from support.runs import TRAIN, wait_until
from support.ssh import Lab

pytestmark = pytest.mark.usefixtures("transformers_imported")
TURNS, TOKENS = ["w1 w2 w3", "w4 ${w5} [w6]=, w7", "w8"], 5


@pytest.fixture
def model(tmp_path):
    """It writes no special token, so its answers are read back as they were written, and they never end."""
    folder = save_chat_model(tmp_path / "model", num_hidden_layers=4, max_position_embeddings=100_000)
    (folder / "generation_config.json").write_text('{"suppress_tokens": [0, 1, 2, 3, 4, 5, 6, 7, 8]}')
    return folder


def job(model, tokens=TOKENS):
    return ["action=chat", "model=huggingface", f"model.name={model}", f"generate.max_new_tokens={tokens}"]


def answers(name, turns, opening=()):
    (model, tokenizer), messages = open_model(name), list(opening)
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=TOKENS)[0, given["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens)})
    return [message["content"] for message in messages if message["role"] == "assistant"]


def assert_nothing_is_computed_twice(lines):
    """All is cached but an answer's last token, which was chosen and never read."""
    assert [line["cached_tokens"] for line in lines] == [
        0,
        *(line["prompt_tokens"] + TOKENS - 1 for line in lines[:-1]),
    ]


def test_piped_turns(model, tmp_path, monkeypatch, capsys):
    too_long = "w1 " * 100_000
    typed = "\ufeff" + "\r\n".join([TURNS[0], " ", too_long, *TURNS[1:], "/clear", TURNS[2], "/bye", "w9"])
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    stagewise.train(stagewise.compose([*job(model), "generate.system=w9 w10"]), tmp_path / "run")
    lines, system = generated(tmp_path / "run"), [{"role": "system", "content": "w9 w10"}]
    expected = [*answers(model, TURNS, system), *answers(model, TURNS[2:], system)]
    assert [line["text"] for line in lines] == expected and len(set(expected)) > 1
    assert_nothing_is_computed_twice(lines[:3])
    shown = capsys.readouterr()
    assert "".join(f"{text}\n" for text in expected[:3]) in shown.out
    assert "The prompt is empty" in shown.err and "The message is left out" in shown.err


def test_a_prompt_is_not_a_conversation(model, tmp_path):
    with pytest.raises(StagewiseError, match="reads its prompts from standard input"):
        stagewise.train(stagewise.compose([*job(model), "generate.prompt=w1"]), tmp_path / "run")


@pytest.mark.parametrize("overrides", [[], ["trainer.resume=run"]])
def test_a_conversation_without_its_model_asks_for_from_run(overrides, tmp_path):
    with pytest.raises(StagewiseError, match="Add from_run=RUN"):
        stagewise.train(stagewise.compose(["action=chat", *overrides]), tmp_path / "run")


@pytest.mark.long
def test_editing_ctrl_c_and_a_restart_on_a_terminal(model, tmp_path, start):
    terminal, its_end = pty.openpty()
    os.set_blocking(terminal, False)
    device, screen = os.ttyname(its_end), bytearray()
    words = [*TRAIN, *job(model, 90_000), "hydra.run.dir=run"]
    command = start("sh", "-c", f'exec "$@" <{device} >{device}', "-", *words, environment={"TERM": "xterm"})

    def await_text(text):
        def is_shown():
            with contextlib.suppress(BlockingIOError):
                screen.extend(os.read(terminal, 1 << 16))
            return text in screen

        wait_until(is_shown, what=repr(text))
        del screen[: screen.index(text) + len(text)]

    def ask_and_interrupt(keys):
        os.write(terminal, keys + b"\r")
        await_text(b"\n")
        await_text(b" w")
        command.process.send_signal(signal.SIGINT)
        await_text(b">>> ")

    await_text(b">>> ")
    os.write(terminal, b"w20")
    await_text(b"w20")
    wait_until(lambda: psutil.Process(command.process.pid).status() == psutil.STATUS_SLEEPING)
    command.process.send_signal(signal.SIGINT)  # this drops the line
    await_text(b">>> ")
    ask_and_interrupt(b"w2\x01w1 ")  # Ctrl-A goes to the line's start
    max(command.family(), key=psutil.Process.create_time).kill()
    os.write(terminal, b"w3\r")
    await_text(b"Building the layers")
    await_text(b"...")
    await_text(b" w")
    command.process.send_signal(signal.SIGINT)
    await_text(b">>> ")
    os.write(terminal, b"\x04")
    await_text(b"Completed")
    command.finish()
    first, second = generated(tmp_path / "run")
    assert (first["prompt"], first["finish_reason"]) == ("w1 w2", "interrupted")
    assert [message["content"] for message in second["prompt"]] == ["w1 w2", first["text"], "w3"]
    os.close(terminal)
    os.close(its_end)


@pytest.mark.long
def test_over_ssh(model, tmp_path, start):
    (tmp_path / "turns").write_text("\n".join(TURNS))
    with raised("lan") as hosts:
        lab = Lab(hosts, start, tmp_path)
        lab.serve("n2")
        words = [*TRAIN, *job(model), "topology=ssh", "topology.hosts=[n2]", f"hydra.run.dir={tmp_path}/run"]
        run = lab.command("sh", "-c", f'cat {tmp_path}/turns | "$@"', "-", *words).finish()
    lines = generated(tmp_path / "run")
    assert [line["text"] for line in lines] == answers(model, TURNS)
    assert_nothing_is_computed_twice(lines)
    assert "prompts: none\n  generated tokens: none" in run.out and "on 2 workers" in run.out
