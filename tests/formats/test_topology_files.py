import pickle

import pytest

import meshsim as ms
from meshsim import FormatError, TopologyError
from meshsim.formats import (
    read_nccl_topology,
    read_nvidia_smi,
    read_rocm_smi,
    read_slurm_topology,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*Assumed")


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file").write_bytes(text.encode())
        return tmp_path / "file"

    return save


def rates(topology, *pairs):
    """In GB/s, of flows that all run at once."""
    times = ms.simulate_flows(topology, [(*pair, "1000GB") for pair in pairs])
    return pytest.approx(list(1000 / times), rel=1e-4)


def short(value):
    return "" if isinstance(value, str) and len(value) > 50 else None


def matrix(n, cell, after=lambda gpu: ""):
    rows = [
        " ".join([f"GPU{a}", *("X" if a == b else cell(a, b) for b in range(n)), after(a)])
        for a in range(n)
    ]
    return "\n".join([" ".join(f"GPU{a}" for a in range(n)), *rows])


def test_the_link_between_sockets_holds_for_two_gpus_and_for_two_quads(saved):
    pair = read_nvidia_smi(saved(matrix(2, lambda a, b: "SYS")), socket_bandwidth="5GB/s")
    assert rates(pair, (0, 1)) == [5]
    for socket in (lambda gpu: gpu // 4, lambda gpu: gpu % 2):
        text = matrix(8, lambda a, b, socket=socket: "NV4" if socket(a) == socket(b) else "SYS")
        quads = read_nvidia_smi(saved(text), socket_bandwidth="5GB/s")
        assert rates(quads, (0, 5), (2, 7), (1, 3)) == [2.5, 2.5, 100]
    wide = read_nvidia_smi(saved(matrix(2, lambda a, b: "SYS")), socket_bandwidth="90GB/s")
    assert rates(wide, (0, 1)) == [31]


def test_the_cpu_affinity_tells_sockets_apart_where_nvlink_hides_them(saved):
    text = matrix(
        4, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS", lambda gpu: f"{8 * gpu}-{8 * gpu + 7}"
    )
    node = read_nvidia_smi(saved(text), socket_bandwidth="5GB/s")
    assert rates(node, (0, 2), (1, 3)) == [5, 5]


@pytest.mark.parametrize("options", [{}, {"nvswitch": True}])
def test_a_gpu_that_fell_off_nvlink_is_missing_from_a_switch(saved, options):
    text = matrix(8, lambda a, b: "SYS" if 7 in (a, b) else "NV18")
    with pytest.warns(UserWarning, match="GPU7 is missing from the NVLink switch"):
        node = read_nvidia_smi(saved(text), **options)
    assert node.route(0, 1) == [0, "nvswitch0", 1]
    assert rates(node, (0, 1), (0, 2), (7, 3)) == [225, 225, 31]
    assert "GPU7 is missing" in str(node)


def test_a_gpu_that_lost_some_links_is_slower(saved):
    with pytest.warns(UserWarning, match="GPU2 has only 12 links"):
        node = read_nvidia_smi(saved(matrix(8, lambda a, b: "NV12" if 2 in (a, b) else "NV18")))
    assert rates(node, (0, 1), (2, 3)) == [450, 300]


def pci(bus, kind, inside="", speed="16.0 GT/s PCIe", width=16):
    attributes = f'busid="0000:{bus:02x}:00.0" class="{kind}" link_speed="{speed}"'
    return f'<pci {attributes} link_width="{width}">{inside}</pci>\n'


def system(*sockets):
    return f'<system version="1">{"".join(f"<cpu>{each}</cpu>" for each in sockets)}</system>'


def dumped_gpu(dev, links, kind="0x030200", chip='sm="90"'):
    return pci(16 + dev, kind, f'<gpu dev="{dev}" {chip}>{links}</gpu>')


def dumped_nic(bus, *speeds):
    ports = "".join(f'<net name="mlx{bus}_{i}" speed="{s}"/>' for i, s in enumerate(speeds))
    return pci(bus, "0x020700", f"<nic>{ports}</nic>")


TO_SWITCHES = "".join(f'<nvlink target="{i}" count="9" tclass="0x068000"/>' for i in "ab")
DUMP = system(
    pci(1, "0x060400", dumped_gpu(1, TO_SWITCHES) + dumped_nic(2, 100_000, 100_000), "2.5 GT/s", 8)
    + pci(9, "0x030000"),  # the console's
    pci(3, "0x060400", pci(4, "0x060400", dumped_gpu(0, TO_SWITCHES)) + dumped_nic(5, 40_000)),
)
HINT = system(
    *(
        pci(k, "0x060400", pci(k + 1, "0x030200") + pci(k + 2, "0x030200") + pci(k + 3, "0x020700"))
        for k in (8, 0)
    )
)


def test_a_dump_has_its_links_and_speeds(saved):
    pair = read_nccl_topology(saved(DUMP), nodes=2)
    assert pair.size == 4
    assert rates(pair, (0, 1), (0, 2), (1, 3)) == [450, 5, 25]
    assert not any("for a NIC" in note for note in pair.notes)
    off_nvlink = pair.without_link(0, "nvswitch0")
    assert rates(off_nvlink, (0, 1)) == [2]  # 8 lanes of 2.5 GT/s, coded 8 in 10
    one_port = read_nccl_topology(saved(DUMP), 2, nics=["mlx2_1"], nic_bandwidth="1GB/s")
    assert rates(one_port, (1, 3)) == [1]


def test_what_a_hint_file_lacks_is_named_as_assumed_or_given(saved):
    with pytest.warns(UserWarning, match=r"12 NVLinks.*25 GB/s for a NIC.*25 GB/s for an NVLink"):
        assumed = read_nccl_topology(saved(HINT), nodes=2)
    assert rates(assumed, (0, 3), (0, 4)) == [300, 25]
    assert assumed.route(0, 4)[2] == "nic1.0"  # GPUs are in the order of their buses
    given = {"nvlink_bandwidth": "10GB/s", "nic_bandwidth": "1GB/s", "socket_bandwidth": "5GB/s"}
    stated = read_nccl_topology(saved(HINT), 2, nvlinks=4, oversubscription=1, **given)
    assert (rates(stated, (0, 3), (0, 4)), stated.notes) == ([40, 1], ())
    plain = read_nccl_topology(saved(HINT), nvlinks=0, **given)
    assert rates(plain, (0, 1), (1, 2)) == [16 * 16 * 128 / 130 / 8, 5]


def test_xgmi_links_are_counted_once(saved):
    def link(dev):
        return f'<xgmi target="00000000:{16 + dev:02X}:00.0" count="2" tclass="0x120000"/>'

    peers = [link(1), link(0) + link(2), link(1)]
    gpus = (
        dumped_gpu(i, each, "0x120000", 'sm="304" gcn="gfx942"') for i, each in enumerate(peers)
    )
    line = read_nccl_topology(saved(system("".join(gpus))))
    assert (line.route(0, 2), rates(line, (0, 1))) == ([0, 1, 2], [128])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('<!DOCTYPE system [<!ENTITY a "b">]>' + HINT, {}, "entities"),
        (HINT[:-20], {}, "not well-formed"),
        ("<graphs/>", {}, "not a topology of NCCL"),
        (system(pci(1, "0x020700")), {}, "no GPU"),
        (system(pci(1, "0x030200") * 2), {}, "two GPUs have the busid 0000:01:00.0"),
        (system("<pci>" * 99 + "</pci>" * 99), {}, "nest"),
        (system(pci(1, "0x030200")), {"nodes": 2}, "no NIC.*nics="),
        (DUMP.replace('count="9"', 'count="many"'), {}, "file: count of <nvlink>"),
        (
            DUMP.replace("<cpu>", '<cpu host_hash="1">', 1).replace("<cpu>", '<cpu host_hash="2">'),
            {},
            "2 hosts",
        ),
        (DUMP, {"nvlinks": 4}, "leave out nvlinks="),
        (DUMP, {"nics": ["mlx9"]}, "unknown NIC"),
    ],
    ids=short,
)
def test_a_bad_file_of_nccl_is_refused(saved, text, options, message):
    with pytest.raises(FormatError, match=message):
        read_nccl_topology(saved(text), **options)


