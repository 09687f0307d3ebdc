"""The slow imports of the examples, which a fork server does once for all of them."""

import gc

import torch._dynamo  # noqa: F401
from transformers import AutoTokenizer, GPT2LMHeadModel  # noqa: F401

gc.freeze()
