"""A real Ollama on loopback, which can reach nothing else."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.request

from support.needs import need
from support.runs import wait_until


class Ollama:
    def __init__(self, address, environment):
        self._address, self._environment = address, environment
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def command(self, *words):
        return subprocess.run(["ollama", *map(str, words)], env=self._environment, capture_output=True, text=True)

    def ask(self, path, **body):
        body |= {"stream": False, "options": {"num_thread": 1, "num_ctx": 512} | body.get("options", {})}
        with self._opener.open(f"http://{self._address}/api/{path}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    def prompt(self, model, messages):
        return self.ask("chat", model=model, messages=messages, _debug_render_only=True)["_debug_info"][
            "rendered_template"
        ]

    def tokens(self, model, text):
        """Its tokens for the text, and then one that it generated, unless that is an end token."""
        return self.ask("generate", model=model, prompt=text, template="{{ .Prompt }}", options={"num_predict": 1})[
            "context"
        ]


@contextlib.contextmanager
def running_ollama(home):
    need(shutil.which("ollama"), "needs ollama; .ci/run shows how to install it")
    with socket.socket() as deaf, socket.socket() as free:
        deaf.bind(("127.0.0.1", 0))  # it never listens, so as a proxy it refuses every request
        free.bind(("127.0.0.1", 0))
        proxy, address = (f"127.0.0.1:{one.getsockname()[1]}" for one in (deaf, free))
        free.close()
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
        environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{proxy}")
        with (home / "ollama.log").open("w") as log:
            server = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)
        try:
            ollama = Ollama(address, environment)
            wait_until(lambda: ollama.command("list").returncode == 0)
            yield ollama
        finally:
            server.terminate()  # it ends its runners
            server.wait()
