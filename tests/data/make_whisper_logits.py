"""Writes whisper_logits.npz, with torch and transformers: every 97th logit at each step for examples/speech.wav."""

import wave
from pathlib import Path

import numpy as np
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

REPO, HERE = "openai/whisper-tiny", Path(__file__).parent

with wave.open(str(HERE.parents[1] / "examples/speech.wav")) as file:
    samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
features = WhisperFeatureExtractor.from_pretrained(REPO)(samples, sampling_rate=16000, return_tensors="pt")
model = WhisperForConditionalGeneration.from_pretrained(REPO)
with torch.no_grad():
    tokens = model.generate(**features, return_dict_in_generate=True).sequences
    logits = model(**features, decoder_input_ids=tokens).logits
np.savez(HERE / "whisper_logits.npz", tokens=tokens[0].numpy(), logits=logits[0, :, ::97].numpy())
