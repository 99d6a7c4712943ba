"""A student behind `nestrl serve`'s app, with OpenAI's client in front."""

from contextlib import contextmanager

import openai

from nestrl.serving.predictor import Predictor
from nestrl.serving.serve import chat_app, key_for
from nestrl.serving.server import run_app


@contextmanager
def served(name, key="unused", tools=None, home="runs", kind=Predictor):
    log = []
    with (
        kind(name, tools, "cpu", home, False) as student,
        run_app(chat_app(student, key_for("127.0.0.1"), log.append), "127.0.0.1", 0, "") as root,
        openai.OpenAI(base_url=f"{root}/v1", api_key=key, max_retries=0) as client,
    ):
        client.log, client.root = log, root
        yield client
