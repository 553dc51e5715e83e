"""Answer a question from a few documents: embed them, rerank the nearest, and ask a chat model.

pip install '.[transformers]' openai
modelport serve hf://sentence-transformers/all-MiniLM-L6-v2 \\
    hf://cross-encoder/ms-marco-MiniLM-L6-v2 hf://HuggingFaceTB/SmolLM2-135M-Instruct
python examples/retrieval.py http://localhost:8000
"""

import sys

import numpy as np
import openai
import pydantic

DOCUMENTS = [
    "The office in Lisbon opened in 2019.",
    "The office in Oslo opened in 2021.",
    "Invoices are paid within 30 days.",
    "Oslo's office has a kitchen on the second floor.",
]
QUESTION = "In which year did the Oslo office open?"


class Answer(pydantic.BaseModel):
    year: int


client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none")

embedded = client.embeddings.create(model="all-MiniLM-L6-v2", input=[QUESTION, *DOCUMENTS])
question, *documents = (np.array(item.embedding) for item in embedded.data)
nearest = [DOCUMENTS[at] for at in np.argsort(-(documents @ question))[:3]]

body = {"model": "ms-marco-MiniLM-L6-v2", "query": QUESTION, "documents": nearest, "top_n": 1}
source = client.post("/rerank", body=body, cast_to=object)["results"][0]["document"]["text"]

response = client.responses.parse(
    model="SmolLM2-135M-Instruct", input=f"{source}\n{QUESTION}", text_format=Answer, temperature=0
)
print(f"{response.output_parsed.year}, from: {source}")
