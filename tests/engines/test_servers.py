"""The plugins in real servers, over HTTP, beside the same server with the plugin off."""

import importlib.util
import json
import math
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest
from servers import SglangServer, VllmCpuServer, VllmServer

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Tokyo", "Lima"]}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}
REGEX = "[0-9]{4}-[a-z]{3,6}"
REPEATS = "(red, green, blue, ){3}(red|pink)"
JSON = {"prompt": "The capital of Japan, in JSON: ", "tokens": 40, "schema": SCHEMA}
YEAR = {"prompt": "The year and month: ", "tokens": 16, "regex": REGEX}
FREE = {"prompt": "Once upon a time", "tokens": 8}
GREEDY = {
    "schema": JSON,
    "regex": YEAR,
    "free": FREE,
    "drafts": {"prompt": "red, green, blue, red, green, blue, ", "tokens": 32, "regex": REPEATS},
    "penalties": {
        **FREE,
        "prompt": "a a a a a a",
        "repetition_penalty": 1.9,
        "presence_penalty": 1,
    },
    "penalties and regex": {**YEAR, "frequency_penalty": 2.0},
    "bias": {**YEAR, "logit_bias": {"39": 50, "198": 100}},  # "7", and a forbidden line feed.
    "logprobs": {**YEAR, "logprobs": 3},
}
SAMPLED = {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
FIRST_STEP = {"prompt": "My favourite digit is ", "tokens": 1, "regex": "[0-9]"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


class Setup(NamedTuple):
    engine: str
    mode: str
    grammars: str = "xgrammar"
    variant: str = ""

    def start(self, folder, **variables):
        options, server = ["--dtype=float32"], SglangServer
        if self.engine == "sglang":
            options += [f"--grammar-backend={self.grammars}", "--enable-custom-logit-processor"]
            options.append("--constrained-json-disable-any-whitespace")
        else:
            backend = self.grammars.removeprefix("ll")
            config = json.dumps({"backend": backend, "disable_any_whitespace": True})
            options += [f"--structured-outputs-config={config}", "--max-logprobs=10"]
            options += {
                "": ["--logits-processors=spies:VllmFiller"],
                "ngram": [f"--speculative-config={json.dumps(NGRAM)}"],
            }.get(self.variant, [])
            server = VllmCpuServer if self.variant == "cpu-runner" else VllmServer
        plugins = dict.fromkeys(["vllm.general_plugins", "sglang.srt.plugins"], "spies:watch")
        return server(
            folder, self.mode, *options, plugins=plugins, CALLS_FILE=folder / "calls", **variables
        )


SETUPS = [
    Setup("vllm", "mask"),
    Setup("vllm", "sample"),
    Setup("vllm", "sample", variant="cpu-runner"),
    Setup("vllm", "sample", "llguidance", "ngram"),
    Setup("sglang", "mask"),
    Setup("sglang", "sample"),
    Setup("sglang", "sample", "llguidance"),
]


def pytest_generate_tests(metafunc):
    if "setup" in metafunc.fixturenames:
        own = [setup for setup in SETUPS if setup.engine == metafunc.config.getoption("engine")]
        names = ["-".join(filter(None, setup)) for setup in own]
        metafunc.parametrize("setup", own, ids=names, scope="module")


def dead_end(engine, fill):
    if engine == "vllm":
        return {**YEAR, "temperature": 0, "vllm_xargs": {"fill": fill}}
    from spies import SglangFiller

    processor = {"custom_logit_processor": SglangFiller.to_str(), "custom_params": {"fill": fill}}
    return {**YEAR, "temperature": 0, **processor}


@pytest.fixture(scope="module")
def plain_answers():
    return {}


@pytest.fixture(scope="module")
def plain(setup, plain_answers, tmp_path_factory):
    """What the engine answers with the plugin off."""
    if setup.grammars not in plain_answers:
        folder = tmp_path_factory.mktemp("off")
        with Setup(setup.engine, "", setup.grammars).start(folder) as server:
            requests = {name: {**request, "temperature": 0} for name, request in GREEDY.items()}
            requests["first step"] = {**FIRST_STEP, "temperature": 1, "logprobs": 10}
            requests["tempered"] = {**YEAR, "temperature": 0.5, "top_p": 1e-6, "logprobs": 3}
            requests["dead end"] = dead_end(setup.engine, "-inf")
            if setup.engine == "vllm":  # SGLang's own seeded sampler needs a GPU build.
                requests["seeded"] = {**YEAR, **SAMPLED, "seed": 1}
            answers = {name: server.together([request])[0] for name, request in requests.items()}
            assert "maskops 0." not in server.log
        assert not (folder / "calls").exists()
        plain_answers[setup.grammars] = answers
    return plain_answers[setup.grammars]


@pytest.fixture(scope="module")
def running(setup, plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("on")
    with setup.start(folder) as server:
        yield server, folder / "calls"


@pytest.fixture
def server(running):
    running[1].write_text("")
    return running[0]


@pytest.fixture
def calls(running, server):
    """Gives the kinds of call that maskops has served in this test, with their most rows."""

    def read():
        lines = [line.split() for line in running[1].read_text().splitlines()]
        return {kind: int(rows) for kind, rows in sorted(lines, key=lambda line: int(line[1]))}

    return read


def assert_same_logprobs(ours, theirs):
    assert ours.tokens == theirs.tokens
    assert len(ours.logprobs) == len(ours.tokens)
    for own, expected in zip(ours.logprobs, theirs.logprobs, strict=True):
        allowed = {token: value for token, value in expected.items() if value > -1000}
        assert {t: v for t, v in own.items() if v > -1000} == pytest.approx(allowed, abs=2e-3)


def test_one_line_names_the_mode_and_the_backend(setup, server):
    lines = re.findall(r"maskops [\d.]+: (.*)", server.log)
    assert lines == [f"mode {setup.mode}, backend cpu-numba"]


def test_greedy_tokens_stay_the_same_in_a_mixed_batch(setup, server, plain, calls):
    answers = server.together([{**request, "temperature": 0} for request in GREEDY.values()])
    answers = dict(zip(GREEDY, answers, strict=True))
    assert {n: a.tokens for n, a in answers.items()} == {n: plain[n].tokens for n in GREEDY}
    jsonschema.validate(json.loads(answers["schema"].text), SCHEMA)
    assert answers["bias"].text.startswith("7777-")
    assert answers["penalties and regex"].tokens != answers["regex"].tokens
    assert_same_logprobs(answers["logprobs"], plain["logprobs"])
    assert calls()["mask"] > 1
    assert ("draw" in calls()) == (setup.mode == "sample")


def test_plain_requests_are_masked_in_the_draw(setup, server, plain, calls):
    names = ["regex", "free", "schema"]
    answers = server.together([{**GREEDY[name], "temperature": 0} for name in names])
    assert [answer.tokens for answer in answers] == [plain[name].tokens for name in names]
    if setup.mode == "mask":
        assert set(calls()) == {"mask"}
    elif setup.variant != "ngram":
        assert set(calls()) - {"draw"} == {"fused"}


def test_drafts_are_masked(setup, server, plain, calls):
    (answer,) = server.generate(**GREEDY["drafts"], temperature=0)
    assert answer.tokens == plain["drafts"].tokens
    assert re.fullmatch(REPEATS, answer.text)
    assert (max(calls().values()) > 1) == (setup.variant == "ngram")


def test_sampled_answers_fit_their_grammars(server):
    hot = {"temperature": 2.0}
    requests = [JSON | SAMPLED, YEAR | hot, FREE | hot, JSON | hot, YEAR | SAMPLED]
    for request, answer in zip(requests, server.together(requests), strict=True):
        if "schema" in request:
            jsonschema.validate(json.loads(answer.text), SCHEMA)
        elif "regex" in request:
            assert re.fullmatch(REGEX, answer.text)


def test_logprobs_at_a_temperature_are_the_engines(server, plain):
    (answer,) = server.generate(**YEAR, temperature=0.5, top_p=1e-6, logprobs=3)
    assert_same_logprobs(answer, plain["tempered"])


def test_a_seed_gives_one_answer_in_any_batch(setup, server, plain):
    if setup.variant == "ngram" or (setup.engine, setup.mode) == ("sglang", "mask"):
        pytest.skip("the engine's own sampler draws some or all of these tokens")
    seeded = [{**YEAR, **SAMPLED, "seed": seed} for seed in (1, 2, 3)]
    alone = [server.generate(**request)[0].tokens for request in seeded]
    others = [{**FREE, "temperature": 1, "logprobs": 1}, GREEDY["penalties"], JSON]
    assert [answer.tokens for answer in server.together(others + seeded)[3:]] == alone
    assert len(set(map(tuple, alone))) == 3
    if setup.mode == "mask":
        assert alone[0] == plain["seeded"].tokens


def test_draws_follow_the_engines_order_of_filters(setup, server, plain):
    if (setup.engine, setup.mode) == ("vllm", "mask") or setup.grammars != "xgrammar":
        pytest.skip("slow, and other setups cover the draw")
    logprobs = sorted(plain["first step"].logprobs[0].items(), key=lambda pair: -pair[1])
    weights = [math.exp(value / 2) for _, value in logprobs[:10]]
    total = sum(weights[:5] if setup.engine == "vllm" else weights)
    kept = [weight for n, weight in enumerate(weights[:5]) if sum(weights[:n]) < 0.7 * total]
    assert (len(kept) < 5) == (setup.engine == "vllm")  # So the two orders can be told apart.

    settings = {"temperature": 2, "top_k": 5, "top_p": 0.7, "copies": 64}
    counts = Counter(
        a.tokens[0] for _ in range(5) for a in server.generate(**FIRST_STEP, **settings)
    )
    due = {token: 320 * w / sum(kept) for (token, _), w in zip(logprobs, kept, strict=False)}
    assert set(counts) == set(due)
    assert sum((counts[token] - n) ** 2 / n for token, n in due.items()) < 35  # 1 in 2 million.


@pytest.mark.parametrize("fill", ["-inf", "nan"])
def test_a_row_with_no_token_ends_as_it_would_and_harms_no_other(setup, server, plain, fill):
    if setup.variant:
        pytest.skip("this runner takes no logits processor")
    if (setup.engine, setup.mode, fill) == ("vllm", "mask", "nan"):
        pytest.skip("vLLM's own sampler crashes Triton's interpreter on NaN")
    healthy = [{**GREEDY[name], "temperature": 0} for name in ("schema", "free")]
    *answers, spoiled = server.together([*healthy, dead_end(setup.engine, fill)])
    assert [answer.tokens for answer in answers] == [plain["schema"].tokens, plain["free"].tokens]
    assert spoiled == plain["dead end"]
    assert server.generate(**YEAR, temperature=0)[0].tokens == plain["regex"].tokens


def test_an_unknown_mode_stops_the_server(request, tmp_path):
    engine = request.config.getoption("engine")
    with pytest.raises(RuntimeError, match=f"expected mask or sample.*works with {engine} "):
        Setup(engine, "smaple").start(tmp_path).__enter__()


def test_an_engine_with_another_call_site_stops_the_server(request, tmp_path):
    engine = request.config.getoption("engine")
    installed = Path(importlib.util.find_spec(engine).origin).parent
    copy = shutil.copytree(
        installed, tmp_path / engine, copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    sampler = copy / {"vllm": "v1/worker/gpu/sample", "sglang": "srt/layers"}[engine] / "sampler.py"
    source = sampler.read_text()
    sampler.unlink()
    sampler.write_text(re.sub(r"(def (sample|forward)\(\s*self,)", r"\1 top_n_sigma,", source))
    with pytest.raises(RuntimeError, match=f"works with {engine} .* differs in .*Sampler"):
        Setup(engine, "sample").start(tmp_path).__enter__()
