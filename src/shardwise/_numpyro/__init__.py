"""What is behind `shardwise.numpyro`.

Each run traces one chain anew, around the user's own data (`fit`, on a copy that
`kernels` makes). `templates` takes the data out of that trace, and what is left is the
key to a pair of compiled `programs`: one finds the chains' `starts`, and one `draws`.
"""

from .draws import Schedule
from .fit import Fit
from .programs import Method
from .starts import Start

__all__ = ["Fit", "Method", "Schedule", "Start"]
