"""Captures work in a CUDA graph."""

import torch


def graph_of(work):
    """A CUDA graph of ``work()``, and the result that its replays write to."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        return graph, work()
