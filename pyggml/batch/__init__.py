"""Jobs in OpenAI's Batch format: a file of requests in, a file of results out, on one machine or on Ray."""

from pyggml.batch.cluster import ray_session
from pyggml.batch.worker import Worker

__all__ = ["Worker", "ray_session"]
