"""The colours, markers and dashes of all plots."""

from matplotlib import colormaps
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.typing import ColorType

from meshsim.errors import FormatError, whole_number
from meshsim.topology import Device

# For devices and nothing else. The first row is Paul Tol's "muted" scheme. The others were picked
# to be far from all before them by CIEDE2000: the second row also as colour-blind readers see it.
DEVICES = (
    "#332288", "#88CCEE", "#CC6677", "#DDCC77", "#117733", "#AA4499", "#44AA99", "#882255",
    "#CC77EE", "#AAEEBB", "#888811", "#006677", "#CC9977", "#662200", "#4466DD", "#9999BB",
    "#BB2222", "#BB7700", "#FFAAAA", "#334400", "#555566", "#FFCCFF", "#004433", "#886655",
    "#0099BB", "#22AA44", "#775500", "#4499FF", "#99AA88", "#666655", "#EE6644", "#00FFFF",
    "#886677", "#9999FF", "#99BB33", "#660066", "#FF66BB", "#FFAA44", "#333355", "#CC99BB",
    "#11DDBB", "#664444", "#9977AA", "#88AAAA", "#BB5511", "#7744BB", "#FFDDBB", "#666622",
    "#664477", "#CCDDFF", "#443311", "#666699", "#BBEEEE", "#998866", "#1177AA", "#CCEE88",
    "#AA8888", "#004466", "#BB9933", "#771122", "#007766", "#FFDDDD", "#CC0055", "#778899",
)  # fmt: skip
# Okabe and Ito's colour-blind scheme, for algorithms, activities and kinds of link.
CATEGORIES = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#F0E442")
# For compute, and its forward and backward passes.
BLUES = ("#0072B2", "#56B4E9", "#0B4F8A", "#3B6FC4", "#6C5FA7")
# So that series differ by more than colour, and curves that coincide can both be seen.
MARKERS = "osD^vPX"
DASHES = ("-", "--", "-.", ":")

INK = "#1A1A1A"
MUTED = "#666666"
FAINT = "#C8C8C8"
EMPTY = "#F2F2F2"
_EVEN_CONTRAST = 0.2  # the luminance on which INK and white stand out equally

# Neither starts at white, so that a little stands out from nothing.
HEAT = ListedColormap(colormaps["YlOrRd"](range(40, 256)), "heat")
AMOUNT = ListedColormap(colormaps["Blues"](range(35, 256)), "amount")


def device_color(rank: int | Device) -> str:
    """The colour that a device has in every plot. There are 64, which then repeat.

    Args:
        rank: A rank of the topology, or its device.

    Returns:
        The colour, as "#RRGGBB".

    Raises:
        FormatError: If the rank is negative, or no whole number.

    Example:
        >>> device_color(1), device_color(9), device_color(65)
        ('#88CCEE', '#AAEEBB', '#88CCEE')
    """
    rank = rank.ordinal if isinstance(rank, Device) else rank
    return DEVICES[whole_number(rank, "a rank", FormatError, 0) % len(DEVICES)]


def ink_on(background: ColorType) -> str:
    """Dark ink or white, whichever has the higher contrast there, as WCAG 2 defines it."""
    luminance = sum(
        weight * (value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4)
        for weight, value in zip((0.2126, 0.7152, 0.0722), to_rgb(background), strict=True)
    )
    return INK if luminance > _EVEN_CONTRAST else "white"
