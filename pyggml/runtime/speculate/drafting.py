"""What an `LLM`'s `draft` option means: a drafter for each request, and the head or draft model that they share."""

from __future__ import annotations

import copy
import os

from pyggml.formats import families, open_model
from pyggml.formats.stores.drafts import locate_draft
from pyggml.graph.graph import product_times
from pyggml.kv.sequence import CachedSequence
from pyggml.nn.draft_head import DraftHead
from pyggml.nn.layers import Linear
from pyggml.nn.weights import Weights, refuse_leftovers
from pyggml.runtime.context import Context, decoder_of
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.model import Model
from pyggml.runtime.speculate.draft_head import Head, HeadDrafter
from pyggml.runtime.speculate.draft_model import DraftModel, ModelDrafter, check_vocabularies
from pyggml.runtime.speculate.drafts import BUSY, Dictation, Drafter, Prices
from pyggml.runtime.speculate.shortlist import Shortlist

MAX_GUESS_COST = 0.2  # whoever names a draft model wants it used, even a large one
MAX_KNEE = 7  # however fast the products are, attention and the small ops cost each token something

Draft = bool | str | os.PathLike[str] | Model


def open_draft(draft: Draft, model: Model) -> bool | Model | DraftHead:
    """A source is opened, as a smaller model or as a head for `model`."""
    if isinstance(draft, bool | Model):
        return draft
    if not isinstance(draft, str | os.PathLike):
        raise TypeError(f"draft must be True, False, a Model or where to load one from, not {draft!r:.40}")
    files = open_model(locate_draft(draft, model.paths))
    architecture = families.architecture_of(files)
    if not issubclass(architecture, DraftHead):
        return Model(files)
    weights = Weights(files)
    head: DraftHead = architecture(weights, model.network)
    refuse_leftovers(weights)
    return head


class Drafting:
    """Makes the drafters for requests to `model`, which `decoder` runs, with its head if it has one."""

    def __init__(self, draft: bool | Model | DraftHead, model: Model, decoder: Decoder) -> None:
        shared_bytes, own_bytes = model.bytes_per_token
        if states := decoder.store.states:
            own_bytes += states.slot_bytes
        step_bytes = shared_bytes + own_bytes
        reading, multiplying = product_times(model.weights_per_token, decoder.n_threads)
        self._prices = Prices(min(reading / multiplying, MAX_KNEE), own_bytes / step_bytes) if draft else None
        self._n_vocab = model.n_vocab
        self._head = Head(decoder.head, model.tokenizer, step_bytes) if decoder.head else None
        self._context: Context | None = None
        self._draft_model: DraftModel | None = None
        if not isinstance(draft, Model):
            return

        check_vocabularies(model, draft)
        size = decoder.store.size
        self._context = draft.context(
            n_ctx=size.n_ctx,
            n_ubatch=size.n_ubatch,
            n_seq_max=BUSY,
            n_threads=decoder.n_threads,
            snapshot_bytes=size.snapshot_bytes // 4,
            draft_head=False,
        )
        whole = decoder_of(self._context)
        shortlist = Shortlist(draft.tokenizer, draft.n_vocab)
        per_guess = min(sum(draft.bytes_per_token) / step_bytes, MAX_GUESS_COST)
        self._draft_model = DraftModel(whole, _shortlisted(whole, shortlist), shortlist, per_guess)

    def new_drafter(self, dictated: Dictation, sequence: CachedSequence) -> Drafter | None:
        """One for the request that has this sequence, unless drafts are off."""
        if self._prices is None:
            return None
        if self._draft_model:
            return ModelDrafter(self._prices, dictated, self._draft_model, self._n_vocab)
        if self._head:
            return HeadDrafter(self._prices, dictated, self._head, sequence)
        return Drafter(self._prices, dictated)

    def close(self) -> None:
        """Frees the draft model's cache, and lets the head go."""
        if self._context:
            self._context.close()
        self._context = None
        self._draft_model = None
        self._head = None


def _shortlisted(decoder: Decoder, shortlist: Shortlist) -> Decoder | None:
    """One on the same cache that scores only the shortlist, if the network has the usual output layer."""
    network = copy.copy(decoder.network)
    if network.long or not isinstance(getattr(network, "output", None), Linear):
        return None
    network.output = network.output.rows(shortlist.ids)
    return decoder.with_network(network)
