"""The APIs that clients speak, without HTTP: a request's body is an `Ask`, which gives a `Reply`.

    reply = parse(ROUTES["/v1/chat/completions"], body).reply(Served(llm, "name"))  # checks, and queues the answers
    text = json_text(reply.whole())                                                 # waits for them

`as_api_error` gives the status and the body for whatever these raise.

    openai/, anthropic/, tokens.py     the routes, each an `Ask` with its fields and a `Reply` with its response
    ollama/, llama_server/             likewise, for the apps and editors that speak only these
    asks.py                            their base classes, and the sampling fields that all share
    fields.py, settings.py             which of the other fields are ignored, and which are refused
    pictures.py                        gives every spelling of a picture one form, which cannot name a file
    truncation.py                      drops the oldest turns of a conversation that does not fit
    gaps.py                            encodes a prefix and a suffix, for the model to fill in the middle
    history.py, models.py              the stored responses, and the bodies of /v1/models
    answers.py                         runs a request's prompts on the `LLM`, and gives neutral events

To add a field, declare it on the route's `Ask`. If it shapes the prompt, pass it on in that class's `reply`. If it
shapes the answer, add it in `options`, which OpenAI's two completion routes have from `ChoicesAsk`. A sampling field
for all routes goes in `SamplingAsk`: declare it, and name it in `sampling`. List it in docs/server.md.

To add an API, write a package like anthropic/ and give its `Ask` a line in `ROUTES`. The server and batch jobs both
read that table.
"""

from pyggml.api.anthropic import CountAsk, MessagesAsk
from pyggml.api.asks import Ask, Reply, Served, json_text, parse
from pyggml.api.errors import ApiError, as_api_error
from pyggml.api.llama_server.infill import InfillAsk
from pyggml.api.ollama import EmbedAsk, GenerateAsk, OllamaChatAsk, OneEmbeddingAsk
from pyggml.api.openai.chat import ChatAsk
from pyggml.api.openai.completions import TextAsk
from pyggml.api.openai.embeddings import EmbeddingsAsk, RerankAsk
from pyggml.api.openai.responses import ResponsesAsk
from pyggml.api.tokens import DetokenizeAsk, TokenizeAsk

ROUTES: dict[str, type[Ask]] = {
    "/v1/chat/completions": ChatAsk,
    "/v1/completions": TextAsk,
    "/v1/responses": ResponsesAsk,
    "/v1/messages": MessagesAsk,
    "/v1/messages/count_tokens": CountAsk,
    "/v1/embeddings": EmbeddingsAsk,
    "/v1/rerank": RerankAsk,
    "/tokenize": TokenizeAsk,
    "/detokenize": DetokenizeAsk,
    "/infill": InfillAsk,
    "/api/chat": OllamaChatAsk,
    "/api/generate": GenerateAsk,
    "/api/embed": EmbedAsk,
    "/api/embeddings": OneEmbeddingAsk,
}

__all__ = ["ROUTES", "ApiError", "Ask", "Reply", "Served", "as_api_error", "json_text", "parse"]
