"""Trained embedding and rerank models, through the OpenAI client, against their own libraries."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.servers import wait_until

pytestmark = pytest.mark.slow

TEXTS = [
    f"Text {number} is about {'many different things, ' * (number % 7) ** 2}cats." for number in range(62)
]
TEXTS += ["", "Ça va 😀"]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def test_minilm(server, client):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    server.client.start("b", server.add(f"hf:{repository}"), threads=1)
    expected = SentenceTransformer(repository).encode(TEXTS)

    def embed(number):
        form = {"encoding_format": "float"} if number % 2 else {}  # The client's default is base64.
        return client.embeddings.create(model="b", input=TEXTS[number], **form).data[0].embedding

    np.testing.assert_allclose([embed(0), embed(1), server.output("b", TEXTS[2])], expected[:3], atol=1e-4)
    with ThreadPoolExecutor(32) as pool:
        np.testing.assert_allclose([*pool.map(embed, range(len(TEXTS)))], expected, atol=1e-4)
    usage = client.embeddings.create(model="b", input=["word " * 300, "word"]).usage
    assert (usage.prompt_tokens, usage.truncated_inputs) == (256 + 3, 1)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="b", input=[[15339, 1917]])
    [listed] = client.models.list()
    assert (listed.id, listed.dimensions, listed.max_model_len, listed.modalities) == (
        "b",
        384,
        256,
        ["text"],
    )

    with ThreadPoolExecutor() as pool:
        large = pool.submit(client.embeddings.create, model="b", input=[TEXTS[1], TEXTS[7]] * 1000)
        wait_until(lambda: server.client.backend("b")["queue"])
        embed(0)
        assert (
            server.client.backend("b")["queue"] > 1000
        )  # The small one is done; most of the large one waits.
    np.testing.assert_allclose(
        [each.embedding for each in large.result().data], expected[[1, 7] * 1000], atol=1e-4
    )
    [health] = server.client.health()["backends"]
    assert min(health["costs"]["seconds_per_token"], health["startup"]["load_seconds"]) > 0
    assert max(map(int, health["batch_sizes"])) > 1


def test_cross_encoder(server):
    repository, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    documents = ["Berlin has museums.", "Berlin has 3.5 million inhabitants.", "", "cats " * 600]
    server.client.start("b", server.add(f"hf:{repository}"), threads=1)
    expected = CrossEncoder(repository).rank(query, documents)
    body = {"query": query, "documents": documents, "top_n": 3, "return_documents": True}
    assert server.http.post("/v1/rerank", json=body).json()["results"] == [
        {
            "index": each["corpus_id"],
            "relevance_score": pytest.approx(float(each["score"]), abs=1e-4),
            "document": {"text": documents[each["corpus_id"]]},
        }
        for each in expected[:3]
    ]
    assert server.output("b", {"query": query, "document": documents[1]}) == pytest.approx(
        expected[0]["score"], abs=1e-4
    )
    refusal = server.http.post("/v1/rerank", json={"query": query, "documents": ["a", 1]})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "documents[1]")


def test_dinov2(server, client):
    repository = "facebook/dinov2-small"
    server.client.start("b", server.add(f"hf:{repository}"), threads=1)
    picture, buffer = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 40).convert("RGB"), io.BytesIO()
    picture.save(buffer, "PNG")
    pixels = transformers.AutoImageProcessor.from_pretrained(repository)(picture, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(repository)(**pixels).pooler_output[0]
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    vectors = [
        client.embeddings.create(model="b", input=url).data[0].embedding,
        server.output("b", buffer.getvalue()),
    ]
    np.testing.assert_allclose(vectors, [expected] * 2, atol=1e-3)
    for cause, text in (
        ("takes a picture", "some words"),
        ("takes pictures, not video", "data:video/mp4;base64,AAAA"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            client.embeddings.create(model="b", input=text)