def showtopo(n, weight, numa=None):
    def table(title, cell):
        return f"===== {title} between two GPUs =====\n{matrix(n, cell).replace(' X ', ' 0 ')}\n\n"

    text = table("Weight", lambda a, b: str(weight(a, b)))
    text += table("Hops", lambda a, b: {40: "2", 72: "3"}.get(weight(a, b), "1"))
    text += table("Link Type", lambda a, b: "PCIE" if weight(a, b) % 15 else "XGMI")
    rows = [
        f"GPU[{gpu}]\t\t: (Topology) Numa Node: {node}\n" for gpu, node in enumerate(numa or ())
    ]
    return "".join([text, "===== Numa Nodes =====\n", *rows])


SQUARE = showtopo(4, lambda a, b: 15 if (a + b) % 2 else 30, [0, 0, 1, 1])


def test_only_a_weight_of_15_is_a_direct_link(saved):
    with pytest.warns(UserWarning, match="50 GB/s between linked GPUs.*one NIC for each GPU"):
        pair = read_rocm_smi(saved(SQUARE), nodes=2)
    assert pair.route(0, 2) in ([0, 1, 2], [0, 3, 2])
    assert rates(pair, (0, 1), (3, 7)) == [50, 25]
    given = read_rocm_smi(saved(SQUARE), 2, xgmi_bandwidth="9GB/s", nics=1, nic_bandwidth="2GB/s")
    assert rates(given, (0, 1), (3, 7), (2, 6)) == [9, 1, 1]


