"""Make a large draw element by element, each from the key and its own index.

`sites` lets one formula serve a whole array or one element, whose bits `elements`
finds. `primitive` holds that element's jaxpr, and `execution` runs it.
"""

from .elements import MOST_ELEMENTS, Positions, counter_based, element_of
from .primitive import draw, like
from .sites import SMALL, Element, Formula, Site, Whole, compute, has_lanes, suits_rows

__all__ = [
    "MOST_ELEMENTS",
    "SMALL",
    "Element",
    "Formula",
    "Positions",
    "Site",
    "Whole",
    "compute",
    "counter_based",
    "draw",
    "element_of",
    "has_lanes",
    "like",
    "suits_rows",
]
