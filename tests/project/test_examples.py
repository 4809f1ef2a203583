"""The examples that decode with a real model."""

import json
import re
from dataclasses import replace

import pytest
from support import example, needs

pytestmark = [pytest.mark.hub, needs("transformers")]


@needs("xgrammar", "jsonschema")
def test_a_mixed_batch_fits_its_schemas_and_each_request_answers_as_it_would_alone(pretrained):
    import jsonschema

    decoding = example("generate_json")
    answers = decoding.generate(*pretrained, decoding.REQUESTS)
    for request, answer in zip(decoding.REQUESTS, answers, strict=True):
        if request.schema:
            jsonschema.validate(json.loads(answer), request.schema)
    free = decoding.REQUESTS[1]
    same, reseeded = decoding.generate(*pretrained, [free, replace(free, seed=9)])
    assert answers[1] == same != reseeded


@needs("mlx_lm", "llguidance")
def test_mlx_lm_follows_the_regex():
    processor = example("mlx_logits_processor")
    assert re.fullmatch(processor.DATE, processor.generate("Moon landing: "))
