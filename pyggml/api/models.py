"""What a route may know of the models without loading one, and the bodies of /v1/models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from pyggml.api.fields import Json


@dataclass(frozen=True)
class Header:
    """What a model's files say of it."""

    metadata: Mapping[str, Any]  # under GGUF's keys, without the vocabulary's long lists
    chat_template: str | None
    max_tokens: int | None  # the length that it was trained on, if it says
    generates: bool
    embeds: bool
    reranks: bool
    sees: bool
    fills_gaps: bool = False  # whether it takes a suffix
    n_parameters: int = 0  # 0 if not known
    weight_type: str = ""  # that of its largest matrix


@dataclass(frozen=True)
class Offer:
    """A model that requests may name, as it is at this moment."""

    name: str
    n_bytes: int  # of its files
    modified: datetime
    is_loaded: bool
    last_used: datetime | None
    max_tokens: int | None  # that a sequence may have; for a stored model, None until its first use
    read_header: Callable[[], Header]

    @property
    def header(self) -> Header:
        """The first use may read the file, so keep it off the event loop. A damaged file raises an `ApiError`."""
        return self.read_header()


class Catalog(Protocol):
    """The models of a server. Both calls may read folders, so keep them off the event loop."""

    def offers(self) -> list[Offer]:
        """All of them."""

    def find(self, name: str) -> Offer:
        """The one that a request with this `model` gets, or else a 404 that lists them."""


def model_card(offer: Offer) -> Json:
    """The model, with the fields that the clients of OpenAI and of Anthropic read."""
    return {
        "id": offer.name,
        "object": "model",
        "created": int(offer.modified.timestamp()),
        "owned_by": "pyggml",
        "loaded": offer.is_loaded,
        # Anthropic's
        "type": "model",
        "display_name": offer.name,
        "created_at": offer.modified.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": offer.max_tokens,
        "max_tokens": offer.max_tokens,
        # OpenAI has no field for the context. These are OpenRouter's and vLLM's.
        "context_length": offer.max_tokens,
        "max_model_len": offer.max_tokens,
    }


def model_list(cards: Sequence[Json]) -> Json:
    """One page that holds them all."""
    ids = [card["id"] for card in cards] or [None]
    return {"object": "list", "data": list(cards), "has_more": False, "first_id": ids[0], "last_id": ids[-1]}
