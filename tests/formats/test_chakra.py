import gzip
import json

import numpy as np
import pytest
from oracles import oracle

import meshsim as ms
from meshsim.compute import Matmul
from meshsim.formats import read_chakra, write_chakra

MATMUL = Matmul(1024, 2048, 512)
SWITCH = ms.topology.switch(4, "1GB/s", 0)


@pytest.fixture(scope="module")
def makers():
    """The schema and the framing of mlc-chakra, MLCommons' own package."""
    return oracle("chakra.schema.protobuf.et_def_pb2"), oracle(
        "chakra.src.third_party.utils.protolib"
    )


@pytest.fixture
def write(makers, tmp_path):
    schema, framing = makers

    def write(*ranks):
        """Each node is its type, its data dependencies, its microseconds, and its attributes."""
        for rank, nodes in enumerate(ranks):
            with open(tmp_path / f"t.{rank}.et", "wb") as file:
                framing.encodeMessage(file, schema.GlobalMetadata(version="0.0.4"))
                for number, (kind, after, micros, attributes) in enumerate(nodes):
                    node = schema.Node(
                        id=number,
                        name=f"n{number}",
                        type=kind,
                        data_deps=after,
                        duration_micros=micros,
                    )
                    for name, value in attributes.items():
                        field = {bool: "bool_val", int: "uint64_val", str: "string_val"}[
                            type(value)
                        ]
                        node.attr.add(name=name, **{field: value})
                    framing.encodeMessage(file, node)
        return tmp_path / "t"

    return write


def job(mesh):
    b = ms.WorkloadBuilder(16, sustained=True)
    x = b.compute(MATMUL, name="matmul")
    held = b.allocate("1GiB", after=[x])
    gathered = b.collective("all_gather", "8MiB", mesh.groups("dp"), after=[held], axis="dp")
    b.compute(2.4e-6, ranks=[0, 1], stream="side")
    sent = b.send(1, 9, 4096, after=[b.compute("30us", ranks=[9], after=[gathered])])
    b.collective("all_reduce", "1MiB", after=[sent], algorithm="ring")
    b.collective("permute", 512, mesh.groups("tp"), pairs=[(0, 1), (2, 2)], stream="last")
    return b.build()


def test_the_makers_package_reads_what_is_written(makers, tmp_path):
    schema, framing = makers
    mesh = ms.Mesh({"dp": 2, "tp": 8}, ms.hardware("dgx-h100", nodes=2))
    write_chakra(job(mesh), tmp_path / "job", on=mesh)
    nodes = {}
    with open(tmp_path / "job.9.et", "rb") as file:
        assert framing.decodeMessage(file, metadata := schema.GlobalMetadata())
        while framing.decodeMessage(file, node := schema.Node()):
            assert set(node.data_deps) <= {each.id for each, _ in nodes.values()}
            nodes[node.name] = node, {a.name: getattr(a, a.WhichOneof("value")) for a in node.attr}
    assert metadata.version == "0.0.4"
    assert set(nodes) == {"matmul", "all_gather", "compute", "send", "all_reduce", "permute"}
    node, given = nodes["matmul"]
    assert (node.type, given["num_ops"], given["is_cpu_op"]) == (schema.COMP_NODE, 2**31, False)
    assert node.duration_micros == pytest.approx(
        ms.compute.estimate(MATMUL, mesh).time * 1e6, abs=2
    )
    node, given = nodes["all_gather"]
    assert (given["comm_type"], given["comm_size"]) == (schema.ALL_GATHER, 4 * 2**20)
    assert list(node.data_deps) == [nodes["matmul"][0].id]
    assert json.loads((tmp_path / "job.comm_groups.json").read_text())[given["pg_name"]] == [1, 9]
    node, given = nodes["send"]
    assert (node.type, given["comm_src"], given["comm_size"]) == (schema.COMM_RECV_NODE, 1, 4096)
    assert nodes["all_reduce"][1]["comm_type"] == schema.ALL_REDUCE


def test_a_workload_comes_back_with_its_time_on_any_hardware(tmp_path):
    workload = job(ms.Mesh({"dp": 2, "tp": 8}))
    write_chakra(workload, tmp_path / "job")
    packed = tmp_path / "job.3.et"
    (tmp_path / "job.3.et.gz").write_bytes(gzip.compress(packed.read_bytes()))
    packed.unlink()
    for name in ("dgx-h100", "dgx-a100"):
        machine = ms.hardware(name, nodes=2)
        before, after = (ms.predict(each, machine) for each in (workload, read_chakra(tmp_path)))
        assert after.time == pytest.approx(before.time, rel=1e-6)
        assert (after.flops, after.bytes_moved) == (before.flops, before.bytes_moved)
        assert after.traffic == pytest.approx(before.traffic)


