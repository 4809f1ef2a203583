"""Loaded into a server under test: notes what maskops is asked to do, and can spoil a row."""

import os


def watch():
    """A general plugin for either engine. Appends a line to a file for each call."""
    from maskops.ops import masking, sampling

    original = masking.run_call

    def noted(features, settings, logits, bitmask, *rest):
        kind = "mask" if features is None else "draw" if bitmask is None else "fused"
        with open(os.environ["CALLS_FILE"], "a") as calls:
            print(kind, len(logits), file=calls)
        return original(features, settings, logits, bitmask, *rest)

    masking.run_call = sampling.run_call = noted


def __getattr__(name):
    """A logits processor for each engine, which fills a request's row with its "fill"."""
    if name == "VllmFiller":
        from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

        class VllmFiller(LogitsProcessor):
            def __init__(self, *arguments):
                self.fills = {}

            def add_request(self, req_idx, sampling_params):
                self.fills[req_idx] = (sampling_params.extra_args or {}).get("fill")
                return self.fills[req_idx] is not None

            def apply(self, logits, ctx):
                for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
                    if self.fills.get(slot):
                        logits[row] = float(self.fills[slot])
                return logits

        return VllmFiller
    if name == "SglangFiller":
        from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

        class SglangFiller(CustomLogitProcessor):
            def __call__(self, logits, custom_param_list=None):
                for row, parameters in zip(logits, custom_param_list, strict=True):
                    row.fill_(float(parameters["fill"]))
                return logits

        return SglangFiller
    raise AttributeError(name)
