"""Runs the engine, and holds its answers against mlx-lm working on one prompt at a time."""

import random
import string
from functools import cache

import mlx.core as mx
import numpy as np
from mlx_lm import load
from mlx_lm.generate import generate_step

from pipeline.engine.engine import Engine
from pipeline.records import Constraint, EngineSettings, Request, Sampling


def text(length, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_letters + " ", k=length))


def ask(model, key, prompt, system=None, seed=0, constraint=None, options=None, **sampling):
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    sampling = Sampling(**{"max_tokens": 12, "logprobs": 0, **sampling})
    return Request(str(key), model, messages, sampling, seed, constraint, **(options or {}))


def start(model, **settings):
    settings = {"batch_size": 4, "prefill_step": 24, "attention": "shared", **settings}
    return Engine(EngineSettings((model,), **settings))


def drain(engine, requests):
    engine.submit(requests)
    answers = {}
    for _ in range(20_000):
        if not engine.pending:
            return [answers[request.key] for request in requests]
        answers |= {answer.key: answer for answer in engine.step()}
    raise AssertionError("the engine made no progress")


def texts(answers):
    assert not [answer.error for answer in answers if answer.error]
    return [answer.text for answer in answers]


def hard_requests(model):
    """Nested prefixes past the window, mixed lengths, repeats, samples, a grammar, long answers."""
    system, document = text(30, 1), text(25, 2)
    requests = [
        ask(model, i, document * (i % 2) + text(1 + 5 * i, i), system, max_tokens=3 + 2 * i)
        for i in range(5)
    ]
    requests += [ask(model, f"n{i}", document, system, seed=i, temperature=1.0) for i in range(2)]
    requests.append(ask(model, "long", "x", max_tokens=50))
    digits = Constraint("regex", r"[a-f]{3} and then [0-9]{4}")
    requests.append(ask(model, "grammar", text(9), system, constraint=digits, max_tokens=30))
    return requests


@cache
def stock(name, adapter_path=None):
    return load(name, adapter_path=adapter_path)


def _prompt(request):
    _, tokenizer = stock(request.model.name, request.model.adapter_path)
    if not tokenizer.has_chat_template:
        return tokenizer.encode(request.messages[-1]["content"])
    return tokenizer.apply_chat_template(request.messages, add_generation_prompt=True)


def greedy_text(request):
    name, adapter = request.model.name, request.model.adapter_path
    return _greedy_text(name, adapter, tuple(_prompt(request)), request.sampling.max_tokens)


@cache
def _greedy_text(name, adapter_path, prompt, max_tokens):
    model, tokenizer = stock(name, adapter_path)
    tokens = []
    for token, _ in generate_step(mx.array(prompt), model, max_tokens=max_tokens):
        if token in tokenizer.eos_token_ids:
            break
        tokens.append(token)
    return tokenizer.decode(tokens)


def logprob_errors(request, answer):
    """How far each of the answer's log-probabilities is from the stock model's."""
    model, tokenizer = stock(request.model.name, request.model.adapter_path)
    prompt = _prompt(request)
    tokens = [tokenizer.convert_tokens_to_ids(entry["token"]) for entry in answer.logprobs]
    logits = model(mx.array([prompt + tokens]))[0, len(prompt) - 1 : -1].astype(mx.float32)
    expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    got = [entry["logprob"] for entry in answer.logprobs]
    return np.abs(expected[np.arange(len(tokens)), tokens] - got)


def check_exact(requests, answers):
    texts(answers)
    for request, answer in zip(requests, answers, strict=True):
        if answer.logprobs:
            assert logprob_errors(request, answer).max() < 2e-3, request.key
        if not request.sampling.temperature and not request.constraint:
            assert answer.text == greedy_text(request), request.key
