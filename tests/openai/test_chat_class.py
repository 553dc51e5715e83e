"""A user's own class that writes text, on OpenAI's routes."""

import json

import openai
import pytest

from gateways import HELLO, Gateway, client, complaint, endpoint, text_of
from harness import events, wait_for, write

CLASSES = {
    "echo": """
        import json, time

        class Model:
            def predict(self, messages, *, temperature: float = 1, mark: str = ""):
                text = messages[-1]["content"]
                if text == "refuse":
                    raise ValueError("I would rather not")
                if text == "show":
                    yield json.dumps([messages, temperature])
                    return
                try:
                    for word in text.split():
                        yield {"fail": 1}.get(word, word + " ")
                    while mark:
                        yield "."
                        time.sleep(0.01)
                finally:
                    if mark:
                        open(mark, "w").close()
        """,
    "whole": """
        class Model:
            async def predict(self, messages: list[dict], max_tokens: int = 0, **rest) -> str:
                return f"{len(messages)} {max_tokens}"
        """,
    "shout": """
        from collections.abc import AsyncIterator

        class Model:
            async def predict(self, prompt: str) -> AsyncIterator[str]:
                for letter in prompt:
                    yield letter.upper()
        """,
    "spam": """
        class Model:
            def predict(self, messages: list[str]) -> list[int]:
                return [len(message) for message in messages]
        """,
}


@pytest.fixture(scope="module")
def server(folder, door):
    with door(*(write(folder / f"{name}.py", text) for name, text in CLASSES.items())) as running:
        running.openai = client(running)
        yield running


def chat(server, model, text, **options):
    messages = [{"role": "user", "content": text}]
    return server.openai.chat.completions.create(model=model, messages=messages, **options)


def test_it_streams_and_is_cut_as_a_language_model_is(server):
    chunks = list(chat(server, "echo", "a b c", stream=True))
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "a ", "b ", "c ", None]
    for options, text, reason in [
        ({"max_tokens": 3}, "a b c ", "stop"),
        ({"max_tokens": 2}, "a b ", "length"),
        ({"stop": " b c"}, "a", "stop"),
    ]:
        choices = chat(server, "echo", "a b c", n=2, **options).choices
        assert [(c.message.content, c.finish_reason) for c in choices] == [(text, reason)] * 2


def test_it_gets_the_messages_as_text_and_the_fields_that_it_names(server):
    answer = chat(server, "echo", [{"type": "text", "text": "show"}], temperature=0, top_p=0.5)
    assert json.loads(answer.choices[0].message.content) == [
        [{"role": "user", "content": "show"}],
        0,
    ]
    assert text_of(chat(server, "whole", "", max_completion_tokens=9, stream=True)) == "1 9"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_that_takes_a_prompt_is_a_tensor_model_too(server):
    assert server.openai.completions.create(model="shout", prompt="é!").choices[0].text == "É!"
    assert text_of(chat(server, "shout", "hi", stream=True)) == "HI"
    both = server.openai.chat.completions.create(model="shout", messages=HELLO * 2)
    assert both.choices[0].message.content == "USER: HELLO\nUSER: HELLO"
    with server.stream("shout", prompt="ab") as response:
        assert [event["output"] for event in events(response)] == ["A", "B"]


def test_other_classes_stay_what_they_were(server):
    assert server.generate("spam", messages=["a", "bc"]).json()["output"] == [1, 2]
    assert [model.id for model in server.openai.models.list()] == ["echo", "shout", "whole"]
    with pytest.raises(openai.BadRequestError, match="/v2/models/spam"):
        chat(server, "spam", "a")


def test_failures(server):
    with pytest.raises(openai.BadRequestError, match="would rather not"):
        chat(server, "echo", "refuse", stream=True)
    with pytest.raises(openai.BadRequestError, match="`mark` is 5; expected str"):
        chat(server, "echo", "a", extra_body={"mark": 5})
    stream = chat(server, "echo", "a fail", stream=True)
    with pytest.raises(openai.APIError, match="gave a int; expected text"):
        list(stream)
    complaint(server.web.get("/v1/completions"), 405)


def test_a_caller_that_leaves_the_gateway_closes_the_generator(server, tmp_path):
    with Gateway(tmp_path, server, endpoint("echo")) as gateway:
        with gateway.chat(
            "echo", stream=True, extra_body={"mark": str(tmp_path / "closed")}
        ) as stream:
            assert text_of([next(stream), next(stream)]) == "Hello "
        wait_for((tmp_path / "closed").exists)


def test_keys_hold_here_too(door, tmp_path):
    with door(
        write(tmp_path / "m.py", CLASSES["whole"]), env={"MODELPORT_API_KEYS": "k"}
    ) as server:
        server.openai = client(server, "wrong")
        for call in (server.openai.models.list, lambda: chat(server, "m", "a")):
            with pytest.raises(openai.AuthenticationError):
                call()
        server.openai = client(server, "k")
        assert chat(server, "m", "a").choices[0].message.content == "1 0"
