"""Every use of torch's private names. `versions` lists them, and checks that they are there."""

from meshsim.interop.torch.internals.versions import require_known_torch

require_known_torch()