@pytest.mark.parametrize("numa", [[0, 0, 1, 1], [-1] * 4, None])
def test_sockets_come_from_the_numa_nodes_or_else_from_the_hops(saved, numa):
    text = showtopo(4, lambda a, b: 40 if a // 2 == b // 2 else 72, numa)
    node = read_rocm_smi(saved(text), pcie_bandwidth="20GB/s", socket_bandwidth="6GB/s")
    assert (rates(node, (0, 2), (1, 3)), rates(node, (0, 1))) == ([3, 3], [20])


@pytest.mark.parametrize(
    "mess",
    [
        lambda text: (
            "$ rocm-smi --showtopo\r\nWARNING: GPU0 is idle\r\n" + text.replace("\n", "\r\n")
        ),
        lambda text: text.replace("GPU[", "GPU ").replace("]", "").replace(" ", " \t"),
        lambda text: "\n".join(f"3: {line}" for line in text.split("\n")),
        lambda text: text + text,
    ],
)
def test_messy_output_of_rocm_smi_reads_as_the_clean_one(saved, mess):
    assert read_rocm_smi(saved(mess(SQUARE))) == read_rocm_smi(saved(SQUARE))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rocm-smi: command not found", "no weight table"),
        (SQUARE.split("===== Link")[0], "no link type table"),
        (SQUARE.replace("GPU1 15 0 15 30", "GPU1 15 0 15"), "line 4: GPU1 has 3 entries"),
        (SQUARE.replace("GPU1 15 0 15 30 \n", ""), "line 2.*a row for each"),
        (SQUARE.replace("GPU1 XGMI", "GPU1 PCIE"), "the other way it is XGMI"),
        (SQUARE.replace("GPU1 XGMI", "GPU1 N/A"), "is N/A"),
        (SQUARE + showtopo(2, lambda a, b: 15), "does not match"),
        (showtopo(2, lambda a, b: 30), "none at a weight of 15"),
    ],
    ids=short,
)
def test_bad_output_of_rocm_smi_is_refused(saved, text, message):
    with pytest.raises(FormatError, match=message):
        read_rocm_smi(saved(text))


TREE = """\
# two leaves
SwitchName=top Switches=leaf[0-1]
SwitchName=leaf0 Nodes=n[008-010],big LinkSpeed=900
switchname=leaf1 NODES=m[1-2]x[1,3]  # a comment
"""
BLOCKS = "".join(f"BlockName=b{i} Nodes=t{i}-[1-2]\n" for i in range(3)) + "BlockSizes=2,4\n"


def test_a_tree_keeps_its_names_through_a_file_and_a_pickle(saved, tmp_path):
    with pytest.warns(UserWarning, match="as much bandwidth up as down"):
        site = read_slurm_topology(saved(TREE), "dgx-h100")
    assert site.hosts == ("n008", "n009", "n010", "big", "m1x1", "m1x3", "m2x1", "m2x3")
    assert site.route(0, 63) == [0, "nic0.0", "leaf0", "top", "leaf1", "nic7.7", 63]
    assert site.calibration == ms.hardware("dgx-h100").calibration
    site.save(tmp_path / "site.json")
    for back in (ms.Topology.load(tmp_path / "site.json"), pickle.loads(pickle.dumps(site))):
        assert (back, back.hosts, back.notes) == (site, site.hosts, site.notes)
    assert ms.Topology(site.graph).hosts == site.hosts


