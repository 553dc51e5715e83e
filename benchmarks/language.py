"""Measure a served language model and an embedding model beside their bare libraries."""

import argparse
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openai
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from rounds import in_turns, report
from sentence_transformers import SentenceTransformer
from servers import free_ports, process

onnxruntime.disable_telemetry_events()

SMOL, MINI = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
STREAMS, TOKENS, ALONE = 16, 96, 4  # `generate` is timed on the first few prompts in each round
ANIMALS = "cat dog owl fox bee elk ant bat cow pig hen ram yak eel emu ape"
CHATS = [[{"role": "user", "content": f"Write a long story about a {a}."}] for a in ANIMALS.split()]
TEXTS = [f"Text {n}. " + "It goes on for a while. " * (n * 7 % 20) for n in range(256)]
QUERIES = [f"How do I reset password number {n}?" for n in range(200)]


def rate(work: Callable[[], int]) -> Callable[[], float]:
    def run() -> float:
        began = time.monotonic()
        return work() / (time.monotonic() - began)

    return run


def generation(client: openai.OpenAI, folder: str, rounds: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True)["input_ids"]
    config = transformers.GenerationConfig(max_new_tokens=TOKENS, eos_token_id=2, pad_token_id=2)
    ours, theirs = {}, {}

    def stream(n: int) -> int:
        options = {"max_tokens": TOKENS, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(
            model="smol", messages=CHATS[n], temperature=0, stream=True, **options
        )
        ours[n] = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return last.usage.completion_tokens

    def generate(n: int) -> int:
        written = model.generate(torch.tensor([prompts[n]]), config)[0, len(prompts[n]) :]
        theirs[n] = tokenizer.decode(written, skip_special_tokens=True)
        return len(written)

    def manager() -> int:
        room = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=256, max_batch_tokens=512
        )
        results = model.generate_batch(prompts, config, room, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values())

    with ThreadPoolExecutor(STREAMS) as pool:
        served = rate(lambda: sum(pool.map(stream, range(STREAMS))))
        alone = rate(lambda: sum(map(generate, range(ALONE))))
        report("16 streams", "tokens/s", in_turns(served, alone, rounds), "generate")
        report("16 streams", "tokens/s", in_turns(served, rate(manager), rounds), "generate_batch")
    for n in range(ALONE, STREAMS):
        generate(n)
    print(f"16 streams {sum(ours[n] == theirs[n] for n in ours)} texts are those of generate")
    one = in_turns(rate(partial(stream, 0)), rate(partial(generate, 0)), rounds)
    report("1 stream", "tokens/s", one, "generate")


def prefix_cache(client: openai.OpenAI, rounds: int) -> None:
    seeds, words = itertools.count(), []

    def first_token(is_new: bool) -> int:
        if is_new:
            words[:] = random.Random(next(seeds)).choices(ANIMALS.split()[:4], k=1000)
        prompt = " ".join([*words, str(next(seeds))])
        return client.completions.create(
            model="smol", prompt=prompt, max_tokens=1
        ).usage.completion_tokens

    first_token(True)
    again, new = (rate(partial(first_token, is_new)) for is_new in (False, True))
    report("known start", "first tokens/s", in_turns(again, new, rounds), "a new prompt")


def embeddings(client: openai.OpenAI, folder: str, rounds: int) -> None:
    """Bare onnxruntime gets the texts of each length in one call, with no padding."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options)
    library = SentenceTransformer(folder, device="cpu")

    def bare(texts: list[str]) -> list[str]:
        by_length = sorted((each.ids for each in tokenizer.encode_batch(texts)), key=len)
        for _, rows in itertools.groupby(by_length, len):
            ids = np.array(list(rows))
            inputs = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            session.run(None, {"input_ids": ids, **inputs})[0].mean(1)
        return texts

    def embed(text: str) -> int:
        return len(client.embeddings.create(model="mini", input=text).data)

    def in_batches(run: Callable[[list[str]], Sized], texts: list[str], size: int) -> int:
        return sum(len(run(texts[at : at + size])) for at in range(0, len(texts), size))

    for clients, texts in ((1, QUERIES), (64, TEXTS)):
        with ThreadPoolExecutor(clients) as pool:
            served = rate(partial(lambda texts: sum(pool.map(embed, texts)), texts))
            for peer, run in (("onnxruntime", bare), ("encode", library.encode)):
                pairs = in_turns(served, rate(partial(in_batches, run, texts, clients)), rounds)
                report(f"embeddings, {clients} at once", "texts/s", pairs, peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, ports = parser.parse_args().rounds, free_ports(1)
    transformers.logging.disable_progress_bar()
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{ports[0]}/v1", api_key="-", max_retries=0)

    def check() -> None:
        try:
            client.embeddings.create(model="mini", input="a")
            client.chat.completions.create(model="smol", messages=CHATS[0], max_tokens=1)
        except openai.APIConnectionError as error:
            raise ConnectionError from error

    with tempfile.TemporaryDirectory() as name:
        for short, model in (("smol", SMOL), ("mini", MINI)):
            patterns = ["*.json", "*.txt", "model.safetensors"]
            shutil.copytree(snapshot_download(model, allow_patterns=patterns), Path(name, short))
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=f"{name}/mini")
        flags = f"--http-port={ports[0]} --allow-grpc=false --allow-metrics=false"
        flags += f" --threads={len(os.sched_getaffinity(0))}"
        command = [sys.executable, "-m", "modelport", "serve", "smol", "mini", *flags.split()]
        with process(command, Path(name), {}, check):
            embeddings(client, f"{name}/mini", rounds)
            prefix_cache(client, rounds)
            generation(client, f"{name}/smol", rounds)


if __name__ == "__main__":
    main()
