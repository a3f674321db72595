"""Spares Triton's interpreter work that changes no result, and takes most of its time.

Tests that start a process of their own run the interpreter as it comes.
"""

import dataclasses

import pytest


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    from triton.runtime import interpreter

    with pytest.MonkeyPatch.context() as monkeypatch:
        if interpreter.triton.knobs.runtime.interpret:
            for speed_up in (skip_overflow_checks, patch_language_once, build_types_once):
                speed_up(monkeypatch, interpreter)
        yield


def skip_overflow_checks(monkeypatch, interpreter):
    """Triton checks each integer operation, and outside debug mode drops the result."""
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)


def patch_language_once(monkeypatch, interpreter):
    """Triton patches its language at each device call; once per launch and module is enough."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)


def build_types_once(monkeypatch, interpreter):
    """Triton derives the attributes of a block's type and of a tensor anew for every value."""
    core = interpreter.tl.core
    block_init, tensor_init = core.block_type.__init__, core.tensor.__init__
    blocks, tensors = {}, {}

    def block(self, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if key not in blocks:
            block_init(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            tensor_init(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    numpy_dtype, dtypes = interpreter._get_np_dtype, {}

    def dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    monkeypatch.setattr(core.block_type, "__init__", block)
    monkeypatch.setattr(core.tensor, "__init__", tensor)
    monkeypatch.setattr(interpreter, "_get_np_dtype", dtype)
