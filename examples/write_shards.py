"""Tokenises text into shards, in several processes. Run it again to go on after a kill.

python examples/write_shards.py corpus web.txt code.txt   # writes corpus/web and corpus/code
python examples/write_shards.py                           # uses Python's own manual and source
"""

# Needs: tqdm transformers

import argparse
import inspect
import multiprocessing
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoTokenizer

from tdict import Ragged
from tdict.data import ShardedDataset, ShardWriter

TOKENIZER, MOST_TOKENS, WORKERS = "distilbert/distilgpt2", 128, 2


def paragraphs(text: str) -> Iterator[str]:
    return filter(None, (" ".join(part.split()) for part in text.split("\n\n")))


def write_share(folder: Path, text: str, worker: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    # Real shards are best left at their default size. These are small, so that there are several.
    options = {"shard_bytes": 100_000, "dtype": {"ids": torch.int32}, "resume": True}
    with ShardWriter(folder, f"worker{worker}", **options) as writer:
        done = writer.rows_written
        share = islice(paragraphs(text), worker + WORKERS * done, None, WORKERS)
        with tqdm(
            desc=f"{folder.name} {worker}", initial=done, unit=" rows", position=worker
        ) as bar:
            while texts := list(islice(share, 256)):
                ids = tokenizer(texts, truncation=True, max_length=MOST_TOKENS - 1).input_ids
                ids = Ragged.cat([Ragged(ids), tokenizer.eos_token_id], dim=1)
                writer.extend({"ids": ids, "text": texts, "source": folder.name})
                bar.update(len(texts))


def main(folder: Path, files: list[Path]) -> None:
    builtin = {"manual": "\n\n".join(topics.values()), "code": inspect.getsource(argparse)}
    texts = {file.stem: file.read_text("utf-8") for file in files} or builtin
    shares = [(folder / name, texts[name], worker) for name in texts for worker in range(WORKERS)]
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        pool.starmap(write_share, shares)
    for name in texts:
        print(name, ShardedDataset(folder / name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("corpus"))
    parser.add_argument("files", type=Path, nargs="*", help="text, with empty lines between rows")
    main(**vars(parser.parse_args()))
