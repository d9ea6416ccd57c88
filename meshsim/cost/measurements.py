"""A time that was measured on real hardware."""

from dataclasses import dataclass, field

from meshsim.errors import FormatError, whole_number
from meshsim.schedules.collectives import checked_collective
from meshsim.schedules.registry import find_algorithm
from meshsim.topology.network import MAX_DEVICES
from meshsim.units import Quantity, parse_size, parse_time


@dataclass(frozen=True, init=False)
class Measurement:
    """The time that one collective took on real hardware: a row of nccl-tests.

    Args:
        collective: Its name, such as "all_reduce".
        nodes: How many hosts took part.
        devices_per_node: How many devices of each took part.
        nbytes: The size that nccl-tests prints, in bytes or as text such as "1GiB".
        time: In seconds, or as text such as "96us".
        algorithm: The one that the run forced. "auto" means that the library chose.
        source: Names the run. Measurements with the same source share its quirks, so a fit weighs
            them together.

    Raises:
        FormatError: If a count, the size or the time is out of range. The time must be above zero.
        ScheduleError: If the collective or the algorithm is unknown.

    Example:
        >>> Measurement("all_reduce", nodes=2, devices_per_node=8, nbytes="1M", time="96us").time
        9.6e-05
    """

    collective: str
    nodes: int
    devices_per_node: int
    nbytes: int
    time: float
    algorithm: str
    source: str = field(compare=False)

    def __init__(
        self,
        collective: str,
        nodes: int,
        devices_per_node: int,
        nbytes: Quantity,
        time: Quantity,
        algorithm: str = "auto",
        source: str = "",
    ) -> None:
        self.__dict__.update(
            collective=checked_collective(collective),
            nodes=whole_number(nodes, "nodes", FormatError, 1, MAX_DEVICES),
            devices_per_node=whole_number(
                devices_per_node, "devices_per_node", FormatError, 1, MAX_DEVICES
            ),
            nbytes=parse_size(nbytes),
            time=parse_time(time),
            algorithm=algorithm
            if algorithm == "auto"
            else find_algorithm(algorithm, collective).name,
            source=str(source),
        )
        if self.time == 0:
            raise FormatError("a measured time must be above zero.")
