"""Wraps the points at which a data loader reads and returns data."""

import importlib

from ampcheck.paddle_internals.lookup import Wrapper, private, wrap


def wrap_next_batch(wrapper: Wrapper) -> None:
    module = importlib.import_module("paddle.io.dataloader.dataloader_iter")
    for name in ("_DataLoaderIterSingleProcess", "_DataLoaderIterMultiProcess"):
        wrap(private(module, name), "__next__", wrapper)


def wrap_dataset_reads(wrapper: Wrapper) -> None:
    module = importlib.import_module("paddle.io.dataloader.fetcher")
    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        wrap(private(module, name), "fetch", wrapper)
