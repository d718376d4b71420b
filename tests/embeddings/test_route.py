"""The fields of /v1/embeddings, with a model that always gives the same vectors."""

import base64
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.server.embedded import embedded


@pytest.fixture(scope="module")
def post():
    async def embed(texts):
        return SimpleNamespace(vectors=np.array([[3, 4, 12], [0, 0, 1]], np.float32), tokens=2)

    async def running():
        return SimpleNamespace(name="e", folder=Path("e"), embedder=SimpleNamespace(embed=embed, dimensions=3))

    with embedded() as server:
        server.services.embeddings.running = running
        yield lambda **fields: server.http.post("/v1/embeddings", json={"input": ["a", "b"]} | fields)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dimensions": 2}, [[0.6, 0.8], [0, 0]]),
        ({"output_dimension": 1}, [[1], [0]]),
        ({"dimensions": 3}, [[3, 4, 12], [0, 0, 1]]),
        ({"normalize": True}, [[3 / 13, 4 / 13, 12 / 13], [0, 0, 1]]),
        ({"dimensions": None, "user": "me", "modality": "text", "mine": [1]}, [[3, 4, 12], [0, 0, 1]]),
    ],
)
def test_fewer_dimensions_are_the_first_ones_normalised_again(post, fields, expected):
    types = pytest.importorskip("openai.types")
    reply = types.CreateEmbeddingResponse.model_validate(post(**fields).json(), strict=True)
    np.testing.assert_allclose([entry.embedding for entry in reply.data], expected, atol=1e-6)
    packed = [base64.b64decode(entry["embedding"]) for entry in post(**fields, encoding_format="base64").json()["data"]]
    np.testing.assert_allclose([np.frombuffer(data, "<f4") for data in packed], expected, atol=1e-6)


@pytest.mark.parametrize("dimensions", [0, -1, 4])
def test_dimensions_that_the_model_lacks_are_refused(post, dimensions):
    response = post(dimensions=dimensions)
    assert response.status_code == 400 and "from 1 to 3" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("truncate_prompt_tokens", 8), ("output_dtype", "int8"), ("normalize", False), ("input_type", "query")],
)
def test_a_field_that_would_change_the_vectors_is_refused(post, name, value):
    response = post(**{name: value})
    assert response.status_code == 400 and response.json()["error"]["param"] == name


@pytest.mark.parametrize("ids", [[9906, 1917], [[9906, 1917], [15339]], list(range(3000))])
def test_token_ids_are_refused_with_the_way_out_for_langchain(post, ids):
    response = post(input=ids)
    assert response.status_code == 400 and "check_embedding_ctx_length=False" in response.text
