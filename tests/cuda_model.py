"""A small model of CUDA that writes profiles, so that tests know what really waited for what.

Programs call it as they would call CUDA. It shares no code with meshsim: every moment is a node of
a graph, whose time is that of the longest path to it. Times are in microseconds.
"""

import json
from collections import defaultdict
from contextlib import contextmanager

import networkx as nx

MAIN, NCCL = 7, 20
CALL, LATENCY, BETWEEN = 4, 3, 1  # a call on the host; from it to its kernel; between kernels


class Job:
    """`program(gpu)` runs for each rank. `network` divides the time of every transfer."""

    def __init__(self, program, ranks=1, network=1.0, queue=1024):
        self.graph, self.network, self.queue, self.size = nx.DiGraph(), network, queue, ranks
        self.gpus = [Gpu(self, rank) for rank in range(ranks)]
        for gpu in self.gpus:
            program(gpu)
        self.time = {}
        for node in nx.topological_sort(self.graph):
            waits = self.graph.pred[node].items()
            self.time[node] = max(
                (self.time[each] + edge["lag"] for each, edge in waits), default=0
            )

    def moment(self, *waits):
        node = len(self.graph)
        self.graph.add_node(node)
        self.graph.add_edges_from((earlier, node, {"lag": lag}) for earlier, lag in waits)
        return node

    @property
    def span(self):
        """Seconds, from the first GPU operation to the last."""
        work = [e for gpu in self.gpus for e in gpu.events if e[0] in ("kernel", "gpu_memcpy")]
        return (max(self.time[e[4]] for e in work) - min(self.time[e[3]] for e in work)) / 1e6

    def document(self, rank, skew=0.0, layout="new"):
        """`layout` is "exact" with cuda_sync events, "new" without, or "old" as in 2022."""
        events = []
        for category, name, thread, start, end, args in self.gpus[rank].events:
            if layout != "exact" and category == "cuda_sync":
                continue
            if layout == "old":
                args = {key: args[key] for key in args if key[0].islower() or "Input" in key}
            times = {
                "ts": 1.7e15 + skew + self.time[start],
                "dur": self.time[end] - self.time[start],
            }
            events.append(
                {
                    "ph": "X",
                    "cat": category,
                    "name": name,
                    "pid": 0,
                    "tid": thread,
                    **times,
                    "args": args,
                }
            )
        info = {"backend": "nccl", "rank": rank, "world_size": self.size}
        return {"schemaVersion": 1, "distributedInfo": info, "traceEvents": events[::-1]}

    def save(self, folder, ranks=None, skew=0.0, layout="new"):
        folder.mkdir(exist_ok=True)
        for rank in range(self.size) if ranks is None else ranks:
            text = json.dumps(self.document(rank, skew * rank, layout))
            (folder / f"rank{rank}.json").write_text(text)
        return folder


class Gpu:
    def __init__(self, job, rank):
        self.job, self.rank, self.thread, self.events = job, rank, 1, []
        self._now, self._calls, self._launched = job.moment(), 0, []
        self._ahead, self._counts = defaultdict(list), defaultdict(int)

    def host(self, micros):
        self._now = self.job.moment((self._now, micros))

    @contextmanager
    def annotate(self, name, category="user_annotation", **args):
        start = self._now
        self.host(1)
        yield
        self.host(1)
        self.events.append((category, name, self.thread, start, self._now, args))

    def _call(self, name, awaited=(), **sync):
        self.host(1)
        start, self._calls = self._now, self._calls + 1
        self._now = self.job.moment((start, CALL), *((each, 2) for each in awaited))
        args = {"correlation": self._calls}
        self.events.append(("cuda_runtime", name, self.thread, start, self._now, args))
        if sync:
            self.events.append(("cuda_sync", name, -1, start, self._now, args | sync))

    def kernel(self, micros, stream=MAIN, name="gemm", meeting=None, **args):
        self._call(
            "cudaLaunchKernel",
            self._launched[-self.job.queue :][:1] if len(self._launched) >= self.job.queue else (),
        )
        start = self.job.moment(
            (self._now, LATENCY), *((each, BETWEEN) for each in self._ahead[stream])
        )
        if meeting:
            self.job.graph.add_edge(start, meeting, lag=0)
        end = self.job.moment((meeting or start, micros))
        self.events.append(
            ("kernel", name, stream, start, end, {"correlation": self._calls, **args})
        )
        self._ahead[stream] = [end]
        self._launched.append(end)

    def record(self, stream=MAIN):
        self._call("cudaEventRecord")
        return stream, self._calls, list(self._ahead[stream])

    def _about(self, event):
        return {"wait_on_stream": event[0], "wait_on_cuda_event_record_corr_id": event[1]}

    def wait(self, event, stream=MAIN):
        self._call("cudaStreamWaitEvent", stream=stream, **self._about(event))
        self._ahead[stream] = self._ahead[stream] + event[2]

    def synchronize(self, event=None):
        if event:
            self._call("cudaEventSynchronize", event[2], **self._about(event))
        else:
            self._call("cudaStreamSynchronize", self._ahead[MAIN], stream=MAIN)

    def item(self):
        """A copy to pageable memory, which blocks though its call is named Async."""
        self.host(1)
        called, self._calls = self._now, self._calls + 1
        start = self.job.moment((called, LATENCY), *((each, BETWEEN) for each in self._ahead[MAIN]))
        self._ahead[MAIN] = [end := self.job.moment((start, 2))]
        self._now, args = self.job.moment((end, 2)), {"correlation": self._calls}
        self.events.append(
            ("cuda_runtime", "cudaMemcpyAsync", self.thread, called, self._now, args)
        )
        self.events.append(
            ("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", MAIN, start, end, args)
        )

    def collective(self, name, elements, micros, group=None, source=MAIN, stream=NCCL, **more):
        """As ProcessGroupNCCL launches one. It returns the event that `work.wait()` waits for."""
        group = list(group or range(self.job.size))
        self._counts[key := tuple(group)] += 1
        args = {
            "Collective name": name,
            "In msg nelems": elements,
            "Out msg nelems": elements * (len(group) if "allgather" in name else 1),
            "dtype": "BFloat16",
            "Group size": len(group),
            "Process Group Name": str(group),
            "Process Group Ranks": str(group),
            **more,
        }
        shapes = {"Input Dims": [[elements]], "Input type": ["c10::BFloat16"]}
        with self.annotate("record_param_comms", "cpu_op"):
            self.wait(self.record(source), stream)
            with self.annotate(f"nccl:{name}", **shapes):
                transfer = micros / self.job.network
                self.kernel(
                    transfer, stream, "ncclDevKernel_Generic", (key, self._counts[key]), **args
                )
            return self.record(stream)