def test_a_scattered_job_pays_for_the_narrow_uplinks(saved):
    site = read_slurm_topology(saved(TREE), "dgx-h100", oversubscription=8).ideal()
    assert site.ranks_on("big,n[009]") == [*range(24, 32), *range(8, 16)]

    def time(nodelist):
        mesh = ms.Mesh({"x": 32}, site, site.ranks_on(nodelist))
        return ms.estimate("all_to_all", "32GB", mesh, algorithm="direct").time

    # A NIC sends 24 GB at 50 GB/s; or 16 x 16 GB cross an uplink of 32 x 50 / 8 GB/s.
    assert [time("n[008-010],big"), time("n[008-009],m1x[1,3]")] == pytest.approx(
        [0.48, 1.28], 1e-4
    )


def test_a_block_is_an_nvlink_domain_and_neighbours_pair_up(saved):
    site = read_slurm_topology(saved(BLOCKS), "gb200-nvl72")
    assert [len(site.route(0, peer)) - 1 for peer in (4, 8, 16)] == [2, 6, 8]
    assert "joins the 2 with none above" in str(site)


def test_several_spines_and_a_node_under_two_leaves_share_the_bandwidth(saved):
    text = TREE.replace("Nodes=n", "Nodes=m1x1,n") + "SwitchName=top2 Switches=leaf[0-1]"
    site = read_slurm_topology(saved(text), "dgx-h100", nics_per_node=1, oversubscription=[9])
    assert (len(site.hosts), site.notes) == (8, ())
    assert {site.graph.edges["leaf0", top]["bandwidth"] for top in ("top", "top2")} == {12.5e9}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TREE.replace("\n", "\r\n").replace(" N", "\tN"),
        TREE.replace(",big", ",\\\n  big").replace("=top", ' = "top"'),
        TREE.replace("top ", "top Level=1 LinkSpeed=1 Nodes=n[008-010],big,m[1-2]x[1,3] "),
    ],
    ids=short,
)
def test_other_spellings_of_a_tree_read_alike(saved, text):
    assert read_slurm_topology(saved(text), "dgx-1") == read_slurm_topology(saved(TREE), "dgx-1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "lists no nodes"),
        (TREE.replace("[0-1]", "[0-2]"), "unknown switch 'leaf2'"),
        (TREE.replace("leaf[0-1]", "leaf[0-1],top"), "below itself"),
        (TREE + "SwitchName=top Nodes=z", "line 5.*name of its own"),
        (TREE + "SwitchName=s", "line 5.*either Nodes= or Switches="),
        (TREE + "SwitchName=s Node=z", "Did you mean 'Nodes'"),
        (TREE + "SwitchName=s Nodes=z[1-", "line 5.*not a host list"),
        (TREE + "SwitchName=s Nodes=z[3-1]", "not a host list"),
        (TREE + "SwitchName=s Nodes=@all", "not a host list"),
        (TREE + "SwitchName=s Nodes=z[1-2] y", "expected Key=value"),
        (TREE + "SwitchName=s Nodes=z[0-99999]y[0-99999]", "past the limit"),
        (TREE + BLOCKS, "line 5.*both"),
        ("RingName=r Nodes=a,b", "Only trees and blocks"),
        (BLOCKS.replace("2,4", "2,6"), "6 / 2 = 3"),
        (BLOCKS + "BlockName=z Nodes=t0-1", "t0-1 is in the blocks b0 and z"),
    ],
    ids=short,
)
def test_a_bad_topology_conf_is_refused(saved, text, message):
    with pytest.raises(FormatError, match=message):
        read_slurm_topology(saved(text), "dgx-h100")


def test_bad_arguments_and_hosts_are_refused(saved):
    site = read_slurm_topology(saved(TREE), "dgx-1")
    for call, message in [
        (lambda: site.ranks_on("n[008-011]"), "unknown host 'n011'"),
        (lambda: site.ranks_on("big,big"), "listed twice"),
        (lambda: site.ranks_on(""), "empty"),
        (lambda: read_slurm_topology(saved(TREE), "tpu-v4"), "is a torus"),
        (lambda: read_slurm_topology(saved(TREE), "dgx-1", oversubscription=[2, 2]), "1 level"),
        (lambda: read_slurm_topology(saved(TREE.replace("top", "nic0.0")), "dgx-1"), "Rename"),
    ]:
        with pytest.raises(TopologyError, match=message):
            call()
