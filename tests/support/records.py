"""Records of an app that has no secret, as bytes and back."""

from functools import partial

from flask_idem.core import packing
from flask_idem.core.sealing import Keyring

pack = partial(packing.pack, Keyring(), "")
unpack = partial(packing.unpack, Keyring(), "")
