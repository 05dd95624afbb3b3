"""Where a store lies: a folder, or a prefix in a bucket, behind one interface."""

from .locating import locate
from .place import PRIVATE, Place, Transaction

__all__ = ["PRIVATE", "Place", "Transaction", "locate"]
