"""Starts a real vLLM or SGLang server with SmolLM2 on the CPU, and talks to it over HTTP."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
BATCH = 64
_START_SECONDS = 600
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_VARIABLES = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["HF_HUB_OFFLINE", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


class Answer(NamedTuple):
    text: str
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """For each step, those of the chosen token and of the likeliest."""
    has_ended: bool


def model_folder():
    return Path(sys.prefix, "model").read_text().strip()


def free_port():
    """Also brings up the namespace's loopback, and refuses a network that leads anywhere."""
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        raise RuntimeError("start servers through tests/engines/run, which isolates the network")
    with socket.socket() as listener:
        fcntl.ioctl(listener, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", _UP))
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1] % 20_000 + 10_000  # SGLang adds to it for other ports.


class Server:
    """A context manager. `plugins` maps entry-point groups to functions on the PYTHONPATH."""

    def __init__(self, folder, mode, *options, plugins=None, **variables):
        self.port, self._log = free_port(), Path(folder, "log")
        metadata = Path(folder, "helpers-0.dist-info")
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: helpers\nVersion: 0\n")
        points = [f"[{group}]\nhelper = {name}\n" for group, name in (plugins or {}).items()]
        (metadata / "entry_points.txt").write_text("".join(points))
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TRITON_", "NUMBA_", "MASKOPS_", "PYTEST_", "VLLM_"))
        }
        path = os.pathsep.join([str(folder), str(HERE), variables.pop("PYTHONPATH", str(HERE))])
        variables = {"MASKOPS_ENGINE": mode, "PYTHONPATH": path, **self.variables, **variables}
        address = ["--served-model-name", "m", "--host", "127.0.0.1", "--port", str(self.port)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*self.command(), *address, *options],
                env=inherited | _VARIABLES | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def __enter__(self):
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.ready_line in self.log:
                return self
            time.sleep(0.5)
        self.__exit__()
        raise RuntimeError(f"the server did not start:\n{self.log[-6000:]}")

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def post(self, path, body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=600) as response:
            return json.load(response)

    def together(self, requests):
        """Sends the requests at once. A request that fails gives its HTTP status."""

        def ask(request):
            try:
                return self.generate(**request)[0]
            except urllib.error.HTTPError as error:
                return error.code

        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(ask, requests))


class VllmServer(Server):
    """The GPU runner, with its Triton kernels interpreted."""

    ready_line = "Application startup complete"
    variables = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}  # noqa: RUF012

    def command(self):
        return [
            Path(sys.executable).with_name("vllm"), "serve", model_folder(), "--enforce-eager",
            "--max-model-len=512", f"--max-num-seqs={BATCH}", "--no-enable-prefix-caching",
            "--kv-cache-memory-bytes=400000000",
        ]  # fmt: skip

    def generate(
        self, prompt, tokens, copies=1, schema=None, regex=None, logprobs=None, **settings
    ):
        body = {"model": "m", "prompt": [prompt] * copies, "max_tokens": tokens, **settings}
        body |= {"logprobs": logprobs, "return_token_ids": True, "return_tokens_as_token_ids": True}
        if schema or regex:
            body["structured_outputs"] = {"json": schema} if schema else {"regex": regex}
        answers = []
        for choice in self.post("/v1/completions", body)["choices"]:
            steps = choice["logprobs"]["top_logprobs"] if choice["logprobs"] else []
            steps = [{int(name.split(":")[1]): step[name] for name in step} for step in steps]
            has_ended = choice["finish_reason"] == "stop"
            answers.append(Answer(choice["text"], choice["token_ids"], steps, has_ended))
        return answers


class VllmCpuServer(VllmServer):
    """The runner that Arm machines use. It has no Triton, so its times mean something."""

    variables = {}  # noqa: RUF012

    def __init__(self, *arguments, plugins=None, **variables):
        platform = {"vllm.platform_plugins": "vllm_cpu_platform:register"}
        super().__init__(*arguments, plugins=platform | (plugins or {}), **variables)


class SglangServer(Server):
    ready_line = "The server is fired up"
    variables = {"SGLANG_USE_CPU_ENGINE": "1"}  # noqa: RUF012

    def command(self):
        return [
            sys.executable, HERE / "launch_sglang.py", "--model-path", model_folder(),
            "--device=cpu", "--attention-backend=torch_native", "--max-total-tokens=16384",
            "--context-length=512", f"--max-running-requests={BATCH}", "--sleep-on-idle",
            "--disable-overlap-schedule",
        ]  # fmt: skip

    def generate(self, prompt, tokens, copies=1, schema=None, logprobs=None, seed=None, **settings):
        body = {"text": [prompt] * copies, "return_logprob": logprobs is not None}
        body["top_logprobs_num"] = logprobs or 0
        if "custom_logit_processor" in settings:
            body["custom_logit_processor"] = settings.pop("custom_logit_processor")
        settings |= {"max_new_tokens": tokens, "json_schema": schema and json.dumps(schema)}
        body["sampling_params"] = settings | {"sampling_seed": seed}
        answers = []
        for result in self.post("/generate", body):
            info = result["meta_info"]
            chosen = info.get("output_token_logprobs", [])
            pairs = zip(chosen, info.get("output_top_logprobs") or [[]] * len(chosen), strict=True)
            steps = [{entry[1]: entry[0] for entry in (own, *tops)} for own, tops in pairs]
            has_ended = info["finish_reason"]["type"] == "stop"
            answers.append(Answer(result["text"], result["output_ids"], steps, has_ended))
        return answers