@pytest.mark.parametrize("seed", range(5))
def test_random_workloads_come_back_with_their_time(tmp_path, seed):
    rng, b = np.random.default_rng(seed), ms.WorkloadBuilder(4)
    for number in range(30):
        after, ranks = (
            rng.integers(number, size=2 * bool(number)) if number else [],
            rng.permutation(4),
        )
        placed = {"after": after, "stream": f"s{rng.integers(3)}"}
        match rng.integers(3):
            case 0:
                b.compute(float(rng.random() * 1e-3), ranks[:2], **placed)
            case 1:
                b.send(*ranks[:2], int(rng.integers(2**20)), **placed)
            case 2:
                b.collective("all_gather", int(rng.integers(2**20)), ranks[:3], **placed)
    write_chakra(b.build(), tmp_path / "w")
    times = (ms.predict(each, SWITCH).time for each in (b.build(), read_chakra(tmp_path / "w")))
    assert next(times) == pytest.approx(next(times), rel=1e-9)


def test_foreign_nodes_run_by_their_dependencies_and_one_at_a_time(write):
    gather = {"comm_type": 2, "comm_size": 10**6}
    nodes = [
        (4, [], 1000, {}),
        (7, [0], 0, gather),
        (4, [], 500, {}),
        (4, [4], 100, {}),
        (4, [1], 10, {"is_cpu_op": True}),
    ]
    trace = ms.predict(read_chakra(write(*[nodes] * 4)), SWITCH)
    assert [(e.collective, e.nbytes) for e in trace.events] == [("all_gather", 4 * 10**6)]
    assert trace.time == pytest.approx(1000e-6 + 3e-3 + 10e-6 + 100e-6)


def test_a_ring_in_which_all_send_first_does_not_deadlock(write):
    def ring(rank):
        send = 5, [], 0, {"comm_dst": (rank + 1) % 4, "comm_size": 10**6}
        return [
            send,
            (6, [0], 0, {"comm_src": (rank - 1) % 4, "comm_size": 10**6}),
            (4, [1], 7, {}),
        ]

    assert ms.predict(read_chakra(write(*map(ring, range(4)))), SWITCH).time == pytest.approx(
        1007e-6
    )


def test_groups_are_listed_or_else_are_the_ranks_that_use_them(write, tmp_path):
    prefix = write(
        *([(7, [], 0, {"comm_type": 0, "comm_size": 8, "pg_name": str(r % 2)})] for r in range(4))
    )
    assert ms.predict(read_chakra(prefix), SWITCH).events[0].groups.tolist() == [[0, 2], [1, 3]]
    (tmp_path / "groups.json").write_text('{"0": [0, 1]}')
    with pytest.raises(ms.FormatError, match="'0' is used by rank 2, outside it"):
        read_chakra(prefix, groups=tmp_path / "groups.json")


def test_what_has_no_model_is_listed_and_never_taken_for_an_all_reduce(write):
    prefix = write(
        [
            (7, [], 30, {"comm_size": 8}),
            (7, [0], 40, {"comm_type": 0, "comm_size": 10**6}),
            (9, [1], 5, {}),
        ]
    )
    alone, among_four = read_chakra(prefix), read_chakra(prefix, ranks=4)
    assert ms.predict(alone, SWITCH).time == pytest.approx(75e-6)
    assert ms.predict(among_four, SWITCH).time == pytest.approx(35e-6 + 1.5e-3)
    assert "lack a kind, a size or a peer, and keep their recorded time: n0 (1)" in str(alone)
    assert "Nodes of type 9 are unknown" in str(alone)


REDUCE = 7, [], 0, {"comm_type": 0, "comm_size": 8}


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([[REDUCE], []], "rank 0 has 1 collective among ranks 0-1, and rank 1 has 0"),
        ([[REDUCE], [(7, [], 0, {"comm_type": 5, "comm_size": 8})]], "rank 1 is broadcast"),
        ([[(5, [], 0, {"comm_dst": 1})], []], "sends 1 message .* which receives 0"),
        ([[(4, [5], 1, {})]], "needs node 5, which is missing"),
        ([[(4, [1], 1, {}), (4, [0], 1, {})]], "in a circle"),
        ([], "no Chakra files"),
    ],
)
def test_ranks_that_do_not_agree_are_refused(write, ranks, message):
    with pytest.raises(ms.FormatError, match=message):
        read_chakra(write(*ranks))


def test_files_that_are_cut_short_missing_or_stale_are_refused(tmp_path):
    workload = job(ms.Mesh({"dp": 2, "tp": 8}))
    write_chakra(workload, tmp_path / "job")
    with pytest.raises(ms.FormatError, match="would be read as part of this trace"):
        write_chakra(ms.WorkloadBuilder(2).build(), tmp_path / "job")
    (file := tmp_path / "job.5.et").write_bytes(file.read_bytes()[:-3])
    with pytest.raises(ms.FormatError, match=r"job\.5\.et is cut short"):
        read_chakra(tmp_path / "job")
    file.unlink()
    with pytest.raises(ms.FormatError, match="no file for rank 5"):
        read_chakra(tmp_path / "job")
