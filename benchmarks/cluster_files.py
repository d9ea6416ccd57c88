"""Read real topology files and MSCCL programs, and compare them with the facts in their index.

Usage: python benchmarks/cluster_files.py FOLDER, where FOLDER has INDEX.csv and the files it lists.
"""

import csv
import re
import sys
import tempfile
import warnings
from pathlib import Path

import meshsim as ms
from meshsim import formats
from meshsim.support.tables import text_table


def of_program(path: Path) -> dict[str, int]:
    schedule = formats.read_msccl(path)
    transfers = list(schedule.transfers())
    with tempfile.TemporaryDirectory() as folder:
        formats.write_msccl(schedule, f"{folder}/again.xml")
        if list(formats.read_msccl(f"{folder}/again.xml").transfers()) != transfers:
            sys.exit(f"{path} does not read back as it was written.")
    sent = sum(each.src != each.dst for each in transfers)
    return {"ngpus": schedule.ranks, "nchunksperloop": schedule.chunks, "chunks_sent": sent}


def of_nccl(path: Path) -> dict[str, int]:
    pair = formats.read_nccl_topology(path, 2, nvlink_bandwidth=1)
    edges = list(pair.graph.edges(data=True))
    nics = {
        u for u, _, edge in edges if edge["kind"] == "network" and pair.graph.nodes[u]["host"] == 0
    }
    links = sum(
        edge["bandwidth"] for *ends, edge in edges if edge["kind"] == "nvlink" and 0 in ends
    )
    return {"gpus": pair.size // 2, "nics": len(nics), "links_per_gpu": round(links)}


def of_slurm(path: Path) -> dict[str, int | str]:
    site = formats.read_slurm_topology(path, "dgx-h100")
    switches = [name for name, host in site.graph.nodes(data="host") if host is None]
    named = sum(not name.startswith("(") for name in switches)
    ends = {"first": site.hosts[0], "last": site.hosts[-1]}
    return {"nodes": len(site.hosts), "switches": named, "blocks": named} | ends


def facts_in(text: str) -> dict[str, str]:
    facts = dict(
        re.findall(
            r"(\w+)(?:\([^)]*\))?=\[?(\w+)", text.replace("xgmi_", "").replace("nvlink_", "")
        )
    )
    if "gpu_elements" in facts:  # a child element overrides the PCI class, and each port is a NIC
        ports = sum(map(int, re.findall(r"\d+: (\d+)", text)))
        facts["gpus"] = str(int(facts["gpu_elements"]) or facts["gpus"])
        facts["nics"] = str(ports or facts["nics"])
    return facts


READERS = {
    "msccl": of_program,
    "nccl_topo": of_nccl,
    "rocm_smi": lambda path: {"gpus": formats.read_rocm_smi(path).size},
    "slurm": of_slurm,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, rows = Path(sys.argv[1]), []
    with (folder / "INDEX.csv").open(encoding="utf-8") as index:
        for entry in csv.DictReader(index):
            if read := READERS.get(entry["file"].split("/")[0]):
                facts, found = facts_in(entry["peculiar"]), read(folder / entry["file"])
                shared = {key: str(value) for key, value in found.items() if key in facts}
                agrees = shared and all(facts[key] == value for key, value in shared.items())
                listed = " ".join(f"{key}={value}" for key, value in shared.items())
                rows.append((entry["file"], listed, "yes" if agrees else "NO"))
    print(
        f"meshsim {ms.__version__}\n{text_table(('file', 'read', 'as in the index'), rows, '<<<')}"
    )
    sys.exit(any(row[-1] == "NO" for row in rows))
