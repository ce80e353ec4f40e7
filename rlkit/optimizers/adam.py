"""torch's Adam, without the import of torch's compiler."""

from inspect import unwrap

import torch


class Adam(torch.optim.Adam):
    """Adam, without the wrappers that hide its methods from torch's compiler and import that.

    The import takes seconds and a fifth of a learner's memory. A run on the fast paths calls no
    other method that needs it.
    """

    add_param_group = unwrap(torch.optim.Adam.add_param_group)
    state_dict = unwrap(torch.optim.Adam.state_dict)
    load_state_dict = unwrap(torch.optim.Adam.load_state_dict)
