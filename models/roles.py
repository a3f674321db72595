"""What each parameter is for. The optimiser groups by role, and MFU counts by it."""

from torch import nn

ROLES = ("matrix", "embedding", "head", "table", "vector")
# A deep copy of a parameter keeps its class, and none of its attributes.
_MARKS = {role: type(f"{role.title()}Parameter", (nn.Parameter,), {}) for role in ROLES}


def set_role(parameter: nn.Parameter, role: str) -> None:
    """Give a parameter another role than its default.

    By default the weight of an `nn.Embedding` is a `table`, any other 2-D weight is a `matrix`,
    and the rest are `vector`s. Muon trains the matrices, and AdamW the others.
    """
    if role not in ROLES:
        raise ValueError(f"a role is one of {', '.join(ROLES)}; got {role!r}")
    if type(parameter) not in (nn.Parameter, *_MARKS.values()):
        raise TypeError(f"set_role takes an nn.Parameter, got {type(parameter).__name__}")
    if role == "matrix" and parameter.ndim != 2:
        raise ValueError(f"a matrix has two axes, and this parameter has {parameter.ndim}")
    parameter.__class__ = _MARKS[role]


def record_roles(model: nn.Module) -> None:
    """Moves each `set_role` to the parameter's module, where it outlasts the parameter itself.

    FSDP and transformers' loader replace every parameter.
    """
    role_of_mark = {mark: role for role, mark in _MARKS.items()}
    marked = []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if type(parameter) in role_of_mark:
                vars(module).setdefault("parameter_roles", {})[name] = role_of_mark[type(parameter)]
                marked.append(parameter)
    for parameter in marked:  # only now, since two modules may share one
        parameter.__class__ = nn.Parameter


def roles_of(model: nn.Module) -> dict[str, str]:
    """The role of each parameter, by its name."""
    record_roles(model)
    roles = {}
    for path, parameter in model.named_parameters():
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        given = getattr(module, "parameter_roles", {})
        if name in given:
            roles[path] = given[name]
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            roles[path] = "table"
        else:
            roles[path] = "matrix" if parameter.ndim == 2 else "vector"
    return roles
